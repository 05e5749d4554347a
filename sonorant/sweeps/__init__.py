"""A grid of fits that ends in one comparison."""

from sonorant.sweeps.running import SweepResult, sweep

__all__ = ["SweepResult", "sweep"]

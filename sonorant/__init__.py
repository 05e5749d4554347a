"""Bayesian sequence models for speech and other time series."""

import lazy_loader

# Names are imported on first use, so that the command line starts without JAX.
__getattr__, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)
__all__ = [
    "Dataset",
    "Fit",
    "SonorantWarning",
    "compare",
    "fit",
    "fit_many",
    "load",
    "load_fit",
    "sweep",
]

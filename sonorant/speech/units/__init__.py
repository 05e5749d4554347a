"""The units that a fit finds in speech: what each is like, and how they agree with known phones."""

from sonorant.speech.units.agreement import Agreement, agreement, reference_labels
from sonorant.speech.units.inventory import Unit, inventory

__all__ = ["Agreement", "Unit", "agreement", "inventory", "reference_labels"]

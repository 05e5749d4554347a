"""A plain NumPyro function as a model."""

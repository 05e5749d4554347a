"""From a NumPyro program to what the drivers need of it."""

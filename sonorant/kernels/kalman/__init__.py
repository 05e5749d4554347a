"""Exact inference on a Gaussian chain. `inference.py` has the public functions."""

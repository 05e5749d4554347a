"""Exact inference on a discrete chain. `inference.py` has the public functions."""

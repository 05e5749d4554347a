"""The probabilistic acoustic tube. `model.py` tells its story and joins the stages."""

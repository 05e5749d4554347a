"""Tasks built on the models: recognition and analysis."""

"""Fits the weights of the `quick` scorer: `python -m training.quick DATA_DIR`."""

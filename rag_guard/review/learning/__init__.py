"""Fits the learned tier to labels, and measures it on those that it has not seen."""

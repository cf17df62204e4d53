"""Fits the weights that tell small talk and refusals from statements."""

"""Turns labels into thresholds."""

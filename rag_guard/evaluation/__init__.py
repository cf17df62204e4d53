"""Offline evaluation: metrics, runs, comparisons and data sets."""

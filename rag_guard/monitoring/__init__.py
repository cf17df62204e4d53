"""Trends, status, alerts and Prometheus metrics."""

"""Plumbing that knows nothing of answers: threads, deadlines, logs, paths and formatting."""

"""Masks private data before it is stored or sent."""

"""Stops a RAG application from serving answers that its sources do not support."""

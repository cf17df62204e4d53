"""The immutable models, and the protocols of scorers and sinks."""

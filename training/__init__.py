"""Scripts that rebuild the fitted weights. Nothing here is needed at run time."""

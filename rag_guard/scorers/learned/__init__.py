"""The tier that `rag-guard learn` fits: it weighs anew what the tiers before it found."""

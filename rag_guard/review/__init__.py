"""Human review: the queue, and what is learned from its labels."""

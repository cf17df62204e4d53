"""Work after serving: background scores, hooks, deliveries to sinks and upkeep."""

"""Work after serving: background scores, hooks, sinks, alerts and upkeep."""

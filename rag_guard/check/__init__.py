"""From a request to a result: evidence, rules, tiers, policy and repair. It stores nothing."""

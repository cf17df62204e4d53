"""From a request to a result. It stores nothing.

`request` reads the arguments, with `evidence` for messages. `pipeline` then runs the `tiers` that
`registry` found, the `rules`, the `policy` and any `repair`. `streams` runs it on a growing answer.
"""

"""How well and how fast the guard detects: run `benchmarks.accuracy` and `benchmarks.speed`.

`held_out.jsonl` holds model-written, model-labelled everyday cases in scenarios of their own.
It is worth something only while no weight, threshold or rule comes from it: to mend a kind of
fault, write new cases in `training/cases`.
"""

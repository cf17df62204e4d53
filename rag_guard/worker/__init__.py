"""Work after serving.

`worker` starts one `loop` for each queue, with a handler from `jobs`, `sinks` or `alerts`, and one
thread for `upkeep`. On PostgreSQL, `tickets` calls a worker process to the jobs.
"""

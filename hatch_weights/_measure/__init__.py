"""Run models and commands in fresh processes, and measure them.

`measure MODEL`, the `test` of models.yaml, `check --run` and the benchmarks all open a model in a
`Worker`. `measure -- COMMAND` runs the user's own program. Every peak is from `MemorySampler`.
"""

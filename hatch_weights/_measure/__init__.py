"""Run models in fresh processes and measure them.

`measure`, the `test` of models.yaml, `check --run` and the benchmarks all go through `Worker`.
"""

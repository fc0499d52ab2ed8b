"""The earlier names of the test step."""

from .._measure.build_step import is_tested
from .._measure.build_step import run_model_tests as run_trials

__all__ = ["is_tested", "run_trials"]

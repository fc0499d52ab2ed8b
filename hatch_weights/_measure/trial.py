"""The earlier name of `model_tests`."""

from .model_tests import run_on_finished

__all__ = ["run_on_finished"]

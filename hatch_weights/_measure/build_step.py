"""The step of a build that runs each model's `test` on the wheels before they reach dist/.

A build without tests imports this module too, so numpy and the workers are imported late.
"""

import os
from collections.abc import Mapping, Sequence

from .._archive.atomic import Draft
from .._archive.reading import WheelFile, installed_path
from .._config.model import ModelConfig
from .._release.models import ModelPlan
from .._release.project import Project
from ..runtime._shared.errors import WeightsError

SKIP_VARIABLE = "HATCH_WEIGHTS_SKIP_TEST"


def is_tested(model: ModelConfig) -> bool:
    """Whether a build that has this model will run it, and so needs onnxruntime."""
    return bool(model.test) and os.environ.get(SKIP_VARIABLE, "").lower() in ("", "0", "false")


def run_model_tests(
    project: Project, models: Sequence[ModelPlan], loader: str | None, drafts: Mapping[str, Draft]
) -> list[str]:
    """Raise WeightsError if a model fails its test. Returns a line for each other test.

    `loader` is the loader's folder in the app's wheel, or None if the drafts are only model wheels.
    """
    notes = [
        f"{model.name}: test skipped, since {SKIP_VARIABLE} is set"
        for model in models
        if model.config.test and not is_tested(model.config)
    ]
    notes += [
        f"{config.name}: test skipped, since the sdist does not contain this model. Run "
        f"`hatch-weights wheels` to test it and build its wheel, {config.wheel}."
        for config in project.config.models
        if config.test and config.name in project.pinned
    ]
    tested = [model.resolved for model in models if is_tested(model.config)]
    if not tested:
        return notes
    from .model_tests import ModelTest, run_on_wheels

    skip = f"To build without the test, set {SKIP_VARIABLE}=1."
    try:
        tests = [ModelTest.from_config(project, model.config, model) for model in tested]
        wheels = [WheelFile(draft.file, name) for name, draft in drafts.items()]
        found = run_on_wheels(wheels, loader and installed_path(loader), tests)
    except WeightsError as error:
        raise WeightsError(f"{error}\n{skip}") from None
    if found.problems:
        raise WeightsError("\n".join([*found.problems, skip]))
    return notes + found.notes

"""The `test` of models.yaml in a build: run the drafted wheels before they are published."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from .._archive.publish import Draft
from .._archive.reading import WheelFile, installed_path
from .._config.model import ModelConfig
from ..runtime._shared.errors import WeightsError
from .models import ModelPlan
from .project import Project

SKIP_VARIABLE = "HATCH_WEIGHTS_SKIP_TEST"


def is_tested(model: ModelConfig) -> bool:
    return bool(model.test) and os.environ.get(SKIP_VARIABLE, "").lower() in ("", "0", "false")


def run_trials(
    project: Project, models: Sequence[ModelPlan], loader: str, drafts: Mapping[str, Draft]
) -> list[str]:
    """Raise WeightsError if a model fails its test. Returns a line on each that did not."""
    tested = [model.resolved for model in models if is_tested(model.config)]
    notes = [
        f"{model.name}: test skipped, since {SKIP_VARIABLE} is set"
        for model in models
        if model.config.test and not is_tested(model.config)
    ]
    if not tested:
        return notes
    from .._measure.trial import Trial, run_on_wheels

    trials = [Trial.listed(project, model.config, model) for model in tested]
    wheels = [WheelFile(draft.file, name) for name, draft in drafts.items()]
    found = run_on_wheels(wheels, str(installed_path(loader)), trials)
    if found.problems:
        skip = f"To build without the test, set {SKIP_VARIABLE}=1."
        raise WeightsError("\n".join([*found.problems, skip]))
    return notes + found.notes

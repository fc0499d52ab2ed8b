"""`hatch-weights repair`."""

from __future__ import annotations

import sys
from argparse import Namespace

from .._build.repair import repair
from .._hatch.project import surrounding_project
from .._measure.build_step import run_model_tests
from ..runtime._shared.errors import WeightsError
from .printing import Outcome


def run(arguments: Namespace) -> Outcome:
    project, builds, problems = surrounding_project(), [], []
    for path in arguments.paths:
        try:
            builds.append(
                repair(path, arguments.wheel_dir, project, arguments.threshold, run_model_tests)
            )
        except WeightsError as error:
            print(error, file=sys.stderr)
            problems.append(str(error))
    return Outcome.of_builds(builds, problems)

"""`hatch-weights repair`."""

from __future__ import annotations

import sys
from argparse import Namespace
from pathlib import Path

from .._build.ownership import project_of
from .._build.repair import repair
from .._hatch.project import surrounding_project
from .._hatch.workspace import workspace_projects
from ..runtime._shared.errors import WeightsError
from .printing import Outcome


def run(arguments: Namespace) -> Outcome:
    """Repair each wheel, and go on to the next if one fails."""
    projects = list(filter(None, [surrounding_project(), *workspace_projects(Path.cwd())]))
    builds, problems = [], []
    for path in arguments.paths:
        project = project_of(path, projects)
        try:
            builds.append(
                repair(
                    path,
                    arguments.wheel_dir,
                    project,
                    arguments.threshold,
                    ignore_uses=arguments.ignore_uses,
                )
            )
        except WeightsError as error:
            print(error, file=sys.stderr)
            problems.append(str(error))
    return Outcome.from_builds(builds, problems)

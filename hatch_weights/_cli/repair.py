"""`hatch-weights repair`."""

import sys
from argparse import Namespace

from .._hatch.ownership import nearby_projects, project_of
from .._release.repair import repair
from ..runtime._shared.errors import WeightsError
from .printing import Outcome


def run(arguments: Namespace) -> Outcome:
    """Repair each wheel, and go on to the next if one fails."""
    projects, builds, problems = nearby_projects(), [], []
    settings = {"threshold": arguments.threshold, "ignore_uses": arguments.ignore_uses}
    for path in arguments.paths:
        try:
            builds.append(repair(path, arguments.wheel_dir, project_of(path, projects), **settings))
        except WeightsError as error:
            print(error, file=sys.stderr)
            problems.append(str(error))
    return Outcome.from_builds(builds, problems)

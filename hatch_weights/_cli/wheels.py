"""`hatch-weights wheels`."""

from argparse import Namespace

from .._hatch.workspace import apps_at
from .._release.models import plan_project
from .._release.release import BuildResult, build_release
from ..runtime._shared.errors import WeightsError
from .printing import Outcome


def run(arguments: Namespace) -> Outcome:
    """Build and test the model wheels of a project, or of every project in a workspace."""
    root = arguments.project.resolve()
    projects = [app.project() for app in apps_at(root)]
    builds = []
    for project in projects:
        if project.pinned:
            raise WeightsError(
                f"{project.folder.root} is an sdist, which does not carry the models that have "
                "wheels. Run this in the app's repository."
            )
        models = plan_project(project, [model for model in project.config.models if model.wheel])
        builds.append(build_release(project, models, arguments.wheel_dir or root / "dist"))
    if not any(built.artifacts for built in builds):
        builds = [BuildResult([], [], [f"No model in {projects[0].config.file} has a `wheel`."])]
    return Outcome.from_builds(builds, [])

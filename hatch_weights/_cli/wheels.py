"""`hatch-weights wheels`."""

from __future__ import annotations

from argparse import Namespace

from .._build.wheel import BuildResult, build_model_wheels
from .._hatch.workspace import apps_at
from .._measure.build_step import run_model_tests
from .printing import Outcome


def run(arguments: Namespace) -> Outcome:
    """Build and test the model wheels of a project, or of every project in a workspace."""
    root = arguments.project.resolve()
    projects = [app.project() for app in apps_at(root)]
    folder = arguments.wheel_dir or root / "dist"
    builds = [build_model_wheels(project, folder, run_model_tests) for project in projects]
    if not any(built.artifacts for built in builds):
        builds = [BuildResult([], [], [f"No model in {projects[0].config.file} has a `wheel`."])]
    return Outcome.from_builds(builds, [])

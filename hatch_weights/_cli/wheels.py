"""`hatch-weights wheels`."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import replace

from .._build.wheel import build_model_wheels
from .._hatch.project import Pyproject
from .printing import Outcome


def run(arguments: Namespace) -> Outcome:
    project = Pyproject.at(arguments.project.resolve()).project()
    built = build_model_wheels(project, arguments.wheel_dir or project.folder.root / "dist")
    if not built.artifacts:
        built = replace(built, notes=[f"No model in {project.config.file} has a `wheel`."])
    return Outcome.of_builds([built], [])

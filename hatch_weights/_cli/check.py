"""`hatch-weights check`."""

from __future__ import annotations

import zipfile
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from .._checks.gate import Verdict, check_model, check_wheel
from .._checks.rules import is_model
from .._config.model import Config, Policy
from .._hatch.project import open_project, project_name, read_config
from ..runtime._shared.errors import WeightsError
from .outcome import Outcome


def run(arguments: Namespace) -> Outcome:
    project = _surrounding_project()
    lines, results = [], []
    for path in arguments.paths:
        verdict = _check(path, arguments.threshold, project)
        summary = "FAILED" if verdict.problems else f"ok, models checked: {len(verdict.models)}"
        lines += [f"{path}: {summary}", *(f"  {text}" for text in verdict.problems + verdict.notes)]
        results.append({"path": str(path), "ok": not verdict.problems, **asdict(verdict)})
    return Outcome(lines, {"results": results}, ok=all(result["ok"] for result in results))


def _check(path: Path, threshold: int | None, project: tuple[str, Config] | None) -> Verdict:
    if path.name.endswith(".tar.gz") and path.is_file():
        return Verdict(notes=["An sdist holds unconverted sources, so there is nothing to check."])
    is_wheel = path.suffix == ".whl" or (not is_model(path.name) and zipfile.is_zipfile(path))
    config = None
    if project and (
        not is_wheel or project_name(path.name.split("-")[0]) == project_name(project[0])
    ):
        config = project[1]
    if threshold is None and config:
        threshold = config.policy.threshold
    if is_wheel:
        return check_wheel(path, threshold, config)
    return check_model(path, Policy.threshold if threshold is None else threshold)


def _surrounding_project() -> tuple[str, Config] | None:
    """The name and models.yaml of the app whose repository this runs in, if there is one."""
    here = Path.cwd()
    root = next((f for f in (here, *here.parents) if (f / "pyproject.toml").is_file()), None)
    if root is None:
        return None
    settings = None
    try:
        builder, settings = open_project(root)
        return builder.metadata.core.name, read_config(builder.root, settings or {})[1]
    except WeightsError:
        if settings is not None:
            raise
        return None  # Some other kind of project, with no models.yaml of ours.

"""`hatch-weights check`."""

from __future__ import annotations

import zipfile
from argparse import Namespace
from pathlib import Path

from .._build.ownership import project_of
from .._build.project import Project
from .._build.standalone import scan_folder
from .._checks import gate
from .._config.model import Policy
from .._content import SourceFile
from .._convert.external import beside
from .._convert.formats import has_onnx_name
from .._convert.scan import scan
from .._hatch.project import surrounding_project
from .._hatch.workspace import workspace_projects
from ..runtime._shared.errors import WeightsError
from .printing import Outcome


def run(arguments: Namespace) -> Outcome:
    """Check each path, match the wheels with their model wheels, and run them if asked to."""
    current = surrounding_project()
    projects = list(filter(None, [current, *workspace_projects(Path.cwd())]))
    owners = {p: project_of(p, projects) if _is_wheel(p) else current for p in arguments.paths}
    checked = {path: _check(path, arguments.threshold, owners[path]) for path in owners}
    required = {p: _check_model_wheels(p, checked, arguments.threshold, owners[p]) for p in owners}
    run_with_an_app = {each for model_wheels in required.values() for each in model_wheels}
    for path in owners if arguments.run else ():
        if path not in run_with_an_app:
            _run_models(
                path, checked[path], {each: checked[each] for each in required[path]}, owners[path]
            )
    lines, results = [], []
    for path, found in checked.items():
        summary = "FAILED" if found.problems else f"ok, models checked: {len(found.models)}"
        details = [*found.problems, *(f"warning: {w}" for w in found.warnings), *found.notes]
        lines += [f"{path}: {summary}", *(f"  {text}" for text in details)]
        lists = {key: getattr(found, key) for key in ("models", "problems", "warnings", "notes")}
        results.append({"path": str(path), "ok": not found.problems, **lists})
    return Outcome(lines, {"results": results}, ok=all(result["ok"] for result in results))


def _check(path: Path, threshold: int | None, project: Project | None) -> gate.CheckResult:
    if path.name.endswith(".tar.gz") and path.is_file():
        return gate.CheckResult(
            notes=["An sdist contains unconverted models, so there is nothing to check."]
        )
    config = project.config if project else None
    if threshold is None and config:
        threshold = config.policy.threshold
    if _is_wheel(path):
        return gate.check_wheel(path, threshold, config)
    try:
        if path.is_dir():
            graphs = list(scan_folder(path).values())
        else:
            graphs = [scan(file := SourceFile.at(path), beside(file))]
    except WeightsError as error:
        return gate.CheckResult([str(error)], models=[path.name])
    return gate.check_model(graphs, Policy.threshold if threshold is None else threshold)


def _is_wheel(path: Path) -> bool:
    return path.suffix == ".whl" or (not has_onnx_name(path.name) and zipfile.is_zipfile(path))


def _check_model_wheels(
    path: Path,
    checked: dict[Path, gate.CheckResult],
    threshold: int | None,
    project: Project | None,
) -> list[Path]:
    """Check an app's model wheels, which are among the arguments or beside the app's wheel."""
    found = {}
    pins = {pin["name"]: pin for entry in checked[path].entries.values() if (pin := entry["wheel"])}
    for pin in pins.values():
        beside = path.with_name(gate.wheel_file_name(pin["name"], pin["version"]))
        if not gate.wheel_for(pin, checked) and beside.is_file():
            checked.setdefault(beside, _check(beside, threshold, project))
        checked[path].problems += gate.pin_problems(checked[path], pin, checked)
        found[pin["name"]] = gate.wheel_for(pin, checked)
    return [each for each in found.values() if each]


def _run_models(
    path: Path,
    app: gate.CheckResult,
    model_wheels: dict[Path, gate.CheckResult],
    project: Project | None,
) -> None:
    loader = gate.loader_folder(app)
    if app.problems or any(found.problems for found in model_wheels.values()):
        return
    if loader is None and not app.is_model_wheel:
        if app.models:
            app.problems.append(
                "--run needs a wheel that has the loader. Run `hatch-weights repair` on a wheel, "
                "or `hatch-weights measure` on a model."
            )
        return
    from .._measure.model_tests import run_on_built_wheels

    try:
        results = run_on_built_wheels({path: app, **model_wheels}, loader, project)
    except WeightsError as error:
        app.problems.append(str(error))
    else:
        app.problems += results.problems
        app.notes += results.notes

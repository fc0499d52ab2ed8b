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
    around = surrounding_project()
    projects = list(filter(None, [around, *workspace_projects(Path.cwd())]))
    owners = {p: project_of(p, projects) if _is_wheel(p) else around for p in arguments.paths}
    verdicts = {path: _check(path, arguments.threshold, owners[path]) for path in owners}
    pinned = {p: _check_model_wheels(p, verdicts, arguments.threshold, owners[p]) for p in owners}
    run_with_an_app = {each for model_wheels in pinned.values() for each in model_wheels}
    for path in owners if arguments.run else ():
        if path not in run_with_an_app:
            _run(
                path, verdicts[path], {each: verdicts[each] for each in pinned[path]}, owners[path]
            )
    lines, results = [], []
    for path, verdict in verdicts.items():
        summary = "FAILED" if verdict.problems else f"ok, models checked: {len(verdict.models)}"
        details = [*verdict.problems, *(f"warning: {w}" for w in verdict.warnings), *verdict.notes]
        lines += [f"{path}: {summary}", *(f"  {text}" for text in details)]
        lists = {key: getattr(verdict, key) for key in ("models", "problems", "warnings", "notes")}
        results.append({"path": str(path), "ok": not verdict.problems, **lists})
    return Outcome(lines, {"results": results}, ok=all(result["ok"] for result in results))


def _check(path: Path, threshold: int | None, project: Project | None) -> gate.CheckResult:
    if path.name.endswith(".tar.gz") and path.is_file():
        return gate.CheckResult(
            notes=["An sdist holds unconverted sources, so there is nothing to check."]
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
    verdicts: dict[Path, gate.CheckResult],
    threshold: int | None,
    project: Project | None,
) -> list[Path]:
    """Match an app's wheel with its model wheels. One that was not named may lie beside it."""
    found = {}
    pins = {
        pin["name"]: pin for entry in verdicts[path].entries.values() if (pin := entry["wheel"])
    }
    for pin in pins.values():
        beside = path.with_name(gate.wheel_file_name(pin["name"], pin["version"]))
        if not gate.wheel_for(pin, verdicts) and beside.is_file():
            verdicts.setdefault(beside, _check(beside, threshold, project))
        verdicts[path].problems += gate.pin_problems(verdicts[path], pin, verdicts)
        found[pin["name"]] = gate.wheel_for(pin, verdicts)
    return [each for each in found.values() if each]


def _run(
    path: Path,
    app: gate.CheckResult,
    model_wheels: dict[Path, gate.CheckResult],
    project: Project | None,
) -> None:
    loader = gate.loader_folder(app)
    if app.problems or any(verdict.problems for verdict in model_wheels.values()):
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

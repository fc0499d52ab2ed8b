"""`hatch-weights check`."""

import tempfile
import zipfile
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from .._archive.listing import wheel_file_name
from .._archive.reading import WheelFile
from .._archive.sdist import unpack_sdist
from .._checks import gate, rules
from .._checks.gate import CheckResult
from .._config.model import Policy
from .._config.paths import OUTSIDE
from .._convert.formats import has_onnx_name
from .._hatch.ownership import nearby_projects, project_of, surrounding_project
from .._hatch.project import Pyproject
from .._hatch.selection import has_other_hooks
from .._release.credentials import public_config
from .._release.models import plan_project
from .._release.plan import plan_release
from .._release.project import Project
from .._release.standalone import scan_graphs
from ..runtime._shared.errors import WeightsError
from .printing import Outcome


def run(arguments: Namespace) -> Outcome:
    """Check each path, match the wheels with their model wheels, and run them if asked to."""
    current, projects = surrounding_project(), nearby_projects()
    owners = {p: project_of(p, projects) if _is_wheel(p) else current for p in arguments.paths}
    checked = {path: _check(path, arguments.threshold, owners[path]) for path in owners}
    for path, project in owners.items():
        _check_model_wheels(path, checked, arguments.threshold, project)
        if arguments.online:
            _check_addresses(checked[path])
    if arguments.run:
        pins = [pin for found in checked.values() for pin in found.listing.pins]
        run_with_an_app = {gate.wheel_for(pin, checked) for pin in pins}
        for path, project in owners.items():
            if path not in run_with_an_app and not _is_sdist(path):
                _run_models(path, checked, project)

    lines, results = [], []
    for path, found in checked.items():
        summary = "FAILED" if found.problems else f"ok, models checked: {len(found.models)}"
        details = [*found.problems, *(f"warning: {w}" for w in found.warnings), *found.notes]
        lines += [f"{path}: {summary}", *(f"  {text}" for text in details)]
        lists = {key: getattr(found, key) for key in ("models", "problems", "warnings", "notes")}
        results.append({"path": str(path), "ok": not found.problems, **lists})
    return Outcome(lines, {"results": results}, ok=all(result["ok"] for result in results))


def _check(path: Path, threshold: int | None, project: Project | None) -> CheckResult:
    config = project.config if project else None
    if threshold is None and config:
        threshold = config.policy.threshold
    try:
        if _is_sdist(path):
            with tempfile.TemporaryDirectory(prefix="hatch-weights-") as folder:
                unpack_sdist(path, Path(folder))
                return _check_sdist(Path(folder))
        if _is_wheel(path):
            with WheelFile.at(path) as wheel:
                return gate.check_wheel(wheel, threshold, config)
        graphs = list(scan_graphs(path).values())
        limit = Policy.threshold if threshold is None else threshold
        problems = rules.layout_problems(rules.Layout.unconverted(graphs), limit, None)
        return CheckResult(list(problems), models=[graph.file.name for graph in graphs])
    except WeightsError as error:
        return CheckResult([str(error)], models=[] if _is_wheel(path) else [path.name])
    except OSError as error:
        return CheckResult([f"{path} cannot be read: {error.strerror or error}. Check it."])


def _check_sdist(root: Path) -> CheckResult:
    """Check that an unpacked sdist would build its wheel. Nothing is run or fetched."""
    has_hook = (root / "pyproject.toml").is_file() and Pyproject.at(root).settings is not None
    unexamined = CheckResult(notes=["This sdist does not use the hook, so it was not examined."])
    (root / OUTSIDE).mkdir(exist_ok=True)  # Now an absolute source is looked for in the sdist too.
    try:
        pyproject = Pyproject.at(root)
        project = pyproject.project()
    except WeightsError:
        if has_hook:
            raise
        return unexamined
    config, fix = project.config, "Build it with the hook on."
    if public_config(config) != config.raw:
        fix = fix if has_hook else "Move them to ~/.netrc."
        return CheckResult([f"Its {config.file} has credentials. {fix}"])
    if not has_hook:
        return unexamined
    if names := [m.name for m in project.models_to_build if m.wheel and m.source.kind == "path"]:
        return CheckResult([f"It does not leave {names[0]} to the model's own wheel. {fix}"])
    local = [  # Without their remote companions, and the hashes that those may have.
        replace(model, files=tuple(f for f in model.files if f.kind == "path"), data_sha256={})
        for model in project.models_to_build
        if model.source.kind == "path"
    ]
    try:
        models, builder = plan_project(project, local), pyproject.builder
        # Hatchling would run a metadata hook to tell what the wheel has.
        if not (has_other_hooks(builder) or builder.metadata.hatch.metadata.hook_config):
            plan_release(project, models, pyproject.base_wheel())
    except WeightsError as error:
        return CheckResult([f"It cannot build its wheel. {fix}\n{error}"])
    return CheckResult(models=[model.name for model in models])


def _is_sdist(path: Path) -> bool:
    return path.name.endswith(".tar.gz") and path.is_file()


def _is_wheel(path: Path) -> bool:
    return path.suffix == ".whl" or (not has_onnx_name(path.name) and zipfile.is_zipfile(path))


def _check_model_wheels(
    path: Path, checked: dict[Path, CheckResult], threshold: int | None, project: Project | None
) -> None:
    """Check an app's model wheels, which are among the arguments or beside the app's wheel."""
    app = checked[path]
    for pin in {pin["name"]: pin for pin in app.listing.pins}.values():
        beside = path.with_name(wheel_file_name(pin["name"], pin["version"]))
        if beside not in checked and not gate.wheel_for(pin, checked) and beside.is_file():
            checked[beside] = _check(beside, threshold, project)
        app.problems += gate.pin_problems(app, pin, checked)


def _check_addresses(app: CheckResult) -> None:
    """Download each model wheel that has a `download` address, and verify it as the loader does."""
    from .._sources.downloads import check_served

    pins = {pin["download"]["url"]: pin for pin in app.listing.pins if "download" in pin}
    for url, pin in pins.items():
        try:
            check_served(pin)
            app.notes.append(f"{url} serves the model that this wheel expects.")
        except WeightsError as error:
            app.problems.append(str(error))


def _run_models(path: Path, checked: dict[Path, CheckResult], project: Project | None) -> None:
    """Run the models of one wheel and of its model wheels, unless one of them has failed."""
    app, wheels = checked[path], {path: checked[path]}
    for pin in app.listing.pins:
        if found := gate.wheel_for(pin, checked):
            wheels[found] = checked[found]
        elif not app.problems:  # A model with `download` passes the other checks without it.
            name = wheel_file_name(pin["name"], pin["version"])
            app.problems.append(f"--run needs {name}. Name it too, or put it beside this wheel.")
    if any(each.problems for each in wheels.values()):
        return
    if not app.listing.manifests:
        if app.models:
            app.problems.append(
                "--run needs a wheel that has the loader. Run `hatch-weights repair` on a wheel, "
                "or `hatch-weights measure` on a model."
            )
        return
    from .._measure.model_tests import run_on_built_wheels

    try:
        results = run_on_built_wheels(wheels, app.listing.loader, project)
    except WeightsError as error:
        app.problems.append(str(error))
    else:
        app.problems += results.problems
        app.notes += results.notes

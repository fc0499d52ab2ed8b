"""`hatch-weights pin`: write down the remote sources' commits and hashes, and the wheels' pins."""

import os
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .._archive.atomic import write_together
from .._config.edit import edit_toml, parse_toml
from .._config.load import config_error, parse_config
from .._hatch.project import BACKEND, Pyproject
from .._hatch.uv_cache import add_cache_keys
from .._hatch.workspace import apps_at, uses_uv
from .._release import pins
from .._release.model_wheel import pinned_entries
from .._release.project import Project
from .._release.resolve import resolve
from .._release.source_pins import Change, SourcePinner, unpinned_sources
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.manifest import WheelPin
from .printing import Outcome


@dataclass
class _Plan:
    """What pinning one project will change or report. Nothing has been written yet."""

    changes: list[Change] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # Sources that `--check` finds unpinned.
    warnings: list[str] = field(default_factory=list)
    files: dict[Path, tuple[bytes, bytes]] = field(default_factory=dict)  # Before and after.


def run(arguments: Namespace) -> Outcome:
    """Work out the pins of each project, and write them unless `--check` is given."""
    root: Path = arguments.project.resolve()
    changes, missing, warnings, files = [], [], [], {}
    for app in apps_at(root):
        plan = _plan(app, arguments.upgrade, arguments.check)
        # At the root of a workspace, each file is named with its member's folder.
        prefix = "" if app.root == root else f"{Path(os.path.relpath(app.root, root)).as_posix()}/"
        changes += [change._replace(file=prefix + change.file) for change in plan.changes]
        missing += [prefix + text for text in plan.missing]
        warnings += [prefix + text for text in plan.warnings]
        files.update({path: pair for path, pair in plan.files.items() if pair[0] != pair[1]})

    is_current = not changes and not missing
    lines = [*missing, *map(str, changes), *(f"warning: {text}" for text in warnings)]
    if is_current:
        lines.append("Every pin is up to date.")
    elif arguments.check:
        command = "hatch-weights pin --upgrade" if arguments.upgrade else "hatch-weights pin"
        lines.append(f"A pin is missing or stale. Run `{command}`.")
    else:
        before, after = ({path: pair[side] for path, pair in files.items()} for side in (0, 1))
        write_together(after, expected=before)
    facts = {"changes": [c._asdict() for c in changes], "missing": missing, "warnings": warnings}
    return Outcome(lines, dict(facts), ok=is_current or not arguments.check)


def _plan(app: Pyproject, upgrade: bool, check: bool) -> _Plan:
    """Pin the sources first, since a model wheel's version depends on its files and its licence."""
    plan, project, toml = _Plan(), app.project(), pins.read_pyproject(app.root)
    config = project.config
    plan.missing = list(unpinned_sources(config)) if check else []
    if plan.missing:
        return plan
    pinner = SourcePinner(project, upgrade=upgrade, with_licences=not check)
    pinned = replace(config, models=tuple(map(pinner.pinned, config.models)))
    plan.changes, plan.warnings = pinner.changes, pinner.warnings
    if not check:
        pinned = parse_config(pinner.edited_file(), config.file)
        plan.files[project.folder.locate(config.file)] = config.raw, pinned.raw

    data = parse_toml(toml, pins.FILE)
    # With another backend, `repair` adds the pins to the wheel, and uv does not run it.
    if app.backend == BACKEND and (app.settings is not None or "build-system" in data):
        project = replace(project, config=pinned)
        _pin_model_wheels(app, project, data, plan)
        if not check:
            added = add_cache_keys(data, project) if uses_uv(app.root) else []
            plan.changes += [Change(pins.FILE, "tool.uv.cache-keys", None, key) for key in added]
            plan.files[app.root / pins.FILE] = toml, edit_toml(toml, data, pins.FILE)
    return plan


def _pin_model_wheels(app: Pyproject, project: Project, data: dict[str, Any], plan: _Plan) -> None:
    """Make the data of pyproject.toml pin each model wheel as it would be built now."""
    if not project.name or "project" not in data:
        raise WeightsError(f"{app.root / pins.FILE} has no [project] name. Add one.")
    models, declared = project.config.models, pins.declared_requirements(data)
    listed = (item for items in declared.values() for item in items)
    if problems := list(pins.requirement_problems(listed, models, project.name)):
        raise config_error(problems)
    resolved = resolve(project, [model for model in project.models_to_build if model.wheel])
    wheels = [
        pin for entry in pinned_entries(project, resolved).values() if (pin := entry["wheel"])
    ]
    if dynamic := [pin for pin in wheels if pins.is_dynamic(data, pin["extra"])]:
        plan.warnings += _check_dynamic_pins(app, dynamic)

    edits = pins.pin_changes(declared, wheels) + pins.orphaned_pins(declared, wheels, project.name)
    edits = [edit for edit in edits if not pins.is_dynamic(data, edit.extra)]
    pins.apply_changes(data, edits)
    plan.changes += [Change(pins.FILE, edit.place, edit.old, edit.new) for edit in edits]
    # A downloaded model has no pin here, but `uv sync --extra` has to know of its extra.
    for extra in dict.fromkeys(project.config.extras):
        if extra not in pins.declared_requirements(data) and not pins.is_dynamic(data, extra):
            pins.requirement_list(data, extra)
            plan.changes.append(Change(pins.FILE, "optional-dependencies", None, extra))


def _check_dynamic_pins(app: Pyproject, wheels: Sequence[WheelPin]) -> list[str]:
    """Check that dynamic requirements include the pins. Returns a warning if that is unknown."""
    supplied: pins.Requirements | None = None
    with suppress(ValueError, TypeError, OSError):  # The plugin may be installed only for builds.
        core = app.builder.metadata.core
        supplied = {None: core.dependencies, **core.optional_dependencies}
    changes = pins.pin_changes(supplied or {}, wheels)
    lines = "".join(f"\n    {change.new}  # in {change.place}" for change in changes if change.new)
    problem = f"{pins.FILE}: the requirements are dynamic, so"
    if lines and supplied:
        raise WeightsError(
            f"{problem} the pins cannot be written there. Put these in the file that they come "
            f"from, and run this again:{lines}"
        )
    return [f"{problem} check yourself that the file they come from has:{lines}"] if lines else []

"""Pin an app's model wheels in its pyproject.toml, which is where uv looks for them."""

from __future__ import annotations

import difflib
import glob
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

import tomlkit

from .._archive.metadata import exact_version
from .._build import pins as declared
from .._build.project import Project
from .._build.resolve import ResolvedModel, resolve
from .._build.sdist import pinned_entries
from .._checks.damage import requirement_problems
from .._config.load import config_error
from .._config.paths import is_anchored
from .._hatch.project import BACKEND, Pyproject
from .._hatch.workspace import uses_uv
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.manifest import WheelPin
from .changes import Change, PinPlan

# uv builds a project again when one of these changes. Setting `cache-keys` replaces them.
_UV_DEFAULT_CACHE_KEYS = [{"file": declared.FILE}, {"dir": "src"}]


def pin_model_wheels(pyproject: Pyproject, project: Project, plan: PinPlan, *, check: bool) -> None:
    """Record the changes that make pyproject.toml pin each model wheel as it would be built now.

    With `check`, uv's `cache-keys` are ignored.
    """
    if pyproject.backend != BACKEND:
        return  # `repair` adds the pins to such a project's wheel, and uv does not run it.
    if not project.name:
        raise WeightsError(f"{pyproject.root / declared.FILE} has no [project] name. Add one.")
    models = resolve(project, [model for model in project.models_to_build if model.wheel])
    entries = pinned_entries(project, models)
    pins = [pin for entry in entries.values() if (pin := entry["wheel"])]
    document = declared.read_pyproject(project)
    if dynamic := [pin for pin in pins if declared.is_dynamic(document, pin["extra"])]:
        plan.warnings += _check_dynamic_pins(pyproject, dynamic)

    changes = _write_pins(document, project, pins)
    if models and not check:
        if uses_uv(pyproject.root):
            changes += _add_cache_keys(document, _watched_paths(project, models))
        elif changes:
            plan.notes.append(
                "If you install with uv, run this again after `uv lock`. That adds settings "
                "which make uv rebuild the app whenever a model changes."
            )
    if changes:
        path = pyproject.root / declared.FILE
        plan.changes += changes
        plan.files[path] = _dump_keeping_layout(path.read_bytes(), document)


def _write_pins(document: Any, project: Project, pins: Sequence[WheelPin]) -> list[Change]:
    requirements = declared.declared_requirements(document)
    edits = [*declared.pin_changes(requirements, pins), *declared.orphaned_pins(requirements, pins)]
    edits = [edit for edit in edits if not declared.is_dynamic(document, edit.extra)]
    # A placeholder such as NAME==0 is replaced like a stale pin.
    replaced = (e.old for e in edits if e.old and not (exact_version(e.old) or "").startswith("0"))
    if problems := list(requirement_problems(replaced, project.config.models)):
        raise config_error(problems)
    declared.apply_changes(document, edits)
    return [Change(declared.FILE, edit.place, edit.old, edit.new) for edit in edits]


def _check_dynamic_pins(pyproject: Pyproject, pins: Sequence[WheelPin]) -> list[str]:
    """Check that dynamic requirements include the pins. Returns a warning if that is unknown."""
    problem = f"{declared.FILE}: the requirements are dynamic, so"
    try:
        core = pyproject.builder.metadata.core
        supplied = {None: core.dependencies, **core.optional_dependencies}
    except (ValueError, TypeError, OSError):  # The plugin may be installed only for builds.
        lines = _requirement_lines(declared.pin_changes({}, pins))
        return [f"{problem} check yourself that the file they come from has:{lines}"]
    if changes := [change for change in declared.pin_changes(supplied, pins) if change.new]:
        raise WeightsError(
            f"{problem} the pins cannot be written there. Put these in the file that they come "
            f"from, and run this again:{_requirement_lines(changes)}"
        )
    return []


def _requirement_lines(changes: Sequence[declared.PinChange]) -> str:
    return "".join(f"\n    {change.new}  # in {change.place}" for change in changes)


def _watched_paths(project: Project, models: Sequence[ResolvedModel]) -> Iterator[str]:
    """Globs for the local files that decide the versions of these models' wheels."""
    yield glob.escape(project.config.file)
    for model in models:
        for source in (model.config.source, *model.config.files):
            if source.kind == "path":
                path, actual = project.path_of(source.address), project.locate(source.address)
                pattern = glob.escape(path) if actual.exists() else path
                yield posixpath.join(pattern, "**/*") if actual.is_dir() else pattern
        if not model.is_folder:
            yield from (glob.escape(str(data.local)) for data in model.local(model.data.values()))


def _add_cache_keys(document: Any, paths: Iterator[str]) -> list[Change]:
    """Have uv build the app again when a model changes, so that the build notices a stale pin.

    Otherwise uv installs its cached build of the app, and with it the earlier model.
    """
    tools = document.setdefault("tool", tomlkit.table(is_super_table=True))
    is_inline = isinstance(tools, tomlkit.items.InlineTable)
    settings = tools.setdefault("uv", tomlkit.inline_table() if is_inline else tomlkit.table())
    is_new = "cache-keys" not in settings
    keys = tomlkit.array().multiline(not is_inline) if is_new else settings["cache-keys"]
    if not isinstance(keys, list):
        raise WeightsError(f"{declared.FILE}: tool.uv.cache-keys must be a list. Correct it.")
    added = [
        path
        for path in dict.fromkeys(paths)
        if not is_anchored(path) and path not in keys and {"file": path} not in keys
    ]
    for key in (*(_UV_DEFAULT_CACHE_KEYS if is_new else ()), *({"file": path} for path in added)):
        item = tomlkit.inline_table()
        item.update(key)
        keys.append(item)
    if is_new:
        settings["cache-keys"] = keys
    return [Change(declared.FILE, "tool.uv.cache-keys", None, path) for path in added]


def _dump_keeping_layout(raw: bytes, document: Any) -> bytes:
    """The edited document, with the line endings of the file that it was read from."""
    old, new = raw.decode(), tomlkit.dumps(document)
    if old.count("\r\n") == old.count("\n") > 0:  # tomlkit ends new lines with LF alone.
        new = re.sub(r"\r?\n", "\r\n", new)
    return _keep_comments_with_headers(old, new).encode()


def _keep_comments_with_headers(old: str, new: str) -> str:
    """tomlkit adds a key below the comment that introduces the next table. Move it above."""
    before, lines = old.splitlines(keepends=True), new.splitlines(keepends=True)
    for action, at, _, start, end in difflib.SequenceMatcher(None, before, lines).get_opcodes():
        if action == "insert" and at < len(before) and before[at].startswith("["):
            top = start
            while top and lines[top - 1].strip()[:1] in ("", "#"):
                top -= 1
            if any(line.strip() for line in lines[top:start]):
                lines[top:end] = lines[start:end] + lines[top:start]
    moved = "".join(lines)  # What looked like a header may have been inside a string.
    return moved if tomlkit.parse(moved).unwrap() == tomlkit.parse(new).unwrap() else new

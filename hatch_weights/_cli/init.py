"""`hatch-weights init`."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .._archive.partial import replacing
from .._build.packages import PackagePaths
from .._config.compose import Proposal, models_section
from .._config.discover import discover, is_in_a_package
from .._hatch.add_hook import edits_for_hook, installed_requirement
from .._hatch.project import BACKEND, TABLE, Pyproject, config_file
from .._hatch.workspace import Workspace, is_virtual
from ..runtime._shared.errors import WeightsError
from .printing import Outcome

_HEADER = "# The ONNX models that ship in the wheel. `hatch-weights plan` shows what a build does."
_EXAMPLE = "models: {}\n# models:\n#   voice:\n#     source: models/voice.onnx"
_REPAIR = "hatch-weights repair dist/*.whl"


@dataclass(frozen=True)
class _Setup:
    """A project to set up, and what has to be written for it."""

    pyproject: Pyproject
    config: Path
    models: list[Proposal] | None  # None if it has its models.yaml already.
    edits: dict[str, str]  # The new text of pyproject.toml and hatch.toml.


def run(arguments: Namespace) -> Outcome:
    """Write models.yaml and add the hook, for a project or for the members of a workspace."""
    root: Path = arguments.project.resolve()
    requirement = arguments.requirement or installed_requirement()
    workspace = Workspace.around(root)

    def shown(path: Path) -> str:
        return Path(os.path.relpath(path, root)).as_posix()

    lines, written, found = [], [], []
    try:
        apps = [
            _plan(folder, workspace, requirement) for folder in _project_folders(root, workspace)
        ]
        for app in apps:
            if app.models is None:
                lines.append(f"{shown(app.config)} exists, and is left as it is.")
            else:
                _write_config(app.config, app.models)
                written.append(shown(app.config))
                paths = [shown(app.config.parent / model.source) for model in app.models]
                found += paths
                listed = [f"  {path}" for path in paths] or ["  no models, because none were found"]
                lines += [f"Wrote {shown(app.config)} with:", *listed]
            for name, text in app.edits.items():
                with replacing(app.pyproject.root / name) as partial:
                    partial.write_bytes(text.encode())
            edited = [shown(app.pyproject.root / name) for name in app.edits]
            written += edited
            lines += _hook_messages(app.pyproject, edited, requirement)
        if workspace and workspace.root == root:
            lines += _unassigned_model_messages(workspace, apps)
    except OSError as error:
        raise WeightsError(f"{error.filename or root}: {error.strerror}. Check it.") from None

    if all(app.pyproject.backend != BACKEND for app in apps):
        command = _REPAIR
    else:
        command = "hatch build" if apps[0].pyproject.root == root else "uv build --all-packages"
        lines.append(f"Next, run `{command}`.")
    return Outcome(lines, {"written": written, "models": found, "next": command})


def _project_folders(root: Path, workspace: Workspace | None) -> list[Path]:
    """The projects to set up. At a workspace root that is not a package, these are members."""
    if workspace is None or workspace.root != root or not is_virtual(root):
        return [root]
    packages = workspace.packages
    if folders := packages if len(packages) == 1 else list(filter(_has_models, packages)):
        return folders
    raise WeightsError(
        f"{root} is the root of a uv workspace and not a package, and no member has a model in "
        "its folder. Run this in the member that is to ship the models."
    )


def _has_models(folder: Path) -> bool:
    return bool(discover(folder, folder, lambda _: False))


def _plan(root: Path, workspace: Workspace | None, requirement: str) -> _Setup:
    pyproject = Pyproject.at(root)
    has_hatchling = pyproject.backend == BACKEND
    if has_hatchling and not pyproject.name:
        raise WeightsError(f"{root / 'pyproject.toml'} has no [project] with a name. Add one.")
    config = root / config_file(pyproject.settings or {})
    edits = edits_for_hook(pyproject, requirement) if has_hatchling else {}
    if os.path.lexists(config):
        return _Setup(pyproject, config, None, edits)
    models = discover(root, config.parent, _in_package_predicate(pyproject))
    if workspace:
        models = [m for m in models if workspace.owner_of(config.parent / m.source) == root]
        if workspace.packages == [root] != [workspace.root]:  # No other project can ship these.
            models += _models_outside_members(workspace, config.parent)
    return _Setup(pyproject, config, models, edits)


def _models_outside_members(workspace: Workspace, config_folder: Path) -> list[Proposal]:
    """The models that lie in a workspace, but in none of its members."""
    found = discover(workspace.root, config_folder, lambda _: False)
    return [m for m in found if workspace.owner_of(config_folder / m.source) == workspace.root]


def _in_package_predicate(pyproject: Pyproject) -> Callable[[Path], bool]:
    """A test for whether a file is in a package of the wheel. For other backends it guesses."""
    if pyproject.backend == BACKEND:
        try:
            paths = PackagePaths(pyproject.selected_files())
            return lambda file: paths.member_for(file) is not None
        except WeightsError:
            pass  # The build will say what is wrong with the selection.
    return lambda file: is_in_a_package(pyproject.root, file)


def _write_config(path: Path, models: list[Proposal]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(f"{_HEADER}\n{models_section(models) if models else _EXAMPLE}\n")


def _hook_messages(pyproject: Pyproject, edited: list[str], requirement: str) -> list[str]:
    if pyproject.backend != BACKEND:
        return [
            f"This project builds with {pyproject.backend}, which cannot run the hook.",
            "Build the wheel as you do now, and then run:",
            f"  {_REPAIR}",
        ]
    if not edited:
        return ["The project already has the hook."]
    lines = [f"Added {TABLE} and its build requirement to {' and '.join(edited)}."]
    if "@" not in requirement:
        lines.append(
            "warning: hatch-weights is not on PyPI. Build with an index of your own, or "
            "change the requirement to `hatch-weights @ <git URL>`."
        )
    return lines


def _unassigned_model_messages(workspace: Workspace, apps: list[_Setup]) -> list[str]:
    """Name the models in a workspace that `init` at its root did not list for any project."""
    done = {app.pyproject.root for app in apps}
    lines = [
        f"{member} has models of its own. Run `hatch-weights init` there too."
        for member in workspace.members
        if member not in done and _has_models(member) and Pyproject.at(member).settings is None
    ]
    if is_virtual(workspace.root) and len(workspace.packages) > 1:
        lines += [
            f"{model.source} is in no member. List it in the models.yaml of a member to ship it."
            for model in _models_outside_members(workspace, workspace.root)
        ]
    return lines

"""`hatch-weights init`."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pathspec import GitIgnoreSpec

from .._archive.atomic import explain_write_errors, write_together
from .._config.compose import models_section
from .._config.discover import FileRules, FoundModel, discover, is_in_a_package
from .._config.edit import edit_toml, parse_toml
from .._config.load import parse_config
from .._config.model import Config, Policy
from .._config.names import project_name
from .._config.paths import ProjectFolder
from .._hatch import add_hook
from .._hatch.project import BACKEND, TABLE, Pyproject, config_file, reporting_errors
from .._hatch.uv_cache import add_cache_keys
from .._hatch.workspace import Workspace, is_virtual, uses_uv
from .._release.ignored import ignored_paths
from .._release.placing import PackagePaths
from .._release.project import Project
from ..runtime._shared.errors import WeightsError
from .printing import Outcome

_HEADER = "# The ONNX models that ship in the wheel. `hatch-weights plan` shows what a build does."
_EXAMPLE = "models: {}\n# models:\n#   voice:\n#     source: models/voice.onnx"
_REPAIR = "hatch-weights repair dist/*.whl"
_MOST_NAMED = 10


@dataclass
class _Setup:
    """What `init` will write and say. Nothing has been written yet."""

    root: Path  # Where the command runs.
    requirement: str
    workspace: Workspace | None
    before: dict[Path, bytes | None] = field(default_factory=dict)
    after: dict[Path, bytes] = field(default_factory=dict)
    models: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    next_command: str = _REPAIR

    def shown(self, path: Path) -> str:
        return Path(os.path.relpath(path, self.root)).as_posix()


def run(arguments: Namespace) -> Outcome:
    """Write models.yaml and add the hook, for a project or for the members of a workspace."""
    root: Path = arguments.project.resolve()
    workspace = Workspace.around(root)
    setup = _Setup(root, arguments.requirement or add_hook.installed_requirement(), workspace)
    folders = _project_folders(root, workspace)
    for pyproject in map(Pyproject.at, folders):
        with reporting_errors(pyproject.root):
            _set_up_build(setup, pyproject, *_list_models(setup, pyproject))
    if workspace and workspace.root == root:
        setup.lines += _unassigned_models(setup, workspace, folders)
    for path in setup.after:
        with explain_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
    write_together(setup.after, expected=setup.before)
    if setup.next_command != _REPAIR:
        setup.lines.append(f"Next, run `{setup.next_command}`.")
    written = list(map(setup.shown, setup.after))
    return Outcome(
        setup.lines, {"written": written, "models": setup.models, "next": setup.next_command}
    )


def _project_folders(root: Path, workspace: Workspace | None) -> list[Path]:
    """The projects to set up. At a workspace root that is not a package, these are members."""
    if workspace is None or workspace.root != root or not is_virtual(root):
        return [root]
    packages = workspace.packages
    if folders := [each for each in packages if len(packages) == 1 or discover(each, FileRules())]:
        return folders
    raise WeightsError(
        f"{root} is the root of a uv workspace and not a package, and no member has a model in "
        "its folder. Run this in the member that is to ship the models."
    )


def _list_models(setup: _Setup, pyproject: Pyproject) -> tuple[Config, list[Path]]:
    """Plan a models.yaml unless there is one. Returns it, and the files that it lists."""
    root, workspace, file = pyproject.root, setup.workspace, config_file(pyproject.settings or {})
    path = root / file
    if os.path.lexists(path):
        setup.lines.append(f"{setup.shown(path)} exists, and is left as it is.")
        with suppress(WeightsError):  # The build will say what is wrong with it.
            project = pyproject.project()
            return project.config, [project.locate(each.address) for each in project.config.sources]
        return Config((), Policy(), file), []
    found = discover(root, _file_rules(pyproject))
    if workspace:
        found = [model for model in found if workspace.owner_of(model.path) == root]
        if workspace.packages == [root] != [workspace.root]:  # No other project can ship these.
            found += _models_outside_members(workspace)
    models = [model for model in found if model.graphs]
    section = models_section([model.proposal(path.parent) for model in models])
    setup.before[path] = None
    setup.after[path] = f"{_HEADER}\n{section if models else _EXAMPLE}\n".encode()
    setup.models += [setup.shown(model.path) for model in models]

    files = [file for model in models for file in model.files]
    listed = list(map(setup.shown, files)) or ["no models"]
    setup.lines += [f"Wrote {setup.shown(path)} with:", *(f"  {name}" for name in listed)]
    if others := [setup.shown(file) for model in found for file in model.left_out]:
        if len(others) > _MOST_NAMED + 1:
            others[_MOST_NAMED:] = [f"and {len(others) - _MOST_NAMED} more"]
        setup.lines.append("It does not list these. Add any that the models need:")
        setup.lines += [f"  {name}" for name in others]
    return parse_config(setup.after[path], file), files


def _file_rules(pyproject: Pyproject) -> FileRules:
    """Which files are in a package, and which Hatch excludes. For other backends it guesses."""
    root, ignored = pyproject.root, partial(ignored_paths, pyproject.root)
    if not (root / "pyproject.toml").is_file():
        return FileRules(partial(is_in_a_package, root), ignored_by_git=ignored)
    selected = {}
    with suppress(WeightsError):  # The build will say what is wrong with the selection.
        selected = pyproject.selected_files() if pyproject.backend == BACKEND else {}
    build = pyproject.builder.build_config
    tables = (build, *(build.get("targets", {}).get(name, {}) for name in ("wheel", "sdist")))
    specs = [GitIgnoreSpec.from_lines(map(str, table.get("exclude", ()))) for table in tables]
    packages, shipped = PackagePaths(selected), set(selected.values())

    def is_packaged(file: Path) -> bool:
        return packages.member_for(file) is not None if selected else is_in_a_package(root, file)

    def is_excluded(file: Path) -> bool:
        if file in shipped:
            return False
        name = os.path.relpath(file, root)
        if any(spec.match_file(name) for spec in specs):
            return True
        # Hatch also leaves out a package's file that `include` passes over, or that git ignores.
        # Only the first is a choice about the release, since git often ignores models for size.
        is_in_wheel_package = packages.member_for(file) is not None
        return is_in_wheel_package and not pyproject.builder.config.path_is_excluded(name)

    return FileRules(is_packaged, is_excluded, ignored)


def _set_up_build(setup: _Setup, pyproject: Pyproject, config: Config, listed: list[Path]) -> None:
    """Plan the edits of pyproject.toml and hatch.toml, or explain why there are none."""
    root = pyproject.root
    paths = root / "pyproject.toml", root / "hatch.toml"
    raw = {path: path.read_bytes() if path.is_file() else b"" for path in paths}
    data, hatch = tables = [parse_toml(raw[path], path) for path in paths]
    backend = add_hook.other_backend(pyproject, data)
    if backend and (obstacle := add_hook.obstacle_to_hatchling(pyproject, data, listed)):
        setup.lines += [
            f"This project builds with {backend}, which cannot run the hook. `init` did not switch "
            f"it to Hatchling, because {obstacle}.",
            f'Either set `build-backend = "{BACKEND}"` under [build-system], check which files the '
            "wheel then has, and run `init` again. Only then do `uv run` and editable installs get "
            "the models.",
            "Or build the wheel as you do now, and then run:",
            f"  {_REPAIR}",
        ]
        return
    if backend:
        add_hook.switch_to_hatchling(pyproject, data, hatch)
        setup.lines.append(f"Switched from {backend} to Hatchling, which ships the same files.")
    add_hook.add_hook(pyproject, data, hatch, setup.requirement)

    hooked = [p for p, table in zip(paths, tables, strict=True) if table != parse_toml(raw[p], p)]
    if not hooked:
        setup.lines.append("The project already has the hook.")
    else:
        names = " and ".join(map(setup.shown, hooked))
        setup.lines.append(f"Added {TABLE} and its build requirement to {names}.")
    if hooked and "@" not in setup.requirement:
        setup.lines.append(
            "warning: hatch-weights is not on PyPI. Build with an index of your own, or "
            "change the requirement to `hatch-weights @ <git URL>`."
        )
    project = Project(ProjectFolder(root), config, None)
    if (hooked or uses_uv(root)) and add_cache_keys(data, project):
        setup.lines.append("Added tool.uv.cache-keys, so that uv notices when the models change.")
    for path, table in zip(paths, tables, strict=True):
        if (edited := edit_toml(raw[path], table, setup.shown(path))) != raw[path]:
            setup.before[path], setup.after[path] = raw[path], edited

    declared = {project_name(item) for item in data["project"].get("dependencies", ())}
    if backend == "uv_build" and not any(name.startswith("onnxruntime") for name in declared):
        setup.lines.append("The loader needs two packages: run `uv add numpy onnxruntime`.")
    in_project = "uv build" if backend == "uv_build" else "hatch build"
    setup.next_command = in_project if root == setup.root else "uv build --all-packages"


def _models_outside_members(workspace: Workspace) -> list[FoundModel]:
    """The models that lie in a workspace, but in none of its members."""
    rules = FileRules(ignored_by_git=partial(ignored_paths, workspace.root))
    found = discover(workspace.root, rules)
    return [model for model in found if workspace.owner_of(model.path) == workspace.root]


def _unassigned_models(setup: _Setup, workspace: Workspace, done: list[Path]) -> Iterator[str]:
    """Name the models in a workspace that `init` at its root did not list for any project."""
    for member in (member for member in workspace.members if member not in done):
        if discover(member, FileRules()) and Pyproject.at(member).settings is None:
            yield f"{member} has models of its own. Run `hatch-weights init` there too."
    if is_virtual(workspace.root) and len(workspace.packages) > 1:
        for model in _models_outside_members(workspace):
            name = setup.shown(model.path)
            yield f"{name} is in no member. List it in the models.yaml of a member to ship it."

"""uv workspaces: a root folder whose pyproject.toml lists other projects as its members."""

from __future__ import annotations

import os
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .._config.edit import parse_toml
from .._config.load import DEFAULT_FILE
from .._release.pins import read_pyproject
from ..runtime._shared.errors import WeightsError
from .project import Pyproject


@dataclass(frozen=True)
class Workspace:
    """The folders of a workspace's projects."""

    root: Path
    members: tuple[Path, ...]  # Without the root itself.

    @classmethod
    def at(cls, root: Path) -> Workspace | None:
        """The workspace whose root this folder is."""
        table = _uv_settings(root).get("workspace")
        if not isinstance(table, dict):
            return None
        try:
            return cls(root, tuple(sorted(_members(root, table) - {root})))
        except (TypeError, ValueError, NotImplementedError):
            raise WeightsError(
                f"{root / 'pyproject.toml'}: `members` and `exclude` of tool.uv.workspace must be "
                "lists of relative folders or globs. Correct them."
            ) from None

    @classmethod
    def around(cls, folder: Path) -> Workspace | None:
        """The workspace that has this folder as its root or as a member."""
        # uv looks no further up than the nearest pyproject.toml.
        above = next(
            (each for each in folder.parents if (each / "pyproject.toml").is_file()), folder
        )
        workspace = cls.at(folder) or cls.at(above)
        return workspace if workspace and folder in (workspace.root, *workspace.members) else None

    @property
    def packages(self) -> list[Path]:
        """The projects that uv builds, which may include the root."""
        return [folder for folder in (self.root, *self.members) if not is_virtual(folder)]

    def owner_of(self, path: Path) -> Path:
        """The innermost member that a path lies in, or else the root."""
        path = Path(os.path.normpath(path))
        return next((each for each in (path, *path.parents) if each in self.members), self.root)


def is_virtual(folder: Path) -> bool:
    """Whether uv treats this project as only a list of dependencies, and does not build it."""
    document, settings = _read(folder), _uv_settings(folder)
    if "package" in settings:
        return not settings["package"]
    return "workspace" in settings and not {"project", "build-system"} <= document.keys()


def uses_uv(folder: Path) -> bool:
    """Whether there is any sign that uv installs this project."""
    return bool((folder / "uv.lock").is_file() or _uv_settings(folder) or Workspace.around(folder))


def would_hide_uv_settings(folder: Path) -> bool:
    """Whether a new [tool.uv] table here would stop uv from reading a parent folder's settings.

    uv reads only the nearest settings, such as those that name a private index. For a member of
    a workspace, it starts at the root.
    """

    def has_settings(each: Path) -> bool:
        return (each / "uv.toml").is_file() or "uv" in _read(each).get("tool", {})

    is_read = not (has_settings(folder) or Workspace.around(folder))
    return is_read and any(map(has_settings, folder.parents))


def apps_at(folder: Path) -> list[Pyproject]:
    """The projects that a command applies to when it is run in this folder.

    At the root of a workspace, these are all its projects that have models. Anywhere else it is
    the folder's own project.
    """
    workspace = Workspace.at(folder)
    if workspace is None:
        return [Pyproject.at(folder)]
    if apps := apps_in(workspace):
        return apps
    raise WeightsError(
        f"No project of the workspace at {folder} has a {DEFAULT_FILE}. Run `hatch-weights init`."
    )


def apps_in(workspace: Workspace) -> list[Pyproject]:
    """The projects of a workspace that have models."""
    projects = [Pyproject.at(folder) for folder in (workspace.root, *workspace.members)]
    return [
        each
        for each in projects
        # A virtual root may hold a models.yaml that a member names with `config`.
        if each.settings is not None
        or ((each.root / DEFAULT_FILE).exists() and not is_virtual(each.root))
    ]


def _members(root: Path, table: dict[str, Any]) -> set[Path]:
    """As uv finds them: in `exclude`, `*` also matches a slash."""
    patterns, excluded = (
        [*map(os.path.normpath, table.get(k, []))] for k in ("members", "exclude")
    )
    return {
        folder.resolve()
        for pattern in patterns
        for folder in (root.glob(pattern) if pattern != "." else ())
        if (folder / "pyproject.toml").is_file()
        and _uv_settings(folder).get("managed") is not False
        and not any(fnmatchcase(os.path.relpath(folder, root), each) for each in excluded)
    }


def _uv_settings(folder: Path) -> dict[str, Any]:
    tools = _read(folder).get("tool")
    settings = tools.get("uv") if isinstance(tools, dict) else None
    return settings if isinstance(settings, dict) else {}


def _read(folder: Path) -> dict[str, Any]:
    """A folder's pyproject.toml. One that cannot be read is reported by whatever builds it."""
    try:
        return parse_toml(read_pyproject(folder), folder)
    except WeightsError:
        return {}

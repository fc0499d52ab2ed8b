"""Tell which project a finished wheel was built from, for `repair` and `check`."""

import configparser
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from .._archive.reading import WheelFile, installed_path
from .._config.load import DEFAULT_FILE
from .._config.names import project_name
from .._release.project import Project
from ..runtime._shared.errors import WeightsError
from .project import PROJECT_FILES, Pyproject
from .workspace import Workspace, apps_in


def surrounding_project() -> Project | None:
    """The project in or above the current folder, if there is one and it has a models.yaml."""
    here = Path.cwd()
    for names in (PROJECT_FILES[:1], PROJECT_FILES):
        roots = (f for f in (here, *here.parents) if any((f / name).is_file() for name in names))
        if root := next(roots, None):
            try:
                pyproject = Pyproject.at(root)
            except WeightsError:
                continue  # Some other kind of project.
            if pyproject.settings is not None or (root / DEFAULT_FILE).exists():
                return pyproject.project()
    return None


def nearby_projects() -> list[Project]:
    """The surrounding project, and then those of the workspace that the current folder is in."""
    here, current = Path.cwd(), surrounding_project()
    workspace = next(filter(None, map(Workspace.at, (here, *here.parents))), None)
    others = [app.project() for app in apps_in(workspace)] if workspace else []
    return [current, *others] if current else others


def project_of(wheel: Path, projects: Iterable[Project]) -> Project | None:
    """The project that this wheel was built from, as its app wheel or as a model wheel."""
    name = project_name(wheel.name.split("-")[0])
    for project in projects:
        if any(model.wheel == name for model in project.config.models):
            return project
        declared = project.name or _name_in_setup_cfg(project.folder.root)
        if declared == name or (declared is None and _has_the_code_of(wheel, project.folder.root)):
            return project
    return None


def _name_in_setup_cfg(root: Path) -> str | None:
    parser = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error, ValueError):
        parser.read(root / "setup.cfg", encoding="utf-8-sig")
        return project_name(parser.get("metadata", "name")) or None
    return None


def _has_the_code_of(wheel: Path, root: Path) -> bool:
    """Whether most of the wheel's modules are in the project, for one named only in setup.py."""
    try:
        with WheelFile.at(wheel) as opened:
            paths = list(filter(None, map(installed_path, opened.members)))
        sites = [root, *(folder for folder in root.iterdir() if folder.is_dir())]
    except (OSError, WeightsError):
        return False  # `check` or `repair` reports the damaged wheel when it opens it.
    paths = [path for path in paths if ".dist-info/" not in path and "/_weights/" not in path]
    paths = [path for path in paths if path.endswith(".py")] or paths
    return any(2 * sum(os.path.isfile(site / p) for p in paths) > len(paths) for site in sites)

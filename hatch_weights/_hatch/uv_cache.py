"""Make uv build an app again when its models change.

uv reuses its last build of a project until a file in `tool.uv.cache-keys` has a newer ctime.
"""

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._config.discover import data_files_of
from .._config.edit import parse_toml
from .._config.paths import is_anchored, join
from .._release.pins import FILE, read_pyproject
from .._release.project import Project
from ..runtime._shared.errors import WeightsError
from .workspace import would_hide_uv_settings

_DEFAULT_KEYS = ({"file": FILE}, {"dir": "src"})  # Setting `cache-keys` replaces these.


def add_cache_keys(pyproject: dict[str, Any], project: Project) -> list[str]:
    """Add the keys that the models need to the data of a pyproject.toml, and return them."""
    added = [key for key in _unwatched(pyproject, project) if not is_anchored(key)]
    if not added or would_hide_uv_settings(project.folder.root):
        return []
    settings = pyproject.setdefault("tool", {}).setdefault("uv", {})
    keys = settings.setdefault("cache-keys", list(_DEFAULT_KEYS))
    keys += [{"file": key} for key in added]
    # Renaming a folder changes no ctime in it. A `dir` key shows that another one took its place.
    folders = dict.fromkeys(posixpath.dirname(re.split(r"[*?\[]", key)[0]) for key in added)
    new_folders = [name for name in folders if name.strip("./") and {"dir": name} not in keys]
    keys += [{"dir": name} for name in new_folders]
    return added + new_folders


def rebuild_unless_watched(project: Project) -> None:
    """After a build by uv, keep uv from reusing it if uv could miss a change of a model.

    The cache keys may lack a model, and they do not show that a link now leads to an older file.
    uv reads them before the build, so a newer ctime on pyproject.toml makes this build stale.
    """
    root = project.folder.root.resolve()
    if project.folder.is_sdist:
        return
    local = [Path(os.path.abspath(root / path)) for path in _local_paths(project)]
    paths = (each for path in local for each in (path, *(path.rglob("*") if path.is_dir() else ())))
    is_unwatched = _unwatched(parse_toml(read_pyproject(root), FILE), project)
    if is_unwatched or any(path.resolve() != path for path in paths):
        with suppress(OSError):
            (root / FILE).chmod((root / FILE).stat().st_mode)


def _unwatched(pyproject: dict[str, Any], project: Project) -> list[str]:
    """The keys for the models' local files that pyproject.toml lacks."""
    keys = pyproject.get("tool", {}).get("uv", {}).get("cache-keys", [])
    if not isinstance(keys, list):
        raise WeightsError(f"{FILE}: tool.uv.cache-keys must be a list. Correct it.")
    wanted = []
    for path in _local_paths(project):
        actual = project.folder.locate(path)
        is_glob = not actual.exists() and path != project.config.file
        pattern = path if is_glob else re.sub(r"[*?\[{]", r"[\g<0>]", path)
        wanted.append(posixpath.join(pattern, "**/*") if actual.is_dir() else pattern)
    return [key for key in dict.fromkeys(wanted) if key not in keys and {"file": key} not in keys]


def _local_paths(project: Project) -> Iterator[str]:
    """The files, folders and globs that the models are built from, from the project's root."""
    yield project.config.file
    for source in project.config.sources:
        if source.kind == "path":
            yield (path := project.path_of(source.address))
            data = data_files_of(project.locate(source.address))
            yield from (join(posixpath.dirname(path), location) for location in data)

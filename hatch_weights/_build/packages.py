"""Find the package that gets the loader, and the path in the wheel of a `keep-path` model."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

from .._archive.reading import installed_path, is_package_member
from .._config.model import Config
from ..runtime._shared.errors import WeightsError, suggestion


def find_package(
    config: Config, members: Collection[str], kept: Collection[str]
) -> tuple[str, str]:
    """The package that gets `_weights`, as it is imported and as a folder of the wheel.

    If the wheel has several packages, it is the one that holds the first of the `kept` members.
    """
    installed = {path: member for member in members if (path := installed_path(member))}
    found = _top_packages(installed)
    holding = (
        package
        for path in map(installed_path, kept)
        for package in found
        if (path or "").startswith(f"{package.replace('.', '/')}/")
    )
    # A package that holds only models has no Python file, so `found` lacks it.
    bare = (top for path in map(installed_path, kept) if (top := (path or "").split("/")[0]))
    package = config.package or (found[0] if len(found) == 1 else next(holding, None))
    package = package or next(filter(str.isidentifier, bare), None)
    listed = ", ".join(found) or "none"
    if package is None:
        raise WeightsError(
            f"{config.package_where}: the wheel needs one package to hold the models, and has "
            f"{len(found)} ({listed}). "
            + (f"Add `package: {found[0]}`." if found else "Put the app's code in a package.")
        )
    prefix = package.replace(".", "/") + "/"
    for path, member in installed.items():
        if path.startswith(prefix):
            return package, member.removesuffix(path) + prefix.rstrip("/")
    hint = suggestion(package, found) or f" Its packages are: {listed}."
    raise WeightsError(f"{config.package_where}: the wheel has no package {package!r}.{hint}")


def _top_packages(paths: Collection[str]) -> list[str]:
    folders = {PurePosixPath(path).parent for path in paths if path.endswith(".py")}
    regular = {PurePosixPath(path).parent for path in paths if path.endswith("/__init__.py")}
    tops = {folder for folder in regular if not regular.intersection(folder.parents)}
    tops = tops or {PurePosixPath(folder.parts[0]) for folder in folders if folder.parts}
    return sorted(".".join(top.parts) for top in tops if all(map(str.isidentifier, top.parts)))


class PackagePaths:
    """Maps a file of the project to the path that it has, or would have, in the wheel."""

    def __init__(self, origins: Mapping[str, Path]) -> None:
        self._files: dict[Path, str] = {}
        self._folders: dict[Path, str] = {}
        for member, origin in origins.items():
            if not is_package_member(member):
                continue
            path = Path(os.path.abspath(origin))
            self._files.setdefault(path, member)
            # Learn the folders only from Python files. A data file may be force-included from
            # a folder that is no package.
            if not member.endswith(".py"):
                continue
            while path.name == posixpath.basename(member) and is_package_member(member):
                path, member = path.parent, posixpath.dirname(member)
                self._folders.setdefault(path, member)

    def member_for(self, file: Path) -> str | None:
        """The file's path in the wheel, even if the backend skips the file as git-ignored."""
        path = Path(os.path.abspath(file))
        if path in self._files:
            return self._files[path]
        for folder in path.parents:
            if folder in self._folders:
                return f"{self._folders[folder]}/{path.relative_to(folder).as_posix()}"
        return None

"""Choose the paths in the wheel: of the loader, and of each file of a model."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from .._archive.content import Blob, Content, SourceFile
from .._archive.reading import (
    BaseWheel,
    have_same_bytes,
    installed_key,
    installed_path,
    is_package_member,
)
from .._config.load import config_error
from .._config.model import Config, Where
from .._config.paths import is_added_by_sdist
from ..runtime._shared.errors import WeightsError, suggestion
from .models import ModelPlan
from .resolve import next_to

KeptMembers = Mapping[str, Mapping[str, str]]  # By model, and then by the file's name in it.


class PlacedModel(NamedTuple):
    """A planned model, with the path in the wheel of each of its files."""

    model: ModelPlan
    members: Mapping[str, str]  # By the file's name in the model's folder.
    paths: Mapping[str, str]  # For the manifest. Empty unless the model keeps its path.


class PlannedFile(NamedTuple):
    """A member that a model adds to a wheel."""

    content: Content
    is_deflated: bool
    is_executable: bool
    where: Where  # Of its model.


def place(model: ModelPlan, folder: str, kept: Mapping[str, str] | None = None) -> PlacedModel:
    """Place a model's files below the loader's `folder`, or at the `kept` paths if given."""
    if kept is None:
        members = {name: f"{folder}/{model.name}/{name}" for name in model.files}
        return PlacedModel(model, members, {})
    paths = {name: posixpath.relpath(f"/{member}", f"/{folder}") for name, member in kept.items()}
    return PlacedModel(model, kept, paths)


def planned_files(models: Sequence[PlacedModel]) -> dict[str, PlannedFile]:
    """The members that some models add. Kept models may share one, if they agree on its bytes."""
    files: dict[str, PlannedFile] = {}
    for each in models:
        model, executables = each.model, _executables(each)
        for name, member in each.members.items():
            content, where = model.files[name], model.config.where
            file = PlannedFile(content, name in model.deflated, name in executables, where)
            first = files.setdefault(member, file)
            one, other = first.content.copied_blob, content.copied_blob
            if first.content.pieces != content.pieces and not (
                one and other and have_same_bytes(one, other)
            ):
                problem = (
                    f"{member} would have two different contents, one of them for "
                    f"{first.where.key}. Rename one file, or list the folder that holds both as "
                    "one model."
                )
                raise config_error([(where, problem)])
    return files


def _executables(placed: PlacedModel) -> set[str]:
    """The files that keep an executable mode: companions, and whatever stays in its place."""
    model = placed.model.resolved
    sources = dict(model.companions)
    if placed.paths:
        sources |= {name: graph.file for name, graph in model.graphs.items()} | model.data
    local = ((name, each) for name, blob in sources.items() for each in model.local([blob]))
    return {name for name, each in local if is_executable(each.file.path)}


def is_executable(path: Path) -> bool:
    """Whether a backend gives this file the mode 755."""
    return path.is_file() and bool(path.stat().st_mode & 0o100)


def kept_members(models: Sequence[ModelPlan], base: BaseWheel) -> KeptMembers:
    """For each `keep-path` model, the path in the wheel of each of its files."""
    keeping = [model for model in models if model.config.keep_path]
    base = base.without(set(filter(is_added_by_sdist, base.origins)))
    paths = PackagePaths(base.origins if keeping else {})
    return {model.name: _members_kept_by(model, base, paths) for model in keeping}


def _members_kept_by(model: ModelPlan, base: BaseWheel, paths: PackagePaths) -> dict[str, str]:
    resolved = model.resolved

    def member_for(blob: Blob) -> str | None:
        if base.members.get(blob.name) is blob:  # `repair` found the model in the wheel itself.
            return blob.name
        return next((paths.member_for(f.file.path) for f in resolved.local([blob])), None)

    name, graph = next(iter(resolved.graphs.items()))
    if (member := member_for(graph.file) or _packaged_copy(graph.file, base)) is None:
        problem = (
            f"{graph.file.name} is not inside a package of the wheel, so it has no path to "
            "keep. Move it there, or remove `keep-path`."
        )
        raise config_error([(model.config.where, problem)])
    home = "/".join(member.split("/")[: -len(name.split("/"))])
    members = {file: posixpath.join(home, file) for file in model.files} | {name: member}
    for file in resolved.companions.keys() - set(model.data):
        members[file] = member_for(resolved.companions[file]) or members[file]
    for file, locations in resolved.companion_data.items():  # Data has to follow its graph.
        for location in locations:
            members[next_to(file, location)] = next_to(members[file], location)
    return members


def _packaged_copy(graph: Blob, base: BaseWheel) -> str | None:
    """Find the member with a graph's bytes: a link to it, or the sdist's copy of that link."""
    for member, path in base.origins.items():
        if (
            is_package_member(member)
            and path.is_file()
            and have_same_bytes(SourceFile.at(path), graph)
        ):
            return member
    return None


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


def find_package(
    config: Config, members: Collection[str], kept: Collection[str]
) -> tuple[str, str]:
    """The package that gets `_weights`, as it is imported and as a folder of the wheel.

    If the wheel has several packages, it is the one that holds the first of the `kept` members.
    """
    own = sorted(member for member in members if not is_added_by_sdist(member))
    installed = {path: member for member in own if (path := installed_path(member))}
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
        options = " or ".join(f"`package: {each}`" for each in found)
        fix = f"Add {options}, whichever the app imports `_weights` from."
        raise WeightsError(
            f"{config.package_where}: the wheel needs one package to hold the models, and has "
            f"{len(found)} ({listed}). " + (fix if found else "Put the app's code in a package.")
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


def require_room_for_loader(package: str, folder: str, names: set[str]) -> None:
    """Refuse a member that the loader's package would overwrite or hide."""
    place = re.escape(installed_key(folder))
    in_the_way = re.compile(rf"{place}(/.*|\.pyc?|(\.[^/]+)?\.(so|pyd))?")
    for name in sorted(names):
        if in_the_way.fullmatch(installed_key(name)):
            raise WeightsError(
                f"{name} is in the way of {package}._weights, which the build creates. "
                "Rename it, or exclude it from the wheel."
            )

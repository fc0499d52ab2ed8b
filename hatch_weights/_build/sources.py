"""Tell the models' own sources from the project's other files, so that each ships only once."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from .._archive.reading import BaseWheel, have_same_bytes, installed_path
from .._config.model import Where
from .._config.paths import is_added_by_sdist
from .._content import Blob, SourceFile, identity_of
from .models import ModelPlan
from .placing import kept_members
from .resolve import ResolvedModel

KeptMembers = Mapping[str, Mapping[str, str]]  # By model, and then by the file's name in it.
_CODE = re.compile(r".*\.(py[icd]?|so(\.\d+)*|dll|dylib)|py\.typed")


class SourceFiles:
    """The local files that belong to some models, which the backend's selection must not add.

    Graphs and data files are matched by inode, so that a link cannot ship them a second time.
    Companions are matched by path.
    """

    def __init__(self, models: Iterable[ResolvedModel]) -> None:
        self._weights: dict[object, ResolvedModel] = {}
        self._others: dict[str, ResolvedModel] = {}
        for model in models:
            self._weights.update((f.file.identity, model) for f in model.local(model.weights))
            companions = model.local(set(model.companions.values()) - model.project_files)
            # Code in a model's folder stays importable.
            paths = [f.file.path for f in companions if not _CODE.fullmatch(f.file.path.name)]
            self._others.update((path_key(path), model) for path in (*paths, *model.excluded))

    def with_weights(self, path: Path) -> ResolvedModel | None:
        """The model whose graph or data this file is."""
        return self._weights.get(identity_of(path)) if self._weights else None

    def owner(self, path: Path) -> ResolvedModel | None:
        """The model that this file belongs to."""
        return self._others.get(path_key(path)) or self.with_weights(path)


def path_key(path: Path) -> str:
    """A key that is equal for every spelling of one path. Links are not followed."""
    return os.path.normcase(os.path.abspath(path))


def source_members(
    models: Sequence[ModelPlan], base: BaseWheel, kept: KeptMembers
) -> dict[str, Where]:
    """The members that are the models' own sources. Left in, they would ship a second time."""
    moving = SourceFiles(model.resolved for model in models if model.name not in kept)
    found = {}
    for member, path in base.origins.items():
        # A companion that is also the app's licence, script or shared data stays there too.
        is_packaged = installed_path(member) and ".dist-info/" not in member
        if model := moving.owner(path) if is_packaged else moving.with_weights(path):
            found[member] = model.config.where
    for plan in models:
        if plan.name in kept:
            members = _sources_in_place(plan.resolved, base, kept[plan.name])
            found.update(dict.fromkeys(members, plan.config.where))
    return found


def withheld_members(
    models: Sequence[ModelPlan], origins: Mapping[str, Path], *, keeps_paths: bool
) -> set[str]:
    """The models' sources, which the backend should skip: compressing them only wastes time."""
    base = BaseWheel({}, origins).without(set(filter(is_added_by_sdist, origins)))
    kept = kept_members(models, base) if keeps_paths else {}
    # A kept file copies its mode from the backend's member, so executables are not skipped.
    in_place = {member for members in kept.values() for member in members.values()}
    executables = {name for name in in_place & origins.keys() if is_executable(origins[name])}
    return source_members(models, base, kept).keys() - executables


def is_executable(path: Path) -> bool:
    """Whether a backend gives this file the mode 755."""
    return path.is_file() and bool(path.stat().st_mode & 0o100)


def dropped_link_warnings(
    models: Sequence[ModelPlan], base: BaseWheel, sources: Iterable[str]
) -> Iterator[str]:
    """Warn of each link to a model's weights, and each copy in shared data, that is left out."""
    resolved = [model.resolved for model in models]
    moving = SourceFiles(model for model in resolved if not model.config.keep_path)
    listed = {path_key(f.file.path) for model in resolved for f in model.local(model.fetched)}
    for member in sources:
        path = base.origins.get(member)
        if not (path and (model := moving.with_weights(path))):
            continue
        if not installed_path(member):
            yield (
                f"{model.config.where}: {member} is a copy of a file of this model, so it is left "
                "out. Open the model with `load(NAME)`, and remove it from the wheel's shared data."
            )
        elif path_key(path) not in listed:
            yield (
                f"{model.config.where}: {member} is another name for a file of this model, so it "
                "is left out. If the app opens it, list it as a model with `keep-path: true`."
            )


def _sources_in_place(
    model: ResolvedModel, base: BaseWheel, members: Mapping[str, str]
) -> Iterator[str]:
    """The members that a `keep-path` model replaces: its own files, and graphs under `exclude`."""
    places: list[tuple[str, Blob]] = [(members[n], blob) for n, blob in model.companions.items()]
    for name, graph in model.graphs.items():
        folder = posixpath.dirname(members[name])
        places.append((members[name], graph.file))
        places += [(posixpath.join(folder, at), blob) for at, blob in graph.data_files.items()]
    for member, blob in places:
        if base.members.get(member) is blob or _is_origin(blob, base.origins.get(member)):
            yield member
    if excluded := set(map(path_key, model.excluded)):
        yield from (member for member, path in base.origins.items() if path_key(path) in excluded)


def _is_origin(blob: Blob, origin: Path | None) -> bool:
    return bool(origin and origin.is_file() and have_same_bytes(SourceFile.at(origin), blob))

"""Decide the fate of each file that the backend puts in a wheel or an sdist."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from .._archive.content import Blob, SourceFile, identity_of
from .._archive.listing import find_manifests, members_of
from .._archive.reading import BaseWheel, have_same_bytes, installed_path
from .._config.model import ModelConfig
from .._config.names import project_name
from .._config.paths import is_added_by_sdist
from ..runtime._shared import manifest
from .placing import KeptMembers
from .project import Project
from .resolve import ResolvedModel, Role, next_to


class Fate(NamedTuple):
    """What happens to one of the backend's members, and for which model's sake.

    keep     It stays as it is.
    move     It ships elsewhere: in the loader's folder, or in a model wheel.
    replace  The build writes its own version, under the same name or beside it.
    drop     It does not ship.
    """

    action: Literal["keep", "move", "replace", "drop"]
    model: ModelConfig | None = None


Fates = Mapping[str, Fate]  # By member.
KEEP = Fate("keep")


def leaving(fates: Fates) -> set[str]:
    """The members that are not copied from the backend's archive."""
    return {member for member, fate in fates.items() if fate.action != "keep"}


def path_key(path: Path) -> str:
    """A key that is equal for every spelling of one path. Links are not followed."""
    return os.path.normcase(os.path.abspath(path))


def wheel_fates(
    project: Project, models: Sequence[ResolvedModel], base: BaseWheel, kept: KeptMembers
) -> dict[str, Fate]:
    """The fate of each member of a wheel. The models that `kept` lacks leave their places.

    A link to a model's file is the app's own way to that model, so it stays. If that ships a
    large model twice, the policy for unlisted models reports it.
    """
    claims = _claims(models)
    in_model_wheels = {path_key(project.folder.root / n) for n in project.files_of_model_wheels}
    in_place = {
        member: model.config
        for model in models
        if model.config.name in kept
        for member in _sources_in_place(model, base, kept[model.config.name])
    }

    def fate_of(member: str) -> Fate:
        if is_added_by_sdist(member):  # A pattern such as `include = ["*.json"]` selects these.
            return Fate("drop")
        if member in in_place:
            return Fate("replace", in_place[member])
        # A model's file that is also the app's licence, script or shared data stays there too.
        if member not in base.origins or ".dist-info/" in member or not installed_path(member):
            return KEEP
        if (key := path_key(base.origins[member])) in in_model_wheels:
            return Fate("move")
        for model, role in claims.get(key, ()):
            if role == "excluded":
                return Fate("drop", model)
            if role in ("weights", "companion") and model.name not in kept:
                return Fate("move", model)
        return KEEP

    return {member: fate_of(member) for member in {**base.members, **base.origins}}


def sdist_fates(
    models: Sequence[ResolvedModel],
    origins: Mapping[str, Path],
    carried: Collection[str],
    needed: Iterable[Path],
) -> dict[str, Fate]:
    """The fate of each member of an sdist.

    The build itself writes the `carried` members, and the wheel cannot be built without the
    `needed` files. The weights of a model wheel go even so, under whatever name.
    """
    claims, needed_keys = _claims(models), set(map(path_key, needed))
    weights = {  # The download cache may lie in the project too.
        model.fetched[blob].file.identity: model.config
        for model in sorted(models, key=lambda model: bool(model.config.wheel))
        for blob in model.weights
    }
    wheels = {model.config.wheel: model.config for model in models if model.config.wheel}
    # A graph with data files is left out of these, since another model may have the same graph.
    originals = {
        blob: model.config
        for model in models
        if model.config.wheel
        for graph in model.graphs.values()
        for blob in graph.data_files.values() or [graph.file]
    }

    def owner_of_copy(path: Path) -> ModelConfig | None:
        if not originals or path_key(path) in needed_keys or not path.is_file():
            return None
        file = SourceFile.at(path)
        alike = (blob for blob in originals if blob.size and have_same_bytes(file, blob))
        return next(map(originals.get, alike), None)

    def fate_of(name: str, path: Path) -> Fate:
        owner = weights.get(identity_of(path)) or owner_of_copy(path)
        if path.suffix == ".whl":  # A model wheel may have been built into any folder.
            owner = wheels.get(project_name(path.name.partition("-")[0]))
        if name in carried:
            return Fate("replace")
        if owner and owner.wheel:
            return Fate("move", owner)
        if path_key(path) in needed_keys:
            return KEEP
        for model, role in claims.get(path_key(path), ()):
            if role != "shared":
                return Fate("move" if role == "companion" and model.wheel else "drop", model)
        return Fate("drop", owner) if owner else KEEP  # A link would ship the weights twice.

    return {name: fate_of(name, path) for name, path in origins.items()}


def earlier_manifest(base: BaseWheel, folder: str) -> manifest.Manifest | None:
    """The manifest in the loader's folder, if the hook or `repair` has processed this wheel."""
    member = f"{folder}/{manifest.NAME}"
    if member not in base.members or member in base.origins:
        return None
    return find_manifests({member: base.members[member]}).get(folder)


def earlier_output(
    base: BaseWheel, folder: str, earlier: manifest.Manifest, kept: KeptMembers
) -> dict[str, Fate]:
    """The fates of the members that an earlier build or `repair` added."""
    ours = [n for n in base.members if n.startswith(f"{folder}/") and n not in base.origins]
    output = {name for name in ours if name.endswith((".py", "/py.typed"))}
    output.add(f"{folder}/{manifest.NAME}")
    still_kept = {member for members in kept.values() for member in members.values()}
    for name, entry in earlier["models"].items():
        members = members_of(folder, name, entry)
        if not entry["paths"]:
            output.update(members.values())
        elif all(members[graph] in still_kept for graph in entry["graphs"]):
            output.update(members[file] for file in (*entry["graphs"], *entry["data"]))
            output.update(still_kept.intersection(members.values()))
    return dict.fromkeys(output, Fate("replace"))


def _claims(models: Sequence[ResolvedModel]) -> dict[str, list[tuple[ModelConfig, Role]]]:
    """For the `path_key` of each file that belongs to some models, its role in each of them."""
    claims = defaultdict(list)
    for model in models:
        for path, role in model.roles.items():
            claims[path_key(path)].append((model.config, role))
    return claims


def _sources_in_place(
    model: ResolvedModel, base: BaseWheel, members: Mapping[str, str]
) -> Iterator[str]:
    """The members that hold a `keep-path` model's own files, as they are before the build."""
    places: list[tuple[str, Blob]] = [(members[n], blob) for n, blob in model.companions.items()]
    for name, graph in model.graphs.items():
        places.append((members[name], graph.file))
        places += [(next_to(members[name], at), blob) for at, blob in graph.data_files.items()]
    for member, blob in places:
        origin = base.origins.get(member)
        if base.members.get(member) is blob or (
            origin and origin.is_file() and have_same_bytes(SourceFile.at(origin), blob)
        ):
            yield member

"""Choose the path in the wheel of each file of a model."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from .._archive.reading import BaseWheel, have_same_bytes, installed_key, is_package_member
from .._checks.gate import find_manifests, members_of
from .._config.load import config_error
from .._config.model import Where
from .._content import Blob, Content, SourceFile
from ..runtime._shared import manifest
from ..runtime._shared.errors import WeightsError
from .models import ModelPlan
from .packages import PackagePaths


@dataclass(frozen=True)
class PlacedModel:
    """A planned model, with the path in the wheel of each of its files."""

    model: ModelPlan
    members: Mapping[str, str]  # By the file's name in the model's folder.
    paths: Mapping[str, str]  # For the manifest. Empty unless the model keeps its path.


def place(model: ModelPlan, folder: str, kept: Mapping[str, str] | None = None) -> PlacedModel:
    """Place a model's files below the loader's `folder`, or at the `kept` paths if given."""
    if kept is None:
        members = {name: f"{folder}/{model.name}/{name}" for name in model.files}
        return PlacedModel(model, members, {})
    paths = {name: posixpath.relpath(f"/{member}", f"/{folder}") for name, member in kept.items()}
    return PlacedModel(model, kept, paths)


def planned_files(models: Sequence[PlacedModel]) -> Iterator[tuple[str, Content, bool]]:
    """Yield each member once, with its content and whether to deflate it."""
    seen = set()
    for each in models:
        for name, member in each.members.items():
            if member not in seen:
                seen.add(member)
                yield member, each.model.files[name], name in each.model.deflated


def added_members(models: Sequence[PlacedModel]) -> dict[str, tuple[Content, Where]]:
    """Each member that the models add, with its content and its model's place in models.yaml."""
    added: dict[str, tuple[Content, Where]] = {}
    for each in models:
        for name, member in each.members.items():
            content, where = each.model.files[name], each.model.config.where
            first, owner = added.setdefault(member, (content, where))
            blobs = first.copied_blob, content.copied_blob
            if first.pieces != content.pieces and not (
                blobs[0] and blobs[1] and have_same_bytes(blobs[0], blobs[1])
            ):
                problem = (
                    f"{member} would have two different contents, one of them for {owner.key}. "
                    "Rename one file, or list the folder that holds both as one model."
                )
                raise config_error([(where, problem)])
    return added


def kept_members(models: Sequence[ModelPlan], base: BaseWheel) -> dict[str, dict[str, str]]:
    """For each `keep-path` model, the path in the wheel of each of its files."""
    keeping = [model for model in models if model.config.keep_path]
    paths = PackagePaths(base.origins if keeping else {})
    return {model.name: _members_kept_by(model, base, paths) for model in keeping}


def _members_kept_by(model: ModelPlan, base: BaseWheel, paths: PackagePaths) -> dict[str, str]:
    resolved = model.resolved

    def member_for(blob: Blob) -> str | None:
        if base.has(blob):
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
            members[_beside(file, location)] = _beside(members[file], location)
    return members


def _beside(graph: str, location: str) -> str:
    return posixpath.join(posixpath.dirname(graph), location)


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


def earlier_manifest(base: BaseWheel, folder: str) -> manifest.Manifest | None:
    """The wheel's manifest, if the hook or `repair` has already processed this wheel."""
    member = f"{folder}/{manifest.NAME}"
    if member not in base.members or member in base.origins:
        return None
    return find_manifests({member: base.members[member]}).get(folder)


def earlier_output(base: BaseWheel, folder: str, placed: Sequence[PlacedModel]) -> set[str]:
    """The members that an earlier build or `repair` added, which this one replaces."""
    if (earlier := earlier_manifest(base, folder)) is None:
        return set()
    ours = [n for n in base.members if n.startswith(f"{folder}/") and n not in base.origins]
    output = {name for name in ours if name.endswith((".py", "/py.typed", "/editable.json"))}
    output.add(f"{folder}/{manifest.NAME}")
    added = {member for each in placed for member in each.members.values()}
    for name, entry in earlier["models"].items():
        members = members_of(folder, name, entry)
        if not entry["paths"]:
            output.update(members.values())
        elif all(members[graph] in added for graph in entry["graphs"]):
            output.update(members[file] for file in (*entry["graphs"], *entry["data"]))
            output.update(added.intersection(members.values()))
    return output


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

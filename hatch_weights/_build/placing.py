"""Give each file of a model its member in the wheel, among those that the backend has made."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._checks.gate import manifests_among, members_of
from .._config.load import report
from .._content import Blob, Content
from ..runtime._shared import manifest
from ..runtime._shared.errors import WeightsError
from .models import ModelPlan
from .packages import PackagePaths
from .sources import SourceFiles


@dataclass(frozen=True)
class BaseWheel:
    """The wheel that the build backend has made, or would make."""

    members: Mapping[str, Blob]
    origins: Mapping[str, Path]  # The file behind each member where known, withheld ones too.

    def has(self, blob: Blob) -> bool:
        """Whether the blob is a member, as the source of a model that `repair` found there is."""
        return self.members.get(blob.name) is blob


@dataclass(frozen=True)
class PlacedModel:
    model: ModelPlan
    members: Mapping[str, str]  # By the file's name in the model's folder.
    paths: Mapping[str, str]  # For the manifest. Empty unless the model keeps its path.


def place(model: ModelPlan, folder: str, kept: Mapping[str, str] | None = None) -> PlacedModel:
    """Put a model below the manifest's folder, unless it has members to keep."""
    if kept is None:
        members = {name: f"{folder}/{model.name}/{name}" for name in model.files}
        return PlacedModel(model, members, {})
    paths = {name: posixpath.relpath(f"/{member}", f"/{folder}") for name, member in kept.items()}
    return PlacedModel(model, kept, paths)


def planned_files(models: Sequence[PlacedModel]) -> Iterator[tuple[str, Content, bool]]:
    """Each member with its content and whether to deflate it. Kept models may share some."""
    seen = set()
    for each in models:
        for name, member in each.members.items():
            if member not in seen:
                seen.add(member)
                yield member, each.model.files[name], name in each.model.deflated


def kept_members(models: Sequence[ModelPlan], base: BaseWheel) -> dict[str, dict[str, str]]:
    """For each model with keep-path, the member that each of its files is."""
    keeping = [model for model in models if model.config.keep_path]
    paths = PackagePaths(base.origins if keeping else {})
    return {model.name: _members_kept_by(model, base, paths) for model in keeping}


def _members_kept_by(model: ModelPlan, base: BaseWheel, paths: PackagePaths) -> dict[str, str]:
    def member_for(blob: Blob) -> str | None:
        if base.has(blob):
            return blob.name
        return next((paths.member_for(f.file.path) for f in model.resolved.local([blob])), None)

    name, graph = next(iter(model.resolved.graphs.items()))
    if (member := member_for(graph.file)) is None:
        problem = (
            f"{graph.file.name} is not inside a package of the wheel, so it has no path to "
            "keep. Move it there, or remove `keep-path`."
        )
        raise report([(model.config.where, problem)])
    home = "/".join(member.split("/")[: -len(name.split("/"))])
    members = {file: posixpath.join(home, file) for file in model.files} | {name: member}
    for file, blob in model.resolved.companions.items():
        members[file] = member_for(blob) or members[file]
    return members


def source_members(models: Sequence[ModelPlan], base: BaseWheel) -> set[str]:
    """The members that are the models' own sources. Left in, they would ship a second time."""
    sources = SourceFiles(model.resolved for model in models)
    weights = (blob for model in models for blob in model.resolved.weights)
    copied = {name for name, path in base.origins.items() if path in sources}
    return copied | {blob.name for blob in weights if base.has(blob)}


def earlier_output(base: BaseWheel, folder: str, placed: Sequence[PlacedModel]) -> set[str]:
    """What an earlier pass put in this wheel. This pass writes it again."""
    ours = {
        name: blob
        for name, blob in base.members.items()
        if name.startswith(f"{folder}/") and name not in base.origins
    }
    earlier = manifests_among(ours).get(folder)
    if earlier is None:
        return set()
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
    for name in sorted(names):
        if name.startswith(f"{folder}/") or name == f"{folder}.py":
            raise WeightsError(
                f"{name} is in the way of {package}._weights, which the build creates. "
                "Rename it, or exclude it from the wheel."
            )


def require_room_for_models(placed: Sequence[PlacedModel], others: Mapping[str, Blob]) -> None:
    taken: dict[str, Content] = {}
    for each in placed:
        for name, member in each.members.items():
            content = each.model.files[name]
            # A Python file in a model's folder stays in the backend's wheel too, as itself.
            is_another_file = member in others and not member.endswith(".py")
            if is_another_file or taken.setdefault(member, content).pieces != content.pieces:
                problem = f"{member} is in the wheel already. Rename or exclude the other file."
                raise report([(each.model.config.where, problem)])

"""The plan of a wheel: every file that it gains or loses, as a frozen value that passed the rules."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .._archive.metadata import Metadata
from .._checks import rules
from .._checks.gate import manifests_among, members_of
from .._config.load import report
from .._content import Blob, Content, Memory
from ..runtime._shared import manifest
from ..runtime._shared.errors import WeightsError
from .credentials import public_copies
from .models import ModelPlan
from .packages import PackagePaths, find_package
from .project import Project
from .sources import SourceFiles


@dataclass(frozen=True)
class Contents:
    """The wheel that the build backend has made, or would make."""

    members: Mapping[str, Blob]
    origins: Mapping[str, Path]  # The file behind each member where known, withheld ones too.


@dataclass(frozen=True)
class PlacedModel:
    model: ModelPlan
    members: Mapping[str, str]  # By the file's name in the model's folder.
    paths: Mapping[str, str]  # For the manifest. Empty unless the model keeps its path.


@dataclass(frozen=True)
class ModelWheelPlan:
    name: str
    models: tuple[PlacedModel, ...]


@dataclass(frozen=True)
class WheelPlan:
    metadata: Metadata
    package: str  # As it is imported.
    folder: str  # Of the loader, in the wheel.
    models: tuple[PlacedModel, ...]  # Those in the app's own wheel.
    model_wheels: tuple[ModelWheelPlan, ...]
    dropped: frozenset[str]
    replaced: Mapping[str, bytes]
    warnings: tuple[str, ...]


def plan_wheel(
    project: Project, models: Sequence[ModelPlan], contents: Contents, *, is_editable: bool = False
) -> WheelPlan:
    """Place the models and the loader, and raise WeightsError if the result breaks a rule."""
    metadata = Metadata.among(contents.members)
    models = [_without_credentials(project, model) for model in models]
    kept = {} if is_editable else _kept_members(models, contents)
    names = {*contents.members, *contents.origins}
    package, home = find_package(
        project.config, sorted(names), [m for k in kept.values() for m in k.values()]
    )

    # An editable install has all its models in one folder, so it needs nothing published.
    folder = manifest.package_of(metadata.name) if is_editable else f"{home}/_weights"
    own = [model for model in models if is_editable or not model.config.wheel]
    placed = tuple(_place(model, folder, kept.get(model.name)) for model in own)
    model_wheels = () if is_editable else plan_model_wheels(project, models, metadata.name)

    sources = SourceFiles(model.resolved for model in models)
    dropped = {name for name, path in contents.origins.items() if path in sources}
    dropped |= {
        blob.name
        for model in models
        for blob in model.resolved.weights
        if contents.members.get(blob.name) is blob
    }
    dropped |= _earlier_output(contents, folder, placed)
    remaining = {name: blob for name, blob in contents.members.items() if name not in dropped}
    _require_room(package, f"{home}/_weights", names - dropped, placed, remaining)

    warnings = [warning for model in models for warning in model.warnings]
    warnings += rules.loader_needs(metadata)
    if not is_editable:
        warnings += _judge(project, remaining, placed, contents.origins)
    replaced = public_copies(project.config, remaining)
    return WheelPlan(
        metadata,
        package,
        folder,
        placed,
        model_wheels,
        frozenset(dropped),
        replaced,
        tuple(warnings),
    )


def plan_model_wheels(
    project: Project, models: Sequence[ModelPlan], app: str | None
) -> tuple[ModelWheelPlan, ...]:
    plans = []
    for name in dict.fromkeys(model.config.wheel for model in models if model.config.wheel):
        # By name, so that the order in models.yaml cannot change the wheel.
        group = sorted((m for m in models if m.config.wheel == name), key=lambda model: model.name)
        if name == app:
            problem = (
                f"`wheel` is the app's own name. Choose another, such as {app}-{group[0].name}."
            )
            raise report([(group[0].config.where, problem)])
        folder = manifest.package_of(name)
        placed = tuple(_place(_without_credentials(project, m), folder, None) for m in group)
        _judge(project, {}, placed, {})
        plans.append(ModelWheelPlan(name, placed))
    return tuple(plans)


def _without_credentials(project: Project, model: ModelPlan) -> ModelPlan:
    """A glob or a folder can bring models.yaml along."""
    copies = public_copies(project.config, model.resolved.companions)
    files = {name: Content.of(Memory(name, text)) for name, text in copies.items()}
    return replace(model, files={**model.files, **files}) if files else model


def _place(model: ModelPlan, folder: str, kept: Mapping[str, str] | None) -> PlacedModel:
    if kept is None:
        return PlacedModel(
            model, {name: f"{folder}/{model.name}/{name}" for name in model.files}, {}
        )
    paths = {name: posixpath.relpath(f"/{member}", f"/{folder}") for name, member in kept.items()}
    return PlacedModel(model, kept, paths)


def _kept_members(models: Sequence[ModelPlan], contents: Contents) -> dict[str, dict[str, str]]:
    """For each model with keep-path, the member that each of its files is."""
    keeping = [model for model in models if model.config.keep_path]
    paths = PackagePaths(contents.origins if keeping else {})
    kept = {}
    for model in keeping:

        def member_for(blob: Blob, model: ModelPlan = model) -> str | None:
            if contents.members.get(blob.name) is blob:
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
        kept[model.name] = members
    return kept


def _earlier_output(contents: Contents, folder: str, placed: Sequence[PlacedModel]) -> set[str]:
    """What an earlier pass put in this wheel. This pass writes it again."""
    ours = {n: b for n, b in contents.members.items() if n.startswith(f"{folder}/")}
    ours = {name: blob for name, blob in ours.items() if name not in contents.origins}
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


def _require_room(
    package: str,
    folder: str,
    names: set[str],
    placed: Sequence[PlacedModel],
    remaining: Mapping[str, Blob],
) -> None:
    for name in sorted(names):
        if name.startswith(f"{folder}/") or name == f"{folder}.py":
            raise WeightsError(
                f"{name} is in the way of {package}._weights, which the build creates. "
                "Rename it, or exclude it from the wheel."
            )
    taken: dict[str, Content] = {}
    for each in placed:
        for name, member in each.members.items():
            content = each.model.files[name]
            is_another_file = member in remaining and not member.endswith(".py")
            if is_another_file or taken.setdefault(member, content).pieces != content.pieces:
                problem = f"{member} is in the wheel already. Rename or exclude the other file."
                raise report([(each.model.config.where, problem)])


def _judge(
    project: Project,
    remaining: Mapping[str, Blob],
    placed: Sequence[PlacedModel],
    origins: Mapping[str, Path],
) -> list[str]:
    """Hold all that is not a listed model to the rules. Returns the warnings."""
    unlisted, origins = dict(remaining), dict(origins)
    for each in placed:
        resolved = each.model.resolved
        for name, blob in resolved.companions.items():
            unlisted[each.members[name]] = blob
            origins.update((each.members[name], f.file.path) for f in resolved.local([blob]))

    def source_of(member: str) -> str:
        return (
            relative_source(project, origins[member])
            if member in origins
            else unlisted[member].name
        )

    found = rules.unlisted_files(unlisted, project.config.policy.threshold, source_of=source_of)
    if found.problems:
        raise WeightsError("\n".join(found.problems))
    return found.warnings


def relative_source(project: Project, path: Path) -> str:
    """A file's path as models.yaml would give it."""
    try:
        return Path(os.path.relpath(path, project.locate("."))).as_posix()
    except ValueError:  # It is on another drive.
        return path.as_posix()


def planned_files(models: Sequence[PlacedModel]) -> Iterator[tuple[str, Content, bool]]:
    """Each member with its content and whether to deflate it. Kept models may share some."""
    seen = set()
    for each in models:
        for name, member in each.members.items():
            if member not in seen:
                seen.add(member)
                yield member, each.model.files[name], name in each.model.deflated

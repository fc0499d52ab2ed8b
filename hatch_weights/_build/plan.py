"""Plan every file that an app's wheel gains or loses, and check that plan against the rules."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .._archive.metadata import Metadata
from .._archive.reading import BaseWheel, have_same_bytes
from .._checks import damage, licenses, rules
from .._checks.broken_uses import ConvertedFile, broken_uses
from .._config.load import config_error
from .._config.model import Config, Policy
from .._config.paths import is_added_by_sdist
from .._content import Blob, Content, MemoryBlob
from ..runtime._shared import manifest
from . import placing, sources
from .credentials import public_copies
from .models import ModelPlan
from .packages import find_package
from .placing import PlacedModel
from .project import Project


@dataclass(frozen=True)
class ModelWheelPlan:
    """The models that share one wheel of their own."""

    name: str
    models: tuple[PlacedModel, ...]


@dataclass(frozen=True)
class WheelPlan:
    """Every difference between an app's wheel and the one that its backend made."""

    metadata: Metadata
    package: str  # As it is imported.
    folder: str  # Of the loader, in the wheel.
    models: tuple[PlacedModel, ...]  # Those in the app's own wheel.
    model_wheels: tuple[ModelWheelPlan, ...]
    dropped: frozenset[str]
    remaining: Mapping[str, Blob]  # The backend's members that are not dropped.
    replaced: Mapping[str, bytes]
    warnings: tuple[str, ...]
    earlier_manifest: manifest.Manifest | None = None  # If the base wheel has one already.


def plan_wheel(
    models: Sequence[ModelPlan], config: Config, base: BaseWheel, project: Project | None
) -> WheelPlan:
    """Place the models and the loader, and raise WeightsError if the result breaks a rule.

    `project` is the one that `config` was read from. `repair` also works without one.
    """
    # In an unpacked sdist, a pattern such as `include = ["*.json"]` also selects the hook's files.
    sdist_files = set(filter(is_added_by_sdist, [*base.members, *base.origins]))
    base = base.without(sdist_files)
    metadata = Metadata.from_members(base.members)
    kept = placing.kept_members(models, base)
    names = {*base.members, *base.origins}
    kept_names = [member for members in kept.values() for member in members.values()]
    package, home = find_package(config, sorted(names), kept_names)
    folder = f"{home}/_weights"

    own = [without_credentials(project, model) for model in models if not model.config.wheel]
    placed = tuple(placing.place(model, folder, kept.get(model.name)) for model in own)
    model_wheels = plan_model_wheels(project, models, metadata.name) if project else ()

    changes = damage.PlannedChanges(
        added=placing.added_members(placed),
        sources=sources.source_members(models, base, kept),
        stale=placing.earlier_output(base, folder, placed),
    )
    dropped = {*changes.sources, *changes.stale}
    remaining = changes.remaining(base)
    placing.require_room_for_loader(package, folder, (names - dropped) | set(kept_names))
    problems = list(damage.plan_problems(base, changes))
    problems += damage.requirement_problems(metadata.requirements, config.models)
    earlier = placing.earlier_manifest(base, folder)
    problems += damage.lost_model_problems(earlier, config)
    if problems:
        raise config_error(problems)

    warnings = [warning for model in models for warning in model.warnings]
    warnings += rules.loader_requirement_warnings(metadata)
    warnings += sources.dropped_link_warnings(models, base, changes.sources)
    warnings += _broken_use_warnings(placed, remaining, project)
    warnings += _check_unlisted_files(config.policy, project, remaining, placed, base.origins)
    return WheelPlan(
        metadata=metadata,
        package=package,
        folder=folder,
        models=placed,
        model_wheels=model_wheels,
        dropped=frozenset(dropped | sdist_files),
        remaining=remaining,
        replaced=public_copies(project.config, remaining) if project else {},
        warnings=tuple(warnings),
        earlier_manifest=earlier,
    )


def plan_model_wheels(
    project: Project, models: Sequence[ModelPlan], app: str | None
) -> tuple[ModelWheelPlan, ...]:
    """Group the models that have a `wheel`. `app` is the name of the app's own project."""
    plans = []
    for name in dict.fromkeys(model.config.wheel for model in models if model.config.wheel):
        # By name, so that the order in models.yaml cannot change the wheel.
        group = sorted((m for m in models if m.config.wheel == name), key=lambda model: model.name)
        if name == app:
            example = f"{app}-{group[0].name}"
            problem = f"`wheel` is the app's own name. Choose another, such as {example}."
            raise config_error([(group[0].config.where, problem)])
        folder = manifest.package_of(name)
        placed = tuple(placing.place(without_credentials(project, m), folder) for m in group)
        _check_unlisted_files(project.config.policy, project, {}, placed, {})
        plans.append(ModelWheelPlan(name, placed))
    return tuple(plans)


def without_credentials(project: Project | None, model: ModelPlan) -> ModelPlan:
    """Remove the credentials from models.yaml, if a glob or a folder made it a companion."""
    copies = public_copies(project.config, model.resolved.companions) if project else {}
    files = {name: Content.of(MemoryBlob(name, text)) for name, text in copies.items()}
    return replace(model, files={**model.files, **files}) if files else model


def _broken_use_warnings(
    placed: Sequence[PlacedModel], remaining: Mapping[str, Blob], project: Project | None
) -> Iterator[str]:
    """Search the package for what the models that are converted in place will break."""
    kept = [each for each in placed if each.paths]
    converted = {}
    for each in (each for each in kept if each.model.action != "copied"):
        files = {member: each.model.files[name] for name, member in each.members.items()}
        for name, graph in each.model.resolved.graphs.items():
            member = each.members[name]
            converted[member] = ConvertedFile(graph.file, files[member], is_graph=True)
            for location, blob in graph.data_files.items():
                data = posixpath.join(posixpath.dirname(member), location)
                converted[data] = ConvertedFile(blob, files.get(data), is_graph=False)
    searched = dict(remaining)
    for each in kept:
        searched.update((each.members[n], b) for n, b in each.model.resolved.companions.items())
    if converted and project:  # The `sha256` in models.yaml is rightly the source's old hash.
        own = MemoryBlob(project.config.file, project.config.raw)
        searched = {n: blob for n, blob in searched.items() if not have_same_bytes(blob, own)}
    return broken_uses(converted, searched)


def _check_unlisted_files(
    policy: Policy,
    project: Project | None,
    remaining: Mapping[str, Blob],
    placed: Sequence[PlacedModel],
    origins: Mapping[str, Path],
) -> list[str]:
    """Check the backend's members and the models' companions, and return the warnings."""
    unlisted, origins = dict(remaining), dict(origins)
    for each in placed:
        resolved = each.model.resolved
        for name, blob in resolved.companions.items():
            unlisted[each.members[name]] = blob
            origins.update((each.members[name], f.file.path) for f in resolved.local([blob]))

    def source_of(member: str) -> str:
        if project and member in origins:
            return project.address_of(origins[member])
        return unlisted[member].name

    found = rules.unlisted_files(unlisted, policy.threshold, source_of=source_of)
    listed = {member for each in placed for member in each.members.values()}
    graphs = [name for name in found.models if name not in listed]
    found.problems += licenses.unlisted_problems(graphs, policy.licenses)
    rules.raise_if_any(found.problems)
    return found.warnings

"""The plan of a wheel: each file that it gains or loses, as a frozen value that met the rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .._archive.metadata import Metadata
from .._checks import rules
from .._config.load import report
from .._content import Blob, Content, Memory
from ..runtime._shared import manifest
from ..runtime._shared.errors import WeightsError
from . import placing
from .credentials import public_copies
from .models import ModelPlan
from .packages import find_package
from .placing import Contents, PlacedModel
from .project import Project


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
    names = {*contents.members, *contents.origins}
    kept = {} if is_editable else placing.kept_members(models, contents)
    kept_names = [member for members in kept.values() for member in members.values()]
    package, home = find_package(project.config, sorted(names), kept_names)

    # An editable install has all its models in one folder, so it needs nothing published.
    folder = manifest.package_of(metadata.name) if is_editable else f"{home}/_weights"
    own = [model for model in models if is_editable or not model.config.wheel]
    placed = tuple(placing.place(model, folder, kept.get(model.name)) for model in own)
    model_wheels = () if is_editable else plan_model_wheels(project, models, metadata.name)

    dropped = placing.source_members(models, contents)
    dropped |= placing.earlier_output(contents, folder, placed)
    remaining = {name: blob for name, blob in contents.members.items() if name not in dropped}
    placing.require_room_for_loader(package, f"{home}/_weights", names - dropped)
    placing.require_room_for_models(placed, remaining)

    warnings = [warning for model in models for warning in model.warnings]
    warnings += rules.loader_needs(metadata)
    if not is_editable:
        warnings += _judge_unlisted(project, remaining, placed, contents.origins)
    return WheelPlan(
        metadata=metadata,
        package=package,
        folder=folder,
        models=placed,
        model_wheels=model_wheels,
        dropped=frozenset(dropped),
        replaced=public_copies(project.config, remaining),
        warnings=tuple(warnings),
    )


def plan_model_wheels(
    project: Project, models: Sequence[ModelPlan], app: str | None
) -> tuple[ModelWheelPlan, ...]:
    plans = []
    for name in dict.fromkeys(model.config.wheel for model in models if model.config.wheel):
        # By name, so that the order in models.yaml cannot change the wheel.
        group = sorted((m for m in models if m.config.wheel == name), key=lambda model: model.name)
        if name == app:
            example = f"{app}-{group[0].name}"
            problem = f"`wheel` is the app's own name. Choose another, such as {example}."
            raise report([(group[0].config.where, problem)])
        folder = manifest.package_of(name)
        placed = tuple(placing.place(_without_credentials(project, m), folder) for m in group)
        _judge_unlisted(project, {}, placed, {})
        plans.append(ModelWheelPlan(name, placed))
    return tuple(plans)


def _without_credentials(project: Project, model: ModelPlan) -> ModelPlan:
    """A glob or a folder can bring models.yaml along as one of a model's files."""
    copies = public_copies(project.config, model.resolved.companions)
    files = {name: Content.of(Memory(name, text)) for name, text in copies.items()}
    return replace(model, files={**model.files, **files}) if files else model


def _judge_unlisted(
    project: Project,
    remaining: Mapping[str, Blob],
    placed: Sequence[PlacedModel],
    origins: Mapping[str, Path],
) -> list[str]:
    """Hold the backend's members and the models' companions to the rules. Returns the warnings."""
    unlisted, origins = dict(remaining), dict(origins)
    for each in placed:
        resolved = each.model.resolved
        for name, blob in resolved.companions.items():
            unlisted[each.members[name]] = blob
            origins.update((each.members[name], f.file.path) for f in resolved.local([blob]))

    def source_of(member: str) -> str:
        return project.address_of(origins[member]) if member in origins else unlisted[member].name

    found = rules.unlisted_files(unlisted, project.config.policy.threshold, source_of=source_of)
    if found.problems:
        raise WeightsError("\n".join(found.problems))
    return found.warnings

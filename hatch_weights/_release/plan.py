"""Plan every file that a release's wheels gain or lose, and check that plan against the rules."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from .._archive.content import Blob, Content, MemoryBlob
from .._archive.metadata import Metadata
from .._archive.reading import BaseWheel, have_same_bytes
from .._checks import damage, licenses, rules
from .._config.load import config_error
from ..runtime._shared import manifest
from . import placing
from .credentials import public_copies
from .fates import Fates, earlier_manifest, earlier_output, leaving, wheel_fates
from .models import ModelPlan
from .pins import requirement_problems
from .placing import PlacedModel
from .project import Project
from .resolve import next_to


class AppWheelPlan(NamedTuple):
    """Every difference between an app's wheel and the one that its backend made."""

    metadata: Metadata
    package: str  # As it is imported.
    folder: str  # Of the loader, in the wheel.
    models: tuple[PlacedModel, ...]  # Those in the app's own wheel.
    fates: Fates
    remaining: Mapping[str, Blob]  # The backend's members that are kept.
    earlier_manifest: manifest.Manifest | None  # If the backend's wheel has one already.


class ReleasePlan(NamedTuple):
    """The wheels of a release."""

    app: AppWheelPlan | None
    model_wheels: Mapping[str, Sequence[PlacedModel]]  # By the wheel's name.
    warnings: list[str]


def plan_release(
    project: Project, models: Sequence[ModelPlan], base: BaseWheel | None
) -> ReleasePlan:
    """Place the models and the loader, and raise WeightsError if the result breaks a rule.

    Without a `base`, the release has only the model wheels. Nothing is written.
    """
    models = [_without_credentials(project, model) for model in models]
    warnings = [warning for model in models for warning in model.warnings]
    app = None
    if base:
        app = _plan_app_wheel(project, models, base)
        if any(each.paths for each in app.models):
            rules.raise_if_any(_broken_uses(project, app))
        warnings += _check_other_files(project, app.models, app.remaining, base.origins)
        warnings += rules.loader_requirement_warnings(app.metadata)
    model_wheels: dict[str, list[PlacedModel]] = {}
    # By name, so that the order in models.yaml cannot change a model wheel.
    for model in sorted(models, key=lambda model: model.name):
        if name := model.config.wheel:
            if name == project.name:
                problem = f"`wheel` is the app's own name. Choose another, such as {name}-model."
                raise config_error([(model.config.where, problem)])
            placed = placing.place(model, manifest.package_of(name))
            model_wheels.setdefault(name, []).append(placed)
    for group in model_wheels.values():
        warnings += _check_other_files(project, group, {}, {})
    return ReleasePlan(app, model_wheels, warnings)


def _plan_app_wheel(project: Project, models: Sequence[ModelPlan], base: BaseWheel) -> AppWheelPlan:
    config, metadata = project.config, Metadata.from_members(base.members)
    kept = placing.kept_members(models, base)
    kept_names = [member for members in kept.values() for member in members.values()]
    fates = wheel_fates(project, [model.resolved for model in models], base, kept)
    package, home = placing.find_package(config, fates, kept_names)
    folder = f"{home}/_weights"
    if earlier := earlier_manifest(base, folder):
        fates |= earlier_output(base, folder, earlier, kept)
    gone = leaving(fates)
    placing.require_room_for_loader(package, folder, (fates.keys() - gone) | set(kept_names))

    own = tuple(placing.place(m, folder, kept.get(m.name)) for m in models if not m.config.wheel)
    if problems := [
        *damage.wheel_problems(base, fates, placing.planned_files(own)),
        *requirement_problems(metadata.requirements, config.models, metadata.name),
    ]:
        raise config_error(problems)
    return AppWheelPlan(metadata, package, folder, own, fates, base.without(gone).members, earlier)


def _without_credentials(project: Project, model: ModelPlan) -> ModelPlan:
    """Remove the credentials from models.yaml, if a glob or a folder made it a companion."""
    copies = public_copies(project.config, model.resolved.companions)
    files = {name: Content.of(MemoryBlob(name, text)) for name, text in copies.items()}
    return replace(model, files={**model.files, **files}) if files else model


def _broken_uses(project: Project, app: AppWheelPlan) -> list[str]:
    """Search the package for what the models that are converted in place will break."""
    from .._checks.broken_uses import ConvertedFile, broken_uses

    converted, searched = {}, dict(app.remaining)
    for model, members, _ in (each for each in app.models if each.paths):
        searched.update((members[name], blob) for name, blob in model.resolved.companions.items())
        if model.action == "copied" or model.config.ignore_uses:
            continue
        after = {member: model.files[name] for name, member in members.items()}
        for name, graph in model.resolved.graphs.items():
            converted[members[name]] = ConvertedFile(graph.file, after[members[name]], True)
            for location, blob in graph.data_files.items():
                data = next_to(members[name], location)
                converted[data] = ConvertedFile(blob, after.get(data), False)
    # The `sha256` in models.yaml is rightly the source's old hash.
    own = MemoryBlob(project.config.file, project.config.raw)
    others = {name: blob for name, blob in searched.items() if not have_same_bytes(blob, own)}
    return broken_uses(converted, others) if converted else []


def _check_other_files(
    project: Project,
    models: Sequence[PlacedModel],
    remaining: Mapping[str, Blob],
    origins: Mapping[str, Path],
) -> list[str]:
    """Check the backend's members and the models' companions, and return the warnings."""
    policy = project.config.policy
    companions = {
        each.members[name]: blob
        for each in models
        for name, blob in each.model.resolved.companions.items()
    }
    added = placing.planned_files(models)
    copied = {name: blob for name, file in added.items() if (blob := file.content.copied_blob)}
    found = rules.unlisted_files(
        {**remaining, **companions},
        policy.threshold,
        listed=copied,
        source_of=lambda name: project.address_of(origins[name]) if name in origins else name,
        companions=companions,
        taken=[model.name for model in project.config.models],
    )
    graphs = [name for name in found.models if name not in added]
    rules.raise_if_any([*found.problems, *licenses.unlisted_problems(graphs, policy.licenses)])
    return found.warnings

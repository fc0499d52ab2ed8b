"""A whole wheel build, from the backend's wheel to the artifacts in the output folder."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from .._archive.metadata import with_pins
from .._archive.publish import Draft, explain_write_errors
from .._archive.reading import BaseWheel, WheelFile
from .._archive.wheel import WheelWriter
from .._checks import damage, integrity, licenses, rules
from .._config.model import Config, ModelConfig
from .._progress import Progress
from ..runtime._shared.errors import WeightsError
from . import members, sbom
from .model_wheel import write_model_wheel
from .models import ModelPlan, plan_models
from .pins import check_declared_pins, with_including_extras
from .placing import planned_files
from .plan import plan_model_wheels, plan_wheel
from .project import Project
from .resolve import ResolvedModel, resolve

# Runs each model's `test` on the unpublished wheels. Its third argument is the loader's folder in
# the app's wheel, or None if only model wheels are built. It returns lines to print, and raises
# WeightsError if a test fails.
TestStep = Callable[[Project, Sequence[ModelPlan], str | None, Mapping[str, Draft]], list[str]]


@dataclass(frozen=True)
class BuildResult:
    """The artifacts that a build has published, and what it has to tell the user."""

    artifacts: list[Path]  # The app's wheel or sdist comes last.
    warnings: list[str]
    notes: Sequence[str] = ()


def plan_project(project: Project) -> list[ModelPlan]:
    """Fetch, scan and plan the models. This needs no wheel, so a bad model fails a build early."""
    return plan_models(resolve_release(project, project.models_to_build), project.config.policy)


def resolve_release(project: Project, models: Iterable[ModelConfig]) -> list[ResolvedModel]:
    """Check every model's licence against the policy, then fetch and scan `models`."""
    licenses.require_allowed(project.config.models, project.config.policy.licenses)
    return resolve(project, models)


def build_wheel(
    models: Sequence[ModelPlan],
    config: Config,
    base: WheelFile,
    origins: Mapping[str, Path],
    target: Path,
    project: Project | None = None,
    test: TestStep | None = None,
) -> BuildResult:
    """Write `target` as the wheel `base` plus the models and the loader, and any model wheels.

    `origins` names the project's file behind each member of `base`, where that is known.
    `project` is the one that `config` was read from, if there is one.
    Nothing appears in the output folder until every wheel has passed every rule and test.
    """
    rules.raise_if_any([*integrity.unsafe_members(base), *integrity.oversized_members(base)])
    plan = plan_wheel(models, config, BaseWheel(base.members, origins), project)
    warnings = list(plan.warnings)

    with explain_write_errors(target), ExitStack() as cleanup:
        # The model wheels come first, since the app's wheel pins their versions.
        drafts: dict[str, Draft] = {}
        entries = dict(project.pinned) if project else {}
        for wheel_plan in plan.model_wheels:
            draft = cleanup.enter_context(Draft(target.parent))
            model_wheel = write_model_wheel(config, wheel_plan, draft.file)
            drafts[model_wheel.file_name] = draft
            entries.update(model_wheel.pinned_entries(plan.metadata.name))
        replaced = dict(plan.replaced)
        pins = [pin for m in config.models if m.wheel and (pin := entries[m.name]["wheel"])]
        if project and pins:
            warnings += check_declared_pins(project, pins, plan.metadata.text)
            pins = with_including_extras(project, pins)
            replaced[plan.metadata.member] = with_pins(plan.metadata.text, pins, config.extras)

        # The app's wheel gets its own models, the loader, and then what the backend had made.
        draft = drafts[target.name] = cleanup.enter_context(Draft(target.parent))
        with Progress(target.name, members.total_size(plan.models)) as progress:
            writer = WheelWriter(draft.file, progress, base)
            entries.update(members.add_models(writer, plan.models))
        members.add_loader(writer, plan.folder, config, entries)
        sbom_member, text = sbom.app_sbom(
            plan.metadata, plan.folder, plan.models, entries, plan.remaining, config.policy
        )
        replaced[sbom_member] = text
        writer.finish_with_base(plan.dropped, replaced)
        warnings += damage.changed_model_warnings(plan.earlier_manifest, entries, config)

        named = {*plan.dropped, *replaced, *(name for name, _, _ in planned_files(plan.models))}
        written = WheelFile(draft.file, target.name)
        rules.raise_if_any(damage.unplanned_differences(base, written, named, plan.folder))
        warnings += _check_sizes(config, drafts, app=target.name)
        notes = test(project, models, plan.folder, drafts) if project and test else []
        base.close()  # It may be the target itself, and Windows cannot replace an open file.
        return BuildResult([draft.publish(name) for name, draft in drafts.items()], warnings, notes)


def build_model_wheels(project: Project, folder: Path, test: TestStep) -> BuildResult:
    """Write and test only the model wheels, exactly as `build_wheel` would."""
    config = project.config
    if project.pinned:
        raise WeightsError(
            f"{project.folder.root} is an sdist, which does not carry the models that have wheels. "
            "Run this in the app's repository."
        )
    in_wheels = [model for model in config.models if model.wheel]
    models = plan_models(resolve_release(project, in_wheels), config.policy)
    with explain_write_errors(folder), ExitStack() as cleanup:
        drafts = {}
        for wheel_plan in plan_model_wheels(project, models, project.name):
            draft = cleanup.enter_context(Draft(folder))
            drafts[write_model_wheel(config, wheel_plan, draft.file).file_name] = draft
        warnings = [warning for model in models for warning in model.warnings]
        warnings += _check_sizes(config, drafts, app=None)
        notes = test(project, models, None, drafts)
        return BuildResult([draft.publish(name) for name, draft in drafts.items()], warnings, notes)


def _check_sizes(config: Config, drafts: Mapping[str, Draft], app: str | None) -> list[str]:
    warnings: list[str] = []
    for name, draft in drafts.items():
        rules.raise_if_any(rules.wheel_size_problems(config, name, draft.size))
        warnings += rules.pypi_size_warnings(name, draft.size, is_model_wheel=name != app)
    return warnings

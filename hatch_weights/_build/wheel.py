"""A whole wheel build, from the backend's wheel to the artifacts in the output folder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from .._archive.metadata import with_pins
from .._archive.publish import Draft, writing
from .._archive.reading import WheelFile
from .._archive.wheel import WheelWriter
from .._checks import integrity, rules
from .._progress import Progress
from ..runtime._shared.errors import WeightsError
from . import editable, members
from .model_wheel import write_model_wheel
from .models import ModelPlan, plan_models
from .placing import Contents
from .plan import plan_model_wheels, plan_wheel
from .project import Project
from .resolve import resolve
from .trials import run_trials


@dataclass(frozen=True)
class Built:
    artifacts: list[Path]  # The app's own comes last.
    warnings: list[str]
    notes: Sequence[str] = ()


def plan_project(project: Project, *, is_editable: bool = False) -> list[ModelPlan]:
    """Fetch, scan and plan the models. This needs no wheel, so a bad model fails a build early."""
    policy = project.config.policy
    if (
        is_editable
    ):  # The installer unpacks that wheel at once, so compressing would only cost time.
        policy = replace(policy, compression="store")
    return plan_models(resolve(project, project.models_to_build), policy)


def build_wheel(
    project: Project,
    models: Sequence[ModelPlan],
    base: WheelFile,
    origins: Mapping[str, Path],
    target: Path,
    *,
    is_editable: bool = False,
) -> Built:
    """Write `target` as the wheel `base` plus the models and the loader, and any model wheels.

    `origins` names the project's file behind each member of `base`, where that is known.
    Nothing appears in the output folder until every wheel has passed every rule and test.
    """
    config = project.config
    _refuse(list(integrity.unsafe_members(base)))
    plan = plan_wheel(project, models, Contents(base.members, origins), is_editable=is_editable)

    with writing(target), ExitStack() as cleanup:
        # The model wheels come first, since the app's wheel pins their versions.
        drafts: dict[str, Draft] = {}
        entries = dict(project.pinned)
        for wheel_plan in plan.model_wheels:
            draft = cleanup.enter_context(Draft(target.parent))
            model_wheel = write_model_wheel(config, wheel_plan, draft.file)
            drafts[model_wheel.file_name] = draft
            entries.update(model_wheel.pinned_entries(plan.metadata.name))

        # The app's wheel gets its own models, the loader, and then what the backend had made.
        draft = drafts[target.name] = cleanup.enter_context(Draft(target.parent))
        with Progress(target.name, members.size_of(plan.models)) as progress:
            writer = WheelWriter(draft.file, progress, base)
            entries.update(members.add_models(writer, plan.models))
        members.add_loader(writer, plan.folder, config, entries)
        if is_editable:
            editable.add_redirection(writer, project, plan)
        replaced = dict(plan.replaced)
        if any(model.wheel for model in config.models):
            pins = [pin for model in config.models if (pin := entries[model.name]["wheel"])]
            replaced[plan.metadata.member] = with_pins(plan.metadata.text, pins, config.extras)
        writer.finish_with_base(plan.dropped, replaced)

        # An editable wheel is not a release, so it is neither weighed nor run.
        warnings, notes = list(plan.warnings), []
        if not is_editable:
            warnings += _weigh(project, drafts, app=target.name)
            notes = run_trials(project, models, plan.folder, drafts)

        base.close()  # It may be the target itself, and Windows cannot replace an open file.
        return Built([draft.publish(name) for name, draft in drafts.items()], warnings, notes)


def build_model_wheels(project: Project, folder: Path) -> Built:
    """The model wheels alone, as `build_wheel` writes them."""
    config = project.config
    if project.pinned:
        raise WeightsError(
            f"{project.folder.root} is an sdist, which does not carry the models that have wheels. "
            "Run this in the app's repository."
        )
    models = plan_models(resolve(project, [m for m in config.models if m.wheel]), config.policy)
    with writing(folder), ExitStack() as cleanup:
        drafts = {}
        for wheel_plan in plan_model_wheels(project, models, project.name):
            draft = cleanup.enter_context(Draft(folder))
            drafts[write_model_wheel(config, wheel_plan, draft.file).file_name] = draft
        warnings = [warning for model in models for warning in model.warnings]
        warnings += _weigh(project, drafts, app=None)
        return Built([draft.publish(name) for name, draft in drafts.items()], warnings)


def _weigh(project: Project, drafts: Mapping[str, Draft], app: str | None) -> list[str]:
    warnings: list[str] = []
    for name, draft in drafts.items():
        _refuse(list(rules.wheel_size(project.config, name, draft.size)))
        warnings += rules.index_limit(name, draft.size, is_model_wheel=name != app)
    return warnings


def _refuse(problems: list[str]) -> None:
    if problems:
        raise WeightsError("\n".join(problems))

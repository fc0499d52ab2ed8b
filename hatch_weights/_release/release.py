"""Build the wheels of a release: for the hook, for `repair` and for `wheels`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

from .._archive.atomic import Draft, explain_write_errors
from .._archive.listing import wheel_file_name
from .._archive.reading import BaseWheel, WheelFile
from .._archive.wheel import WheelWriter
from .._checks import damage, integrity, rules
from .._measure.build_step import run_model_tests
from .._progress import Progress
from ..runtime._shared.manifest import WheelPin
from . import sbom, source_hashes, write
from .credentials import public_copies
from .fates import leaving
from .model_wheel import pins_of, write_model_wheel
from .models import ModelPlan
from .pins import check_declared_pins, with_pins
from .placing import planned_files
from .plan import AppWheelPlan, plan_release
from .project import Project


class BuildResult(NamedTuple):
    """The artifacts that a build has published, and what it has to tell the user."""

    artifacts: list[Path]  # The app's wheel or sdist comes last.
    warnings: list[str]
    notes: Sequence[str] = ()


def build_release(
    project: Project,
    models: Sequence[ModelPlan],
    target: Path,
    base: WheelFile | None = None,
    origins: Mapping[str, Path] | None = None,
) -> BuildResult:
    """Write `target` as the wheel `base` plus the models and the loader, and any model wheels.

    `origins` names the project's file behind each member of `base`, where that is known.
    Without a `base`, `target` is the folder for the model wheels alone.
    Nothing appears in the output folder until every wheel has passed every rule and test.
    """
    if base:
        rules.raise_if_any(integrity.unsafe_members(base))
    plan = plan_release(project, models, BaseWheel(base.members, origins or {}) if base else None)
    config, app, warnings = project.config, plan.app, plan.warnings
    folder = target.parent if base else target
    source_hashes.start(models)

    with explain_write_errors(target), ExitStack() as cleanup:
        # The model wheels come first, since the app's wheel pins their versions.
        drafts: dict[str, Draft] = {}
        entries = dict(project.pinned)
        for name, placed in plan.model_wheels.items():
            draft = cleanup.enter_context(Draft(folder))
            wheel = write_model_wheel(project, name, placed, draft.file)
            drafts[file_name := wheel_file_name(name, wheel.version)] = draft
            entries |= wheel.pinned
            warnings += rules.check_size(config, file_name, draft.size, name)
        pins = pins_of(config, entries)
        if app and base:
            warnings += check_declared_pins(project, pins, app.metadata.requirements)
            draft = drafts[target.name] = cleanup.enter_context(Draft(folder))
            _write_app_wheel(project, app, entries, base, draft.file, target.name)
            warnings += rules.check_size(config, target.name, draft.size)
        notes = run_model_tests(project, models, app.folder if app else None, drafts)
        if base:
            base.close()  # It may be the target itself, and Windows cannot replace an open file.
        artifacts = [draft.publish(name) for name, draft in drafts.items()]
    return BuildResult(artifacts, warnings, [*notes, *_uploads(pins, artifacts)])


def _write_app_wheel(
    project: Project,
    plan: AppWheelPlan,
    pinned: write.Entries,
    base: WheelFile,
    output: IO[bytes],
    name: str,
) -> None:
    """Write the app's own models, the loader and what the backend made, and check the result."""
    config, metadata = project.config, plan.metadata
    with Progress(name, write.total_size(plan.models)) as progress:
        writer = WheelWriter(output, progress, base)
        entries = {**pinned, **write.add_models(writer, plan.models)}
    write.add_loader(writer, plan.folder, config, entries)

    replaced = public_copies(config, plan.remaining)
    if pins := pins_of(config, entries):
        replaced[metadata.member] = with_pins(project, metadata.text, pins)
    member, text = sbom.app_sbom(
        metadata, plan.folder, plan.models, entries, plan.remaining, config.policy
    )
    replaced[member] = text
    writer.finish_with_base(leaving(plan.fates), replaced)

    named = {*leaving(plan.fates), *replaced, *planned_files(plan.models)}
    written = WheelFile(output, name)
    rules.raise_if_any(damage.unplanned_differences(base, written, named, plan.folder))
    rules.raise_if_any(damage.changed_models(plan.earlier_manifest, entries, config))


def _uploads(pins: Sequence[WheelPin], artifacts: Sequence[Path]) -> Iterator[str]:
    """Say which file each `download` address has to serve."""
    built = {path.name: path for path in artifacts}
    for url in dict.fromkeys(pin["download"]["url"] for pin in pins if "download" in pin):
        if (name := url.rpartition("/")[2]) in built:
            yield f"Upload {built[name]} to {url}"
        else:
            yield f"Build {name} with `hatch-weights wheels`, and upload it to {url}"

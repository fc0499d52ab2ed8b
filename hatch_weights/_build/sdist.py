"""Build an sdist that carries what is needed to build the same wheel from it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from .._archive.metadata import with_pins
from .._archive.publish import Draft, explain_write_errors
from .._checks import rules
from .._config.paths import PINS, archive_name
from .._content import Blob, Content, MemoryBlob, SourceFile, read_all
from .._progress import Progress
from ..runtime._shared.manifest import ModelEntry
from ..runtime._shared.units import format_size
from .credentials import public_config, public_copies
from .model_wheel import describe_model_wheel
from .models import plan_models
from .pins import FILE as PYPROJECT
from .pins import check_declared_pins, pyproject_for_sdist, with_including_extras
from .plan import plan_model_wheels
from .project import MOVED_FILES, Project
from .resolve import ResolvedModel
from .sdist_plan import WheelNeeds, plan_sdist
from .sources import is_executable
from .wheel import BuildResult


def summary(model: ResolvedModel) -> str:
    """The line that an sdist build prints for a model."""
    if model.config.wheel:
        fate = f"left to the wheel {model.config.wheel}"
    else:
        fate = (
            "source included"
            if model.local(model.weights)
            else "downloaded when the wheel is built"
        )
    return f"{model.config.name}: {format_size(model.size)}, {fate}"


def pinned_entries(project: Project, models: Sequence[ResolvedModel]) -> dict[str, ModelEntry]:
    """The app's manifest entries of the models that have wheels, without writing those wheels."""
    config, entries = project.config, dict(project.pinned)
    # A model wheel's version is a hash of the converted files, so plan the conversions.
    in_wheels = plan_models([model for model in models if model.config.wheel], config.policy)
    for plan in plan_model_wheels(project, in_wheels, project.name):
        entries.update(describe_model_wheel(config, plan).pinned_entries(str(project.name)))
    return entries


def build_sdist(
    project: Project,
    models: Sequence[ResolvedModel],
    needs: WheelNeeds,
    base: Path,
    origins: Mapping[str, Path],
    target: Path,
) -> BuildResult:
    """Write `target` as the sdist `base` plus the local sources. Arguments as for `build_wheel`."""
    from .._archive import sdist

    config = project.config
    plan = plan_sdist(project, models, needs, origins)
    carried, dropped = plan.added, plan.dropped
    others: dict[str, Blob] = {
        name: SourceFile.at(path, name)
        for name, path in origins.items()
        if name not in dropped and path.is_file()
    }
    added = {name: Content.of(blob) for name, blob in carried.items()}
    copies = public_copies(config, {**others, **carried})
    copies[archive_name(config.file)] = public_config(config)

    entries = pinned_entries(project, models)
    pins = [pin for m in config.models if m.name in entries and (pin := entries[m.name]["wheel"])]
    warnings = check_declared_pins(project, pins)
    if pins:
        moved = {MOVED_FILES: plan.moved} if plan.moved else {}
        copies[PINS] = json.dumps({**dict(sorted(entries.items())), **moved}, indent=1).encode()
        if PYPROJECT in others:
            copies[PYPROJECT] = pyproject_for_sdist(read_all(others[PYPROJECT]), pins)
    added.update((name, Content.of(MemoryBlob(name, text))) for name, text in copies.items())

    executables = {name for name, file in carried.items() if is_executable(file.path)}

    def edit_metadata(text: bytes) -> bytes:
        return (
            with_pins(text, with_including_extras(project, pins), config.extras) if pins else text
        )

    with explain_write_errors(target), Draft(target.parent) as draft:
        with Progress(target.name, sum(content.size for content in added.values())) as progress:
            compression = config.policy.compression
            sdist.rewrite_sdist(
                base, draft.file, added, executables, dropped, edit_metadata, compression, progress
            )
        warnings += _warnings(project, {n: b for n, b in others.items() if n not in added}, origins)
        warnings += rules.pypi_size_warnings(target.name, draft.size)
        return BuildResult([draft.publish(target.name)], warnings)


def _warnings(
    project: Project, others: Mapping[str, Blob], origins: Mapping[str, Path]
) -> list[str]:
    warnings = [
        f"{source.where}: the sdist lists this as {source.public}, without credentials. "
        "A build from it needs the download cache or ~/.netrc."
        for source in project.config.sources
        if source.public != source.address
    ]
    # An unlisted large model draws only a warning here, since an sdist is never installed.
    found = rules.unlisted_files(
        others,
        project.config.policy.threshold,
        source_of=lambda name: project.address_of(origins[name]),
    )
    return warnings + [f"in the sdist, {problem}" for problem in found.problems]

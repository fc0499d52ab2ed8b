"""Build an editable wheel. It is not a release, so its size is not checked and no test runs.

The source tree shadows anything installed inside the app's package, and output written into the
tree would leak into builds. So the models go in a top-level package of their own, which an import
hook presents as `<package>._weights`, and which a stub package presents to type checkers.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from .._archive.metadata import Metadata, with_pins
from .._archive.publish import Draft, explain_write_errors
from .._archive.reading import BaseWheel, WheelFile
from .._archive.wheel import WheelWriter
from .._checks import rules
from .._content import SourceFile
from .._progress import Progress
from .._sources import staleness
from .._sources.fetcher import Fetched
from ..runtime._shared import manifest
from . import members, placing
from .credentials import public_copies
from .models import ModelPlan, plan_models
from .packages import find_package
from .plan import WheelPlan, without_credentials
from .project import Project
from .resolve import resolve
from .sources import source_members
from .wheel import BuildResult


def plan_editable(project: Project) -> list[ModelPlan]:
    """Plan the models uncompressed, since the installer unpacks an editable wheel at once."""
    policy = replace(project.config.policy, compression="store")
    return plan_models(resolve(project, project.models_to_build), policy)


def build_editable_wheel(
    models: Sequence[ModelPlan],
    project: Project,
    base: WheelFile,
    origins: Mapping[str, Path],
    target: Path,
) -> BuildResult:
    """Write `target` as the editable wheel `base` plus every model, the loader and its hook."""
    config = project.config
    plan = _plan_wheel(models, project, BaseWheel(base.members, origins))
    with explain_write_errors(target), Draft(target.parent) as draft:
        with Progress(target.name, members.total_size(plan.models)) as progress:
            writer = WheelWriter(draft.file, progress, base)
            entries = {**project.pinned, **members.add_models(writer, plan.models)}
        members.add_loader(writer, plan.folder, config, entries)
        _add_import_hook(writer, project, plan)
        replaced = dict(plan.replaced)
        if any(model.wheel for model in config.models):
            # The models are installed here, so a model wheel is required only when building
            # from an sdist, which lacks them. The extras are declared either way.
            pins = [pin for entry in project.pinned.values() if (pin := entry["wheel"])]
            replaced[plan.metadata.member] = with_pins(plan.metadata.text, pins, config.extras)
        writer.finish_with_base(plan.dropped, replaced)
        base.close()  # It may be the target itself, and Windows cannot replace an open file.
        return BuildResult([draft.publish(target.name)], list(plan.warnings))


def _plan_wheel(models: Sequence[ModelPlan], project: Project, base: BaseWheel) -> WheelPlan:
    """Put all the models in one folder, so that the install needs no published model wheel."""
    metadata = Metadata.from_members(base.members)
    names = {*base.members, *base.origins}
    package, home = find_package(project.config, sorted(names), ())
    folder = manifest.package_of(metadata.name)
    placed = tuple(placing.place(without_credentials(project, model), folder) for model in models)
    dropped = {*source_members(models, base, {}), *placing.earlier_output(base, folder, placed)}
    placing.require_room_for_loader(package, f"{home}/_weights", names - dropped)
    remaining = {name: blob for name, blob in base.members.items() if name not in dropped}
    warnings = [warning for model in models for warning in model.warnings]
    return WheelPlan(
        metadata=metadata,
        package=package,
        folder=folder,
        models=placed,
        model_wheels=(),
        dropped=frozenset(dropped),
        remaining=remaining,
        replaced=public_copies(project.config, remaining),
        warnings=(*warnings, *rules.loader_requirement_warnings(metadata)),
    )


def _add_import_hook(wheel: WheelWriter, project: Project, plan: WheelPlan) -> None:
    folder, package, config = plan.folder, plan.package, project.config.file
    models = [each.model.resolved for each in plan.models]
    local = [Fetched(SourceFile.at(project.folder.locate(config)), None, config)]
    local += [fetched for model in models for fetched in model.local(model.fetched)]
    install = staleness.Editable(
        package=package,
        project=plan.metadata.name,
        root=str(project.folder.root),
        files={str(fetched.file.path): _watched(fetched) for fetched in local},
        patterns={pattern: found for m in models for pattern, found in m.patterns.items()},
    )
    wheel.add_text(f"{folder}/{staleness.NAME}", json.dumps(install, indent=1).encode())
    wheel.add_text(f"{folder}/_editable.py", Path(staleness.__file__).read_bytes())
    wheel.add_text(f"{folder}_finder.py", Path(__file__).with_name("finder.py").read_bytes())
    wheel.add_text(f"{folder}.pth", f"import {folder}_finder; {folder}_finder.install()\n".encode())

    top, *inner = package.split(".")
    stub = f"from {folder} import *\n"
    wheel.add_text("/".join([f"{top}-stubs", *inner, "_weights", "__init__.pyi"]), stub.encode())
    wheel.add_text(f"{top}-stubs/py.typed", b"partial\n")


def _watched(fetched: Fetched) -> staleness.Watched:
    file = fetched.file
    digest = fetched.sha256 or file.sha256()  # A hash in models.yaml is already verified.
    return staleness.Watched(size=file.size, modified=file.modified, sha256=digest)

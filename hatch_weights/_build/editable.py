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

from .._archive.atomic import Draft, explain_write_errors
from .._archive.metadata import Metadata, with_pins
from .._archive.reading import BaseWheel, WheelFile
from .._archive.wheel import WheelWriter
from .._checks import rules
from .._content import SourceFile
from .._progress import Progress
from .._sources import staleness
from .._sources.fetcher import Fetched
from ..runtime._shared import manifest
from . import placing, write
from .credentials import public_copies
from .fates import earlier_output, leaving, wheel_fates
from .models import plan_models
from .project import Project
from .release import BuildResult
from .resolve import ResolvedModel


def build_editable_wheel(
    project: Project,
    models: Sequence[ResolvedModel],
    base: WheelFile,
    origins: Mapping[str, Path],
    target: Path,
) -> BuildResult:
    """Write `target` as the editable wheel `base` plus every model, the loader and its hook."""
    config, metadata = project.config, Metadata.from_members(base.members)
    backend, folder = BaseWheel(base.members, origins), manifest.package_of(metadata.name)
    fates = wheel_fates(project, models, backend, {}) | earlier_output(backend, folder, {})
    dropped = leaving(fates)
    package, home = placing.find_package(config, fates, ())
    placing.require_room_for_loader(package, f"{home}/_weights", fates.keys() - dropped)
    planned = plan_models(models, replace(config.policy, compression="store"))
    placed = [placing.place(model, folder) for model in planned]
    with explain_write_errors(target), Draft(target.parent) as draft:
        with Progress(target.name, write.total_size(placed)) as progress:
            writer = WheelWriter(draft.file, progress, base)
            entries = {**project.pinned, **write.add_models(writer, placed)}
        write.add_loader(writer, folder, config, entries)
        _add_import_hook(writer, project, models, folder, package)
        replaced = public_copies(config, backend.without(dropped).members)
        if any(model.wheel for model in config.models):
            # The models are installed here, so a model wheel is required only when building
            # from an sdist, which lacks them. The extras are declared either way.
            pins = [pin for entry in project.pinned.values() if (pin := entry["wheel"])]
            replaced[metadata.member] = with_pins(metadata.text, pins, config.extras)
        writer.finish_with_base(dropped, replaced)
        base.close()  # It may be the target itself, and Windows cannot replace an open file.
        warnings = list(rules.loader_requirement_warnings(metadata))
        return BuildResult([draft.publish(target.name)], warnings)


def _add_import_hook(
    wheel: WheelWriter, project: Project, models: Sequence[ResolvedModel], folder: str, package: str
) -> None:
    config = project.config.file
    local = [Fetched(SourceFile.at(project.folder.locate(config)), None, config)]
    local += [fetched for model in models for fetched in model.local(model.fetched)]
    install = staleness.Editable(
        package=package,
        project=str(project.name),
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

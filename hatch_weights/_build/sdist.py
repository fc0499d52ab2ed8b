"""An sdist build: what it carries so that the same wheel can be built from it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from .._archive.metadata import with_pins
from .._archive.publish import Draft, writing
from .._checks import rules
from .._config.load import report
from .._content import Blob, Content, Memory, SourceFile, read_all
from .._paths import archive_name
from .._progress import Progress
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.units import format_size
from .credentials import public_config, public_copies
from .model_wheel import describe_model_wheel
from .models import plan_models
from .pins import check_declared_pins, pyproject_for_sdist, with_including_extras
from .plan import plan_model_wheels
from .project import PINS, Project
from .resolve import Resolved
from .sources import SourceFiles
from .wheel import Built

# A model wheel may take these along, and the app's own metadata still needs them.
_METADATA_FILE = re.compile(r"(?i)readme|licen[cs]e|copying|notice|authors")
_PYPROJECT = "pyproject.toml"


def summary(model: Resolved) -> str:
    if model.config.wheel:
        fate = f"left to the wheel {model.config.wheel}"
    else:
        fate = (
            "source included"
            if model.local(model.weights)
            else "downloaded when the wheel is built"
        )
    return f"{model.config.name}: {format_size(model.size)}, {fate}"


def withheld_files(project: Project, models: Sequence[Resolved]) -> SourceFiles:
    """The sources, and the rest of each model's folder unless the app's own package may need it."""
    root = project.folder.root

    def is_spare(path: Path, model: Resolved) -> bool:
        is_own_folder = not root.is_relative_to(
            project.locate(model.config.source.address).resolve()
        )
        above = (folder for folder in path.parents if folder.is_relative_to(root))
        is_packaged = model.config.keep_path or any((f / "__init__.py").exists() for f in above)
        return is_own_folder and not is_packaged and path.suffix != ".py"

    return SourceFiles(models, (p for m in models for p in m.unchosen if is_spare(p, m)))


def build_sdist(
    project: Project,
    models: Sequence[Resolved],
    base: Path,
    origins: Mapping[str, Path],
    target: Path,
) -> Built:
    """Write `target` as the sdist `base` plus the local sources. Arguments as for `build_wheel`."""
    from .._archive import sdist

    config = project.config
    withheld = withheld_files(project, models)
    dropped = {name for name, path in origins.items() if path in withheld}
    others: dict[str, Blob] = {
        name: SourceFile.at(path, name)
        for name, path in origins.items()
        if name not in dropped and path.is_file()
    }
    carried = _carried_files(project, models)
    added = {name: Content.of(blob) for name, blob in carried.items()}
    copies = public_copies(config, {**others, **carried})
    copies[archive_name(config.file)] = public_config(config)

    # Only the models that have wheels are converted, for the hashes that their versions come from.
    entries = dict(project.pinned)
    in_wheels = plan_models([model for model in models if model.config.wheel], config.policy)
    for plan in plan_model_wheels(project, in_wheels, project.name):
        entries.update(describe_model_wheel(config, plan).pinned_entries(str(project.name)))
    pins = [pin for m in config.models if m.name in entries and (pin := entries[m.name]["wheel"])]
    warnings = check_declared_pins(project, pins)
    if pins:
        copies[PINS] = json.dumps(dict(sorted(entries.items())), indent=1).encode()
        if _PYPROJECT in others:
            copies[_PYPROJECT] = pyproject_for_sdist(read_all(others[_PYPROJECT]), pins)
    added.update((name, Content.of(Memory(name, text))) for name, text in copies.items())

    def edit_metadata(text: bytes) -> bytes:
        return (
            with_pins(text, with_including_extras(project, pins), config.extras) if pins else text
        )

    with writing(target), Draft(target.parent) as draft:
        with Progress(target.name, sum(content.size for content in added.values())) as progress:
            compression = config.policy.compression
            sdist.extend(base, draft.file, added, dropped, edit_metadata, compression, progress)
        warnings += _warnings(project, {n: b for n, b in others.items() if n not in added}, origins)
        warnings += rules.index_limit(target.name, draft.size)
        return Built([draft.publish(target.name)], warnings)


def _carried_files(project: Project, models: Sequence[Resolved]) -> dict[str, Blob]:
    files: dict[str, Blob] = {}
    for model in models:
        for fetched in model.local([*model.weights, *model.companions.values()]):
            if not model.config.wheel or _METADATA_FILE.match(str(fetched.local)):
                files.setdefault(archive_name(str(fetched.local)), fetched.file)
    for config in project.config.models:
        for array_file in (*config.test.inputs, *config.test.outputs) if config.test else ():
            path = project.path_of(array_file.path)
            try:
                files[archive_name(path)] = SourceFile.at(project.folder.locate(path), path)
            except WeightsError as error:
                raise report([(array_file.where, str(error))]) from None
    return files


def _warnings(
    project: Project, others: Mapping[str, Blob], origins: Mapping[str, Path]
) -> list[str]:
    warnings = [
        f"{source.where}: the sdist lists this as {source.public}, without credentials. "
        "A build from it needs the download cache or ~/.netrc."
        for source in project.config.sources
        if source.public != source.address
    ]
    # An sdist is not installed, and holds even the listed models unconverted.
    found = rules.unlisted_files(
        others,
        project.config.policy.threshold,
        source_of=lambda name: project.address_of(origins[name]),
    )
    return warnings + [f"in the sdist, {problem}" for problem in found.problems]

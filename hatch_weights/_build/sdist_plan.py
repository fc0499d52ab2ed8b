"""Decide which files an sdist gains and loses, so that it builds the same wheel."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._archive.reading import BaseWheel
from .._checks import damage
from .._config.load import config_error
from .._config.paths import archive_name
from .._content import SourceFile, identity_of
from ..runtime._shared.errors import WeightsError
from .project import Project
from .resolve import ResolvedModel
from .sources import SourceFiles, path_key

# The sdist keeps these even if a model wheel ships them, since a metadata hook may read them.
_METADATA_FILE = re.compile(r"(?i)readme|licen[cs]e|copying|notice|authors")


@dataclass(frozen=True)
class WheelNeeds:
    """What the backend reads when it builds the app's wheel."""

    selected: Sequence[Path]  # The files that it would put in the wheel's packages.
    required: Sequence[Path]  # Files and folders that its configuration and metadata name.
    requirements: Sequence[str]


@dataclass(frozen=True)
class SdistPlan:
    """Every file by which an sdist differs from the one that its backend made."""

    added: Mapping[str, SourceFile]
    dropped: set[str]
    moved: list[str]  # Files that stay in the sdist, and that only a model wheel may ship.


def plan_sdist(
    project: Project,
    models: Sequence[ResolvedModel],
    needs: WheelNeeds,
    origins: Mapping[str, Path],
) -> SdistPlan:
    """Carry the local sources, and leave out only what the wheel can be built without."""
    sources = SourceFiles(models)
    moving = SourceFiles(model for model in models if not model.config.keep_path)
    in_wheels = SourceFiles(model for model in models if model.config.wheel)
    excluded = {path_key(path) for model in models for path in model.excluded}
    needed = {path_key(path) for path in needs.selected if not moving.owner(path)} - excluded
    needed |= {path_key(path) for path in needs.required if not in_wheels.with_weights(path)}
    unchosen = {
        path_key(path) for model in models for path in _unchosen_files_to_drop(project, model)
    }

    added = _carried_files(project, models)
    dropped = origins.keys() & added.keys()
    for name, path in origins.items():
        if path_key(path) not in needed and (sources.owner(path) or path_key(path) in unchosen):
            dropped.add(name)
    dropped -= _data_of_remaining_graphs(origins, dropped) - added.keys()
    # The backend stores a link as a link. Where its target is dropped or rewritten, the link
    # would dangle, so it becomes a copy.
    targets = {file.identity for file in added.values()}
    targets |= {identity_of(origins[name]) for name in dropped}
    for name in sorted(origins.keys() - dropped):
        if identity_of(origins[name]) in targets:
            added[name] = SourceFile.at(origins[name], name)
            dropped.add(name)

    staying = {name: path for name, path in origins.items() if name not in dropped}
    staying |= {name: file.path for name, file in added.items()}
    problems = list(damage.requirement_problems(needs.requirements, project.config.models))
    lost = [origins[name] for name in dropped - added.keys()]
    if lost:
        problems += _missing_files(needs.required, lost, list(staying.values()), sources)
    if problems:
        raise config_error(problems)
    selected = set(map(path_key, needs.selected))
    moved = [
        n for n, path in staying.items() if path_key(path) in selected and in_wheels.owner(path)
    ]
    return SdistPlan(added, dropped, sorted({*moved, *project.files_of_model_wheels}))


def _unchosen_files_to_drop(project: Project, model: ResolvedModel) -> Iterator[Path]:
    """The unchosen files of a model's folder, except those that may belong to a package."""
    root = project.folder.root
    if model.config.keep_path or not model.unchosen:
        return
    if project.folder.lies_in(project.path_of(model.config.source.address)):
        return
    for path in model.unchosen:
        above = (folder for folder in path.parents if folder.is_relative_to(root))
        if path.suffix != ".py" and not any((f / "__init__.py").exists() for f in above):
            yield path


def _data_of_remaining_graphs(origins: Mapping[str, Path], dropped: set[str]) -> set[str]:
    """The data files of the graphs that stay in the sdist, which a listed model may share."""
    remaining = {
        name: SourceFile.at(path, name)
        for name, path in origins.items()
        if name not in dropped and path.is_file()
    }
    readers = damage.readers_of(dropped, remaining, BaseWheel({}, origins))
    return {data for _, data, _ in readers}


def _carried_files(project: Project, models: Sequence[ResolvedModel]) -> dict[str, SourceFile]:
    files: dict[str, SourceFile] = {}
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
                raise config_error([(array_file.where, str(error))]) from None
    return files


def _missing_files(
    required: Sequence[Path], lost: Sequence[Path], staying: Sequence[Path], sources: SourceFiles
) -> Iterator[damage.Problem]:
    """Find each file or folder that the backend asks for by name, and that would be gone."""
    present = {path_key(place) for path in staying for place in (path, *path.parents)}
    missing = {path_key(path): path for path in required if path_key(path) not in present}
    for path in sorted(lost):
        for place in (path, *path.parents):
            if path_key(place) in missing and (model := sources.owner(path)):
                yield (
                    model.config.where,
                    f"the sdist leaves out {missing.pop(path_key(place))} with this model, and "
                    "the wheel's configuration in pyproject.toml names it, so no wheel could be "
                    "built from the sdist. Remove it from `force-include` or the shared data.",
                )

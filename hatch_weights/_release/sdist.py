"""Plan and build an sdist that carries what is needed to build the same wheel from it."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .._archive.atomic import Draft, explain_write_errors
from .._archive.content import Blob, Content, MemoryBlob, SourceFile, identity_of, read_all
from .._archive.metadata import Metadata
from .._archive.reading import BaseWheel
from .._checks import damage, rules
from .._config.load import config_error
from .._config.paths import PINS, archive_name, is_added_by_sdist
from .._progress import Progress
from ..runtime._shared.errors import WeightsError, format_size
from .credentials import public_config, public_copies
from .fates import KEEP, Fate, Fates, leaving, path_key, sdist_fates, wheel_fates
from .model_wheel import pinned_entries, pins_of
from .models import ModelPlan
from .pins import FILE as PYPROJECT
from .pins import check_declared_pins, pyproject_for_sdist, requirement_problems, with_pins
from .placing import is_executable
from .plan import plan_release
from .project import MOVED_FILES, Project
from .release import BuildResult
from .resolve import ResolvedModel

# The sdist keeps these even if a model wheel ships them, since a metadata hook may read them.
_METADATA_FILE = re.compile(r"(?i)(readme|licen[cs]e|copying|notice|authors)(\.(md|rst|txt))?")


class SdistPlan(NamedTuple):
    """Every file by which an sdist differs from the one that its backend made."""

    fates: Fates
    carried: Mapping[str, SourceFile]  # The files that the build writes itself.
    remaining: Mapping[str, SourceFile]  # The backend's files that are kept.
    moved: list[str]  # Files that stay in the sdist, and that only a model wheel may ship.


def summary(model: ResolvedModel) -> str:
    """The line that an sdist build prints for a model."""
    if model.config.wheel:
        fate = f"left to the wheel {model.config.wheel}"
    elif model.local(model.weights):
        fate = "source included"
    else:
        fate = "downloaded when the wheel is built"
    return f"{model.config.name}: {format_size(model.size)}, {fate}"


def plan_sdist(
    project: Project,
    models: Sequence[ResolvedModel],
    origins: Mapping[str, Path],
    wheel: BaseWheel,
    named: Sequence[Path],
) -> SdistPlan:
    """Carry the local sources, and leave out only what the wheel can be built without.

    `origins` are the backend's members, and `wheel` is the one that it would build. `named` are
    the files and folders that its configuration names, without which it builds none.
    """
    in_wheel = [
        (wheel.origins[member], fate)
        for member, fate in wheel_fates(project, models, wheel, {}).items()
        if member in wheel.origins
    ]
    needed = [*named, *(path for path, fate in in_wheel if fate == KEEP)]
    carried = _local_sources(project, models, named)
    fates = sdist_fates(models, origins, carried, needed)

    # The backend stores a link as a link, which would dangle without its target.
    targets = {identity_of(origins[name]) for name in leaving(fates)}
    targets |= {file.identity for file in carried.values()}
    for name, path in origins.items():
        if fates[name] == KEEP and identity_of(path) in targets:
            fates[name], carried[name] = Fate("replace"), SourceFile.at(path, name)

    kept = {n: SourceFile.at(p, n) for n, p in origins.items() if fates[n] == KEEP and p.is_file()}
    staying = kept | carried
    requirements = Metadata.from_members(wheel.members).requirements
    if problems := [
        *damage.sdist_problems(origins, fates, needed, staying),
        *requirement_problems(requirements, project.config.models, project.name),
    ]:
        raise config_error(problems)

    # A build from the sdist does not see the models that have wheels, so it cannot tell these.
    of_model_wheels = {path_key(p) for p, fate in in_wheel if fate.model and fate.model.wheel}
    moved = {name for name, file in staying.items() if path_key(file.path) in of_model_wheels}
    return SdistPlan(fates, carried, kept, sorted({*moved, *project.files_of_model_wheels}))


def require_buildable(
    project: Project, models: Sequence[ModelPlan], plan: SdistPlan, wheel: BaseWheel
) -> None:
    """Plan the backend's `wheel` from only the files that the sdist has."""
    present = {path_key(project.folder.root / name) for name in (*plan.remaining, *plan.carried)}
    absent = {name for name, path in wheel.origins.items() if path_key(path) not in present}
    try:
        plan_release(project, models, wheel.without(absent))
    except WeightsError as error:
        raise WeightsError(
            f"No wheel could be built from the files of the sdist:\n{error}"
        ) from None


def _local_sources(
    project: Project, models: Sequence[ResolvedModel], named: Sequence[Path]
) -> dict[str, SourceFile]:
    """The files that a build from the sdist reads for the models, by their names in the sdist."""
    files: dict[str, SourceFile] = {}
    named_keys = set(map(path_key, named))
    for model in models:
        if model.config.wheel:
            sources = [
                each
                for each in model.local(model.companions.values())
                if _METADATA_FILE.fullmatch(str(each.local))
                or path_key(each.file.path) in named_keys
            ]
        else:
            sources = model.local([*model.weights, *model.companions.values()])
        for fetched in sources:
            name, file = archive_name(str(fetched.local)), fetched.file
            places = map(path_key, (file.path, *file.path.parents))
            if is_added_by_sdist(name) and named_keys.intersection(places):
                problem = (
                    f"pyproject.toml takes {file.name} from outside the project, so no wheel could "
                    "be built from the sdist. Move it into the project, or build only the wheel."
                )
                raise config_error([(model.config.where, problem)])
            files.setdefault(name, file)
    for config in project.config.models:
        for array_file in (*config.test.inputs, *config.test.outputs) if config.test else ():
            path = project.path_of(array_file.path)
            try:
                files[archive_name(path)] = SourceFile.at(project.folder.locate(path), path)
            except WeightsError as error:
                raise config_error([(array_file.where, str(error))]) from None
    return files


def build_sdist(
    project: Project, models: Sequence[ResolvedModel], plan: SdistPlan, base: Path, target: Path
) -> BuildResult:
    """Write `target` as the sdist `base` with the planned changes and the model wheels' pins."""
    from .._archive.sdist import rewrite_sdist

    config = project.config
    files: dict[str, Blob] = {**plan.remaining, **plan.carried}
    texts = public_copies(config, files) | {archive_name(config.file): public_config(config)}
    entries = pinned_entries(project, models)
    pins = pins_of(config, entries)
    warnings = check_declared_pins(project, pins)
    if pins:
        moved = {MOVED_FILES: plan.moved} if plan.moved else {}
        texts[PINS] = json.dumps({**dict(sorted(entries.items())), **moved}, indent=1).encode()
        if PYPROJECT in files:
            texts[PYPROJECT] = pyproject_for_sdist(read_all(files[PYPROJECT]), pins)
    added = {name: Content.of(file) for name, file in plan.carried.items()}
    added |= {name: Content.of(MemoryBlob(name, text)) for name, text in texts.items()}
    executables = {name for name, file in plan.carried.items() if is_executable(file.path)}

    def edit_metadata(text: bytes) -> bytes:
        return with_pins(project, text, pins) if pins else text

    with explain_write_errors(target), Draft(target.parent) as draft:
        with Progress(target.name, sum(content.size for content in added.values())) as progress:
            dropped, compression = leaving(plan.fates), config.policy.compression
            rewrite_sdist(
                base, draft.file, added, executables, dropped, edit_metadata, compression, progress
            )
        warnings += [
            f"{source.where}: the sdist lists this as {source.public}, without credentials. "
            "A build from it needs the download cache or ~/.netrc."
            for source in config.sources
            if source.public != source.address
        ]
        warnings += rules.sdist_warnings(plan.remaining, config.policy.threshold)
        warnings += rules.pypi_size_warnings(target.name, draft.size)
        return BuildResult([draft.publish(target.name)], warnings)

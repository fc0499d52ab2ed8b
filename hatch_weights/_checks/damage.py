"""The rule that a build or a repair never damages a package.

Compared with the wheel that the backend made, every difference is one that the plan names: a
listed model with its data and companions, the loader, a pin or the SBOM. Every other member
keeps its bytes and mode, every other requirement stays, and every graph reads its own weights.
"""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from .._archive.content import Blob, SourceFile, read_all
from .._archive.reading import BaseWheel, WheelFile, have_same_bytes, installed_key
from .._config.model import Config, Where
from .._convert.formats import has_onnx_name
from .._convert.structure import ScannedModel
from .._release.fates import KEEP, Fates, leaving, path_key
from .._release.placing import PlannedFile
from ..runtime._shared.manifest import Manifest, ModelEntry
from .rules import find_models

Problem = tuple[Where, str]
_GRAPH_IN_QUOTES = re.compile(rb"""(?i)["'/\\]([^"'/\\\n]{1,250}\.onnx)["']""")
_IMPORT_ERROR = re.compile(rb"ImportError|ModuleNotFoundError")
_MODULE = re.compile(r"(.*/\w+)(?:\.py|(?:\.abi3|\.cp[\w-]+)?\.(?:so|pyd))")


def wheel_problems(
    base: BaseWheel, fates: Fates, added: Mapping[str, PlannedFile]
) -> Iterator[Problem]:
    """Each way in which these fates and added members would damage the backend's wheel."""
    remaining = base.without(leaving(fates)).members
    sources = {name: fate.model.where for name, fate in fates.items() if fate.model}
    yield from _mismatched_sources(base, sources)
    yield from _clashes(remaining, sources, added)
    yield from _moved_from_under_the_code(remaining, fates)
    for graph, data in _readers_of(sources, remaining, base) if sources else ():
        after = added[data.name].content.copied_blob if data.name in added else None
        if not (after and have_same_bytes(data, after)):
            fate = "overwritten" if data.name in added else "removed"
            yield (
                sources[data.name],
                f"{graph} reads its weights from {data.name}, which would be {fate} for this "
                f"model. List {graph} as a model too, or list the folder that holds both.",
            )


def sdist_problems(
    origins: Mapping[str, Path],
    fates: Fates,
    needed: Iterable[Path],
    staying: Mapping[str, SourceFile],
) -> Iterator[Problem]:
    """Find what an sdist would lose although its wheel, or a graph in it, needs that."""
    present = {path_key(p) for file in staying.values() for p in (file.path, *file.path.parents)}
    missing = {path_key(path): path for path in needed if path_key(path) not in present}
    lost = {name: fate.model.where for name, fate in fates.items() if fate.model}
    for name, where in lost.items():
        for key in missing.keys() & map(path_key, (origins[name], *origins[name].parents)):
            yield (
                where,
                f"the sdist leaves out {missing.pop(key)} with this model, and the app's wheel "
                "needs it, so no wheel could be built from the sdist. Take it out of the wheel's "
                "files in pyproject.toml, or ship the model in the app's wheel.",
            )
    kept = {name: file for name, file in staying.items() if fates.get(name) == KEEP}
    for graph, data in _readers_of(lost, kept, BaseWheel(staying, origins)) if lost else ():
        yield (
            lost[data.name],
            f"{graph} reads its weights from {data.name}, which the sdist leaves out with this "
            f"model. Exclude {graph} from the sdist too, or list the folder that holds both.",
        )


def changed_models(
    earlier: Manifest | None, entries: Mapping[str, ModelEntry], config: Config
) -> Iterator[str]:
    """Refuse to repair a wheel a second time if that loses one of its models or changes it."""
    for name, before in earlier["models"].items() if earlier else ():
        if name not in entries:
            yield (
                f"{config.file}: the wheel has the model {name!r}, which this file does not list, "
                "so it would be lost. List it again, or build the wheel again."
            )
        elif (before["files"], before["wheel"]) != (entries[name]["files"], entries[name]["wheel"]):
            yield (
                f"{config.file}: the wheel has the model {name!r} with other files, which the "
                "project's would replace. Build the wheel again, or check out the sources and the "
                "policy that it was built from."
            )


def unplanned_differences(
    base: WheelFile, result: WheelFile, named: Collection[str], loader: str
) -> Iterator[str]:
    """Compare a written wheel with the backend's. Only `named` and the loader may differ."""

    def facts(wheel: WheelFile, name: str) -> tuple[int, int, int] | None:
        member = wheel.members.get(name)
        return (member.info.CRC, member.size, member.info.external_attr) if member else None

    for name in sorted({*base.members, *result.members} - base.record_files):
        is_planned = name in named or (name not in base.members and name.startswith(f"{loader}/"))
        if not is_planned and facts(base, name) != facts(result, name):
            yield (
                f"{name} would differ from the backend's wheel, though no model accounts for it. "
                "This is a fault in hatch-weights. Please report it."
            )


def _mismatched_sources(base: BaseWheel, sources: Mapping[str, Where]) -> Iterator[Problem]:
    """Refuse to replace a member with a source file that differs, as in an outdated wheel."""
    for name, where in sources.items():
        if name in base.members and name in base.origins:
            source = SourceFile.at(base.origins[name])
            if not have_same_bytes(base.members[name], source):
                yield (
                    where,
                    f"{name} in the wheel differs from {source.name}, which would replace it. "
                    "Build the wheel again, or check out the sources that it was built from.",
                )


def _clashes(
    remaining: Mapping[str, Blob], sources: Collection[str], added: Mapping[str, PlannedFile]
) -> Iterator[Problem]:
    """Find added members that would overwrite or hide another file once they are installed."""
    files: dict[str, str] = {}
    folders: dict[str, str] = {}

    def occupy(member: str) -> None:
        files[place := installed_key(member)] = member
        for folder in _parents(place):
            folders.setdefault(folder, member)

    for member in remaining:
        occupy(member)
    modules = {name: member for member in remaining for name in _modules_of(member)}
    for member, file in added.items():
        copied = file.content.copied_blob
        if copied and member in remaining and have_same_bytes(remaining[member], copied):
            continue
        place = installed_key(member)
        occupants = [files.get(place), folders.get(place), *map(files.get, _parents(place))]
        # Python imports only one of utils/__init__.py, utils.so, utils.py and a bare utils/.
        if place.endswith("/__init__.py"):
            occupants.append(files.get(f"{posixpath.dirname(place)}.py"))
        elif member not in sources and (module := _MODULE.fullmatch(place)):
            occupants.append(modules.get(module[1]))
        if other := next(filter(None, occupants), None):
            source = f", from {copied.name}," if copied else ""
            yield (
                file.where,
                f"this model's {member}{source} would take the place of {other}, which is in the "
                "wheel already. Rename one of them, or exclude one.",
            )
        occupy(member)


def _modules_of(member: str) -> list[str]:
    """The paths of the module that a member is, if it is one, and of the packages above it."""
    module = _MODULE.fullmatch(installed_key(member))
    return [module[1], *_parents(module[1])] if module else []


def _parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _moved_from_under_the_code(remaining: Mapping[str, Blob], fates: Fates) -> Iterator[Problem]:
    """Find files that would move out of the package, and that the app opens by their paths."""
    moved = {
        member: fate.model
        for member, fate in fates.items()
        if fate.action == "move" and fate.model and not fate.model.ignore_uses
    }
    if not moved:
        return
    from .model_reads import find_paths

    # A library may be given the whole folder, which is gone once all its files have moved.
    occupied = {folder for name in remaining for folder in _parents(name)}
    moved |= {f: model for n, model in moved.items() for f in _parents(n) if f not in occupied}
    modules = {name: read_all(blob) for name, blob in remaining.items() if name.endswith(".py")}
    has_loader = {name for name, code in modules.items() if re.search(rb"\b_weights\b", code)}
    # A module may fall back on the path for when it runs from the source tree, with no loader.
    falls_back = {name for name in has_loader if _IMPORT_ERROR.search(modules[name])}
    uses = set(find_paths(modules, list(moved), list(remaining)))
    # For a graph, its name is enough in a module that looks beside itself and has no loader.
    graphs = {posixpath.basename(name).encode(): name for name in filter(has_onnx_name, moved)}
    for module, code in modules.items():
        looks_in_package = not has_loader or b"__file__" in code or b"resources" in code
        if looks_in_package and module not in has_loader:
            uses |= {(module, graphs[n]) for n in graphs.keys() & _GRAPH_IN_QUOTES.findall(code)}
    for module, member in sorted(use for use in uses if use[0] not in falls_back):
        yield (
            moved[member].where,
            f"{module} names {member}, which would move out of its place. Give the model "
            f"`keep-path: true`, or open it through `load({moved[member].name!r})`. If the code "
            "does not open that file, give the model `ignore-uses: true`.",
        )


def _readers_of(
    gone: Collection[str], staying: Mapping[str, Blob], base: BaseWheel
) -> Iterator[tuple[str, Blob]]:
    """Each graph that stays, with each of its data files that is `gone`."""
    withheld = ((name, base.origins[name]) for name in gone if name not in base.members)
    before = {name: SourceFile.at(path, name) for name, path in withheld if path.is_file()}
    for graph, model in find_models(staying, {**before, **base.members}).items():
        if isinstance(model, ScannedModel):  # The rules for unlisted files report a faulty one.
            yield from ((graph, data) for data in model.data_files.values() if data.name in gone)

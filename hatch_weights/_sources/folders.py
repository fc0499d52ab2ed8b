"""Choose the files of a model that is a folder, on disk or on Hugging Face."""

import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from .._config import paths, values
from .._config.model import ModelConfig
from .._convert.formats import has_onnx_name
from .._editable.matching import is_hidden, is_included, matches
from ..runtime._shared.errors import WeightsError
from . import hub
from .fetcher import Fetched, Fetcher

_MOST_LISTED = 30
# What configures a build or comes out of one, at the project's root.
_BUILD_FILES = {
    *("pyproject.toml", "hatch.toml", "setup.py", "setup.cfg", "uv.lock"),
    *("build", "dist", "wheelhouse", "PKG-INFO", paths.OUTSIDE, paths.PINS),
}


@dataclass(frozen=True)
class Folder:
    """The files of a model's folder, grouped by whether they are part of the model."""

    fetch: Callable[[str], Fetched]  # Takes a name in the folder.
    path: str | None  # From the project's root, if it is local.
    chosen: list[str]
    excluded: list[str]  # Matched by `exclude`.
    others: list[str]  # Not matched by `include`.
    holds_project: bool  # Whether the project's own root is inside the folder.


def open_folder(
    project: paths.ProjectFolder, fetcher: Fetcher, model: ModelConfig
) -> Folder | None:
    """The model's folder, or None if its source is one file."""
    source, has_patterns = model.source, bool(model.include or model.exclude)
    path = fetcher.path_of(source.address) if source.kind == "path" else None
    holds_project = path is not None and project.lies_in(path)
    if path is not None and project.locate(path).is_dir():
        names = fetcher.match(path, "**")
        for pattern in filter(is_hidden, model.include):
            names += fetcher.match(path, pattern) + fetcher.match(path, f"{pattern}/**")
        if holds_project:
            # Leave out build files, unless an `include` names their folder, such as build/.
            named = tuple(f"{p.split('/')[0]}/" for p in model.include if not glob.has_magic(p[0]))
            names = [
                name
                for name in names
                if name.startswith(named) or not is_build_file(project, project.locate(path) / name)
            ]
    elif source.kind == "hf" and _is_hub_folder(values.hub_address(source.address), has_patterns):
        if not values.hub_address(source.address).is_pinned:
            raise WeightsError(
                "this is a folder, which only a full commit can pin: hf://OWNER/REPO@COMMIT/. "
                "Run `hatch-weights pin` to write the commit."
            )
        names = hub.list_folder(source.address)
    elif has_patterns and (path is None or project.locate(path).exists()):
        raise WeightsError(
            f"{source.public} is one file, and `include` and `exclude` choose from a folder. "
            "Remove them, or name the folder."
        )
    else:
        return None
    if source.sha256:
        raise WeightsError(f"{source.public} is a folder, so it cannot have a sha256. Remove it.")

    def fetch(name: str) -> Fetched:
        if path is not None:
            return fetcher.local(paths.join(path, name))
        return fetcher.single_file(replace(source, address=f"{source.address.rstrip('/')}/{name}"))

    names = sorted(set(names))
    # An sdist carries only the chosen files, so there a pattern may have nothing left to match.
    if not project.is_sdist:
        _require_matches(model, names)
    included = [name for name in names if is_included(name, model.include)]
    excluded = [name for name in included if any(matches(name, p) for p in model.exclude)]
    chosen = sorted(set(included) - set(excluded))
    if not any(map(has_onnx_name, chosen)):
        among = " among the files that `include` and `exclude` leave" if has_patterns else ""
        raise WeightsError(
            f"{source.public} has no .onnx graph{among}. It has: {_listing(names)}. "
            "Choose a graph, or name the folder that the model was exported to."
        )
    others = sorted(set(names) - set(included))
    return Folder(fetch, path, chosen, excluded, others, holds_project)


def searches_whole_project(project: paths.ProjectFolder, path: str) -> bool:
    """Whether a folder or a glob starts at the project's root or above it."""
    while glob.has_magic(path) and not project.locate(path).exists():
        path = posixpath.dirname(path) or "."
    return project.lies_in(path)


def is_build_file(project: paths.ProjectFolder, file: Path) -> bool:
    """Whether a file is a build's configuration, environment or output, and not a model's."""
    root, file = Path(os.path.abspath(project.root)), Path(os.path.abspath(file))
    if not file.is_relative_to(root):
        return False
    top = file.relative_to(root).parts[0]
    is_artifact = file.suffix == ".whl" or re.fullmatch(r"[\w.]+-\d[\w.!+]*\.tar\.gz", file.name)
    return top in _BUILD_FILES or bool(is_artifact) or paths.is_environment(root / top)


def is_named_as_data_of(name: str, graphs: Iterable[str]) -> bool:
    """Whether exporters would give this name to the data of one of these graphs."""
    match = re.fullmatch(r"(.*\.onnx)[._]data([._]\d+)?", name)
    return match is not None and match[1] in graphs


def _is_hub_folder(place: values.HubAddress, has_patterns: bool) -> bool:
    return place.is_folder or (has_patterns and not has_onnx_name(place.path))


def _require_matches(model: ModelConfig, names: list[str]) -> None:
    for key, patterns in (("include", model.include), ("exclude", model.exclude)):
        for pattern in patterns:
            if not any(matches(name, pattern) for name in names):
                raise WeightsError(
                    f"The `{key}` pattern {pattern!r} matches nothing in {model.source.public}, "
                    f"which has: {_listing(names)}. Correct it, or remove it."
                )


def _listing(names: list[str]) -> str:
    graphs_first = sorted(names, key=lambda name: not has_onnx_name(name))
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return (", ".join(graphs_first[:_MOST_LISTED]) or "no files") + more

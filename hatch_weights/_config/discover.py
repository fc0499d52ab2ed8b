"""Find a project's models, and propose an entry of models.yaml for each."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from .._content import identity_of
from .._convert.formats import has_onnx_name
from .compose import Proposal
from .paths import is_environment

_SKIPPED = {"__pycache__", "build", "dist", "node_modules", "site-packages", "wheelhouse"}
_NOT_SHIPPED = {"bench", "benchmarks", "docs", "example", "examples", "scripts", "test", "tests"}
# What exporters write beside the graphs, and libraries look for by name.
_EXPORT_FILES = ("config.json", "genai_config.json", "modules.json", "tokenizer.json")
_OTHER_FRAMEWORKS = re.compile(r"(.*\.(safetensors|h5|msgpack|ot)|pytorch_model.*\.bin)")
_UNMERGED = re.compile(r"(?P<folder>(?:.*/)?)decoder(?:_with_past)?_model(?P<variant>.*)\.onnx")


def discover(
    root: Path, config_folder: Path, is_packaged: Callable[[Path], bool]
) -> list[Proposal]:
    """Propose an entry for each model below `root`.

    A model inside a package keeps its path and all its files, since the app may open them.
    """
    sources: dict[Path, list[Path]] = {}
    for graph in _without_second_names(list(_graphs_below(root)), is_packaged):
        sources.setdefault(_export_of(graph, root) or graph, []).append(graph)
    for inner in list(sources):  # Graphs below an exported folder belong to that folder's model.
        if outer := next((each for each in reversed(inner.parents) if each in sources), None):
            sources[outer] += sources.pop(inner)
    proposals = []
    for path, graphs in sources.items():
        source = Path(os.path.relpath(path, config_folder)).as_posix()
        is_kept = is_packaged(graphs[0])
        settings = f"{source}.json"  # As Piper's voices have.
        files = (settings,) if (config_folder / settings).is_file() and path.is_file() else ()
        exclude = () if is_kept or path.is_file() else tuple(_redundant_files(path, graphs))
        proposals.append(Proposal(source, is_kept, files, exclude))
    return proposals


def is_in_a_package(root: Path, file: Path) -> bool:
    """Guess from the folder layout whether a file ships, for backends other than Hatchling."""
    folders = file.relative_to(root).parts[:-1]
    if not folders or folders[0] in _NOT_SHIPPED:
        return False
    above = (root.joinpath(*folders[:depth]) for depth in range(1, len(folders) + 1))
    return any(map(_is_package, above))


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()


def _without_second_names(
    graphs: list[Path], is_packaged: Callable[[Path], bool]
) -> Iterator[Path]:
    """Skip links to a graph already seen, except in a package, where the app may open any name."""
    seen = {identity_of(graph) for graph in graphs if is_packaged(graph)}
    for graph in graphs:
        if is_packaged(graph) or identity_of(graph) not in seen:
            seen.add(identity_of(graph))
            yield graph


def _graphs_below(root: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(root):
        folders[:] = sorted(name for name in folders if _is_searched(Path(folder, name)))
        for path in (Path(folder, name) for name in sorted(files)):
            if has_onnx_name(path.name) and not path.name.startswith(".") and path.is_file():
                yield path


def _is_searched(folder: Path) -> bool:
    return not (folder.name.startswith(".") or folder.name in _SKIPPED or is_environment(folder))


def _export_of(graph: Path, root: Path) -> Path | None:
    """The exported folder that a graph is in, directly or in its `onnx` subfolder."""
    folders = [graph.parent.parent, graph.parent] if graph.parent.name == "onnx" else [graph.parent]
    for folder in folders:
        is_top_package = _is_package(folder) and not _is_package(folder.parent)
        has_export_file = any((folder / name).is_file() for name in _EXPORT_FILES)
        if root in folder.parents and has_export_file and not is_top_package:
            return folder
    return None


def _redundant_files(folder: Path, graphs: list[Path]) -> Iterator[str]:
    """The decoders that a merged one replaces, and the weights of other frameworks."""
    names = [graph.relative_to(folder).as_posix() for graph in graphs]
    for name in names:
        match = _UNMERGED.fullmatch(name)
        if match and f"{match['folder']}decoder_model_merged{match['variant']}.onnx" in names:
            yield glob.escape(name)
    others = (path.name for path in sorted(folder.iterdir()) if path.is_file())
    yield from (glob.escape(name) for name in others if _OTHER_FRAMEWORKS.fullmatch(name))

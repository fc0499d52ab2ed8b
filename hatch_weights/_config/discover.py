"""Find a project's models, each with its data and the files that libraries read beside it."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .._archive.content import SourceFile, identity_of
from .._convert.external import beside
from .._convert.formats import has_onnx_name
from .._convert.scan import scan_if_model
from ..runtime._shared.errors import WeightsError
from .compose import Proposal
from .paths import is_environment

_SKIPPED = {"__pycache__", "build", "dist", "node_modules", "site-packages", "wheelhouse"}
NOT_SHIPPED = {"bench", "benchmarks", "docs", "example", "examples", "scripts", "test", "tests"}
# One of these beside a graph marks its folder as an export.
_EXPORT_FILES = ("config.json", "genai_config.json", "modules.json", "tokenizer.json")
# What libraries look for in an export, and the licence that has to go with it.
_LIBRARY_FILE = re.compile(
    r"""(.*/)?(
        (tokenizer|generation|genai|ort|sentence_bert|(audio_|pre)?processor)_config\.json
        | (modules|tokenizer|special_tokens_map|added_tokens|normalizer|labels)\.json
        | config_sentence_transformers\.json | chat_template\.(json|jinja)
        | (vocab|merges|lexicon|labels)\.txt | (.*_)?vocab\.json
        | (tokenizer|spiece|sentencepiece.*|bpe)\.model | .*\.(spm|tiktoken|(?i:onnx)\.json)
        | voices.*\.bin | \d+_Dense/.*\.(bin|safetensors)
        | (?P<could_be_private>
            config\.json | (.*[-_])?(vocab|merges|tokens|lexicon|labels|dict)\.txt | .*\.model
            | (?i:(licen[cs]e|notice)s?([-_][^/]*|\.(txt|md|rst))?)
        )
    )""",
    re.VERBOSE,
)
_UNMERGED = re.compile(r"decoder(?:_with_past)?_model(?P<variant>.*)\.onnx")


@dataclass(frozen=True)
class FileRules:
    """What a project's configuration says about its files."""

    is_packaged: Callable[[Path], bool] = lambda _: False
    is_excluded: Callable[[Path], bool] = lambda _: False
    ignored_by_git: Callable[[Collection[Path]], set[Path]] = lambda _: set()


@dataclass(frozen=True)
class FoundModel:
    """A graph, or a folder of them, with what ships and what does not."""

    path: Path
    is_kept: bool  # Whether it is in a package, where the app may open it by its path.
    graphs: list[Path]
    data: list[Path]
    companions: list[Path]
    left_out: list[Path]

    @property
    def files(self) -> list[Path]:
        return [*self.graphs, *self.data, *self.companions]

    def proposal(self, config_folder: Path) -> Proposal:
        source = Path(os.path.relpath(self.path, config_folder)).as_posix()
        if not self.path.is_dir():
            return Proposal(source, self.is_kept, (f"{source}.json",) if self.companions else ())
        names = (file.relative_to(self.path).as_posix() for file in self.graphs + self.companions)
        return Proposal(source, self.is_kept, include=tuple(names))


def discover(root: Path, rules: FileRules) -> list[FoundModel]:
    """The models below `root`. One whose graphs are all excluded has no files."""
    sources: dict[Path, list[Path]] = {}
    graphs = [path for path in _files_below(root) if has_onnx_name(path.name)]
    for graph in _without_second_names(graphs, rules):
        sources.setdefault(_export_of(graph, root) or graph, []).append(graph)
    for inner in list(sources):  # Graphs below an exported folder belong to that folder's model.
        if outer := next((each for each in reversed(inner.parents) if each in sources), None):
            sources[outer] += sources.pop(inner)
    return [_model_at(path, graphs, rules) for path, graphs in sources.items()]


def data_files_of(path: Path) -> list[str]:
    """The locations of a graph's data files. There are none for a file that is no sound graph."""
    with suppress(WeightsError):
        file = SourceFile.at(path, path.name)
        return list(graph.data_files) if (graph := scan_if_model(file, beside(file))) else []
    return []


def is_in_a_package(root: Path, file: Path) -> bool:
    """Guess from the folder layout whether a file ships, for backends other than Hatchling."""
    above = [folder for folder in file.parents if root in folder.parents]
    return any(map(_is_package, above)) and above[-1].name not in NOT_SHIPPED


def _model_at(path: Path, found: list[Path], rules: FileRules) -> FoundModel:
    is_kept = rules.is_packaged(found[0])
    graphs = [graph for graph in found if not rules.is_excluded(graph)]
    if not graphs:
        return FoundModel(path, is_kept, [], [], [], left_out=found)
    if path.is_dir():
        graphs = [graph for graph in graphs if is_kept or not _has_merged_form(graph, graphs)]
        nearby = list(_files_below(path))
    else:  # Piper's voices have their settings in such a file.
        nearby = [file for file in [Path(f"{path}.json")] if file.is_file()]
    data = sorted({graph.parent / name for graph in graphs for name in data_files_of(graph)})
    any_file = path / "any-name"
    ignored = rules.ignored_by_git([*nearby, graphs[0], *([any_file] if path.is_dir() else [])])

    def is_companion(file: Path) -> bool:
        match = _LIBRARY_FILE.fullmatch(Path(os.path.relpath(file, path)).as_posix())
        if not match or rules.is_excluded(file) or file in data:
            return False
        # What git ignores may be private, unless git ignores it along with the model. A name that
        # secrets have too, such as api_tokens.txt, passes only if git ignores the whole folder.
        along_with = any_file if match["could_be_private"] else graphs[0]
        return file not in ignored or along_with in ignored

    companions = [file for file in nearby if file not in found and is_companion(file)]
    left_out = sorted({*nearby} - {*graphs, *data, *companions})
    if is_kept:  # The package's other files ship as before.
        left_out = [file for file in left_out if file in ignored or rules.is_excluded(file)]
    return FoundModel(path, is_kept, graphs, data, companions, left_out)


def _has_merged_form(graph: Path, graphs: list[Path]) -> bool:
    match = _UNMERGED.fullmatch(graph.name)
    return bool(match and graph.with_name(f"decoder_model_merged{match['variant']}.onnx") in graphs)


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()


def _without_second_names(graphs: list[Path], rules: FileRules) -> Iterator[Path]:
    """Skip links to a graph already seen, except in a package, where the app may open any name."""
    seen = {identity_of(graph) for graph in graphs if rules.is_packaged(graph)}
    for graph in graphs:
        if rules.is_packaged(graph) or identity_of(graph) not in seen:
            seen.add(identity_of(graph))
            yield graph


def _files_below(root: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(root):
        folders[:] = sorted(name for name in folders if _is_searched(Path(folder, name)))
        paths = (Path(folder, name) for name in sorted(files) if not name.startswith("."))
        yield from filter(os.path.isfile, paths)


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

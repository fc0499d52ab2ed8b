"""Fetch, verify and scan everything that models.yaml lists, and report every problem at once."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from .._archive.content import Blob, SourceFile
from .._config.edit import yaml_lines
from .._config.load import config_error
from .._config.model import ModelConfig, Source, Where
from .._config.names import path_problem
from .._config.paths import join
from .._convert import formats
from .._convert.scan import scan, scan_file, scan_if_model
from .._convert.structure import ScannedModel
from .._editable.matching import Search
from .._sources import folders
from .._sources.fetcher import Fetched, Fetcher, file_name_of
from ..runtime._shared.errors import WeightsError, suggestion
from .project import Project

# What a local file is to a model:
#   weights    a graph or one of its data files
#   companion  any other file that ships with the model
#   shared     a companion that the app may need too: code, or a match of a project-wide glob
#   excluded   a graph that `exclude` names, or its data
#   unchosen   another file that `exclude` names, or other weights that `include` passes over
Role = Literal["weights", "companion", "shared", "excluded", "unchosen"]

_CODE = re.compile(r".*\.(py[icd]?|so(\.\d+)*|dll|dylib)|py\.typed")
_SMALLEST_CHECKPOINT = 1_000_000  # A file of this size may hold weights.


@dataclass
class ResolvedModel:
    """A model whose files have been fetched and scanned. Each file is named as it will ship."""

    config: ModelConfig
    graphs: dict[str, ScannedModel] = field(default_factory=dict)
    companions: dict[str, Blob] = field(default_factory=dict)
    # For each companion that is itself a graph, the locations of its data files.
    companion_data: dict[str, list[str]] = field(default_factory=dict)
    is_folder: bool = False
    fetched: dict[Blob, Fetched] = field(default_factory=dict)  # Where each file came from.
    roles: dict[Path, Role] = field(default_factory=dict)
    # For a folder's local files and each local companion, the paths and globs that chose it.
    chosen_by: dict[Path, list[Path]] = field(default_factory=dict)
    searches: Sequence[Search] = ()  # Of local folders and globs.

    @property
    def data(self) -> dict[str, Blob]:
        return {
            next_to(name, location): blob
            for name, graph in self.graphs.items()
            for location, blob in graph.data_files.items()
        }

    @property
    def weights(self) -> list[Blob]:
        return [*(graph.file for graph in self.graphs.values()), *self.data.values()]

    @property
    def size(self) -> int:
        """Graphs plus data."""
        return sum(blob.size for blob in set(self.weights))

    def local(self, blobs: Iterable[Blob]) -> list[Fetched]:
        """Select the blobs that are local files rather than downloads."""
        found = (self.fetched.get(blob) for blob in blobs)
        return [fetched for fetched in found if fetched and fetched.local is not None]


def next_to(graph: str, location: str) -> str:
    """The name of the data file that a graph of this name reads from `location`."""
    return posixpath.join(posixpath.dirname(graph), location)


def resolve(
    project: Project, models: Iterable[ModelConfig] | None = None, *, is_pinning: bool = False
) -> list[ResolvedModel]:
    """Fetch and scan some of a project's models, by default all that it can build.

    Remote data files need a hash, unless the caller `is_pinning` them.
    """
    chosen = project.models_to_build if models is None else models
    resolvers = [_Resolver(project, model) for model in chosen]
    found = [resolver.resolve(is_pinning=is_pinning) for resolver in resolvers]
    if problems := [problem for resolver in resolvers for problem in resolver.problems]:
        raise config_error(problems)
    return found


class _Resolver:
    """Collects the files of one model, and notes each problem instead of stopping at it."""

    def __init__(self, project: Project, config: ModelConfig) -> None:
        self.problems: list[tuple[Where, str]] = []
        self._root = project.folder
        self._config = config
        self._fetcher = Fetcher(project.folder, project.path_of("."), config)
        self._model = ResolvedModel(config, searches=self._fetcher.searches)
        self._data_names: set[str] = set()  # Of the graphs and of any graph under `files`.
        self._weights: set[object] = set()  # The identities of the graphs and their data.

    def resolve(self, *, is_pinning: bool) -> ResolvedModel:
        config = self._config
        with self._noting_errors(config.source.where):
            if folder := folders.open_folder(self._root, self._fetcher, config):
                self._add_folder(folder)
            else:
                name = file_name_of(config.source) if config.keep_path else f"{config.name}.onnx"
                self._add_graph(name, self._fetcher.single_file(config.source, is_graph=True))
        for source in config.files:
            with self._noting_errors(source.where):
                self._add_files(source)
        if not self.problems:
            with self._noting_errors(config.where):
                self._check_data_hashes(is_pinning=is_pinning)
                if not self._model.is_folder:
                    self._add_renamed_sidecars()
        return self._model

    @contextmanager
    def _noting_errors(self, where: Where) -> Iterator[None]:
        try:
            yield
        except WeightsError as error:
            self.problems.append((where, str(error)))

    def _add_folder(self, folder: folders.Folder) -> None:
        """Add the chosen graphs with their data, and then the other chosen files."""
        self._model.is_folder = True
        for name in filter(formats.has_onnx_name, folder.chosen):
            self._add_graph(name, folder.fetch(name))
        weights = {*self._model.graphs, *self._data_names}
        unused_data = _data_of_unchosen_graphs(folder, weights)
        for name in sorted(set(folder.chosen) - weights - unused_data):
            self._add_companion(name, folder.fetch(name), is_shared=folder.holds_project)
        if folder.path is not None:
            self._note_files_left_out(folder, folder.path, unused_data)
            for name in {*self._model.graphs, *self._model.companions} - self._data_names:
                self._note_chosen(join(folder.path, name), folder.path, self._globs_for(name))

    def _note_files_left_out(self, folder: folders.Folder, top: str, unused_data: set[str]) -> None:
        """Give a role to the files of a local folder that no archive should carry in vain."""
        passed_over = set(folder.others)  # By `include`. The rest are named by `exclude`.
        lies_in_app = self._config.keep_path or folder.holds_project
        for name in {*folder.excluded, *passed_over, *unused_data} - self._data_names:
            path = self._root.locate(join(top, name))
            is_weights = formats.has_onnx_name(name) or name in unused_data
            is_large = path.is_file() and path.stat().st_size >= _SMALLEST_CHECKPOINT
            if is_weights and name not in passed_over:
                self._model.roles[path] = "excluded"
            elif lies_in_app or name.endswith(".py"):
                continue  # It may be the app's own.
            elif is_weights or is_large or name not in passed_over:
                self._model.roles[path] = "unchosen"

    def _globs_for(self, name: str) -> list[str]:
        """The globs, relative to the model's folder, that choose one of its files."""
        include = self._config.include
        globs = ["*", "*.onnx", *include, *(posixpath.join(pattern, "*") for pattern in include)]
        return [each for each in globs if each == name or fnmatchcase(name, each)]

    def _note_chosen(self, file: str, folder: str, globs: Iterable[str]) -> None:
        locate = self._root.locate
        chosen_by = self._model.chosen_by.setdefault(locate(file), [])
        chosen_by += (locate(join(folder, each)) for each in globs)

    def _add_graph(self, name: str, fetched: Fetched) -> None:
        with self._fetcher.scanning():
            graph = scan(fetched.file, lambda at: self._data_file(name, fetched, at))
        self._model.graphs[name], self._model.fetched[fetched.file] = graph, fetched
        for each in (
            self._model.fetched[blob] for blob in (graph.file, *graph.data_files.values())
        ):
            self._weights.add(each.file.identity)
            if each.local is not None:
                self._model.roles[each.file.path] = "weights"

    def _data_file(self, name: str, graph: Fetched, location: str) -> SourceFile:
        self._data_names.add(data_name := next_to(name, location))
        fetched = self._fetcher.data_file(graph, location, data_name)
        self._model.fetched[fetched.file] = fetched
        return fetched.file

    def _add_files(self, source: Source) -> None:
        """Add an item of `files`, but not the model's own weights, which a glob can match."""
        path = self._fetcher.path_of(source.address)
        is_wide = source.kind == "path" and folders.searches_whole_project(self._root, path)
        for name, fetched in self._fetcher.companions(source):
            is_build_file = is_wide and folders.is_build_file(self._root, fetched.file.path)
            if not is_build_file and fetched.file.identity not in self._weights:
                self._add_companion(name, fetched, is_shared=is_wide)
                if fetched.local is not None and name not in self._data_names:
                    glob = "*" if self._root.locate(path).is_dir() else "."
                    self._note_chosen(fetched.local, path, [glob])

    def _add_companion(self, name: str, fetched: Fetched, *, is_shared: bool) -> None:
        """Add a file that ships as it is. If it is a graph, its data comes along."""
        self._add_file(name, fetched, is_shared=is_shared)
        with self._fetcher.scanning():
            graph = scan_if_model(fetched.file, lambda at: self._data_file(name, fetched, at))
        for location, blob in graph.data_files.items() if graph else ():
            self._model.companion_data.setdefault(name, []).append(location)
            self._add_file(next_to(name, location), self._model.fetched[blob], is_shared=is_shared)

    def _add_file(self, name: str, fetched: Fetched, *, is_shared: bool) -> None:
        model, file = self._model, fetched.file
        if problem := path_problem(name):
            raise WeightsError(
                f"{file.name} would ship as {name!r}, which is unsafe as a file name: "
                f"{problem}. Rename it, or give it a `name`."
            )
        if problem := formats.lfs_pointer_problem(formats.head_of(file)):
            raise WeightsError(f"{file.name} {problem}")
        model.fetched.setdefault(file, fetched)
        other = model.fetched[model.companions.setdefault(name, file)].file
        if other.identity != file.identity:
            raise WeightsError(
                f"{other.name} and {file.name} would both ship as {name!r}. "
                "Give one of them another `name`."
            )
        if fetched.local is not None and model.roles.get(file.path) not in ("weights", "shared"):
            is_shared = is_shared or bool(_CODE.fullmatch(file.path.name))
            model.roles[file.path] = "shared" if is_shared else "companion"

    def _check_data_hashes(self, *, is_pinning: bool) -> None:
        for name in sorted(self._config.data_sha256.keys() - self._data_names):
            hint = suggestion(name, self._data_names) or " Remove it."
            raise WeightsError(f"data-sha256: the model has no data file {name!r}.{hint}")
        if (hashes := self._fetcher.unpinned) and not is_pinning:
            lines = "".join(f"\n    {line}" for line in yaml_lines({"data-sha256": hashes}))
            raise WeightsError(
                "sha256 covers only the graph, so a change in its remote data would go unnoticed. "
                "Run `hatch-weights pin`. Or, if you trust what was just downloaded, add:" + lines
            )

    def _add_renamed_sidecars(self) -> None:
        """Give a file that is named after the graph a second name, after the renamed graph.

        Libraries find such a file by the graph's name, as Piper finds voice.onnx.json.
        """
        old, (new,) = file_name_of(self._config.source), self._model.graphs
        prefixes = {old: new, posixpath.splitext(old)[0]: posixpath.splitext(new)[0]}
        exempt = {*(each.name for each in self._config.files), *self._data_names}
        for name, blob in list(self._model.companions.items()):
            renamed = [b + name[len(a) :] for a, b in prefixes.items() if name.startswith(f"{a}.")]
            if not renamed or renamed[0] in self._model.companions:
                continue
            if name in exempt or formats.has_onnx_name(name):
                continue
            if blob.size >= _SMALLEST_CHECKPOINT:
                raise WeightsError(
                    f"{old} ships as {new}, and {name} is too large to ship under two names. Give "
                    f"it `name: {renamed[0]}` if a library finds it by the graph's name, and "
                    f"otherwise `name: {name}`."
                )
            self._model.companions[renamed[0]] = blob


def _data_of_unchosen_graphs(folder: folders.Folder, weights: set[str]) -> set[str]:
    """The data files that only the graphs which `include` or `exclude` leave out read."""
    graphs = set(filter(formats.has_onnx_name, [*folder.excluded, *folder.others]))
    names = {*folder.chosen, *folder.excluded, *folder.others} - weights - graphs
    data = {name for name in names if folders.is_named_as_data_of(name, graphs)}
    # Scan a local graph for its data files. For a remote one, that would need a download.
    if folder.path is not None:
        for graph in graphs:
            with suppress(WeightsError):
                locations = scan_file(folder.fetch(graph).file.path).data_files
                data |= {next_to(graph, location) for location in locations}
    return data & names

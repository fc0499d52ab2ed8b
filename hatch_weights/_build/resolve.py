"""Fetch, verify and scan everything that models.yaml lists, and report every problem at once."""

from __future__ import annotations

import posixpath
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from .._config.kinds import Problems
from .._config.load import config_error
from .._config.model import ModelConfig, Source, Where
from .._config.names import path_problem
from .._config.paths import ProjectFolder, join
from .._content import Blob, SourceFile
from .._convert import formats
from .._convert.external import beside
from .._convert.scan import scan, scan_if_model
from .._convert.structure import ScannedModel
from .._sources.fetcher import Fetched, Fetcher, file_name_of
from .._sources.folders import (
    Folder,
    is_build_file,
    is_named_as_data_of,
    open_folder,
    searches_whole_project,
)
from ..runtime._shared.errors import WeightsError, suggestion
from .project import Project

_TEXT_SUFFIXES = (".json", ".md", ".txt", ".yaml", ".yml", ".py")
_SMALLEST_CHECKPOINT = 1_000_000


@dataclass(frozen=True)
class ResolvedModel:
    """A model whose files have been fetched and scanned. Each file is named as it will ship."""

    config: ModelConfig
    graphs: Mapping[str, ScannedModel]
    companions: Mapping[str, Blob] = field(default_factory=dict)
    # For each companion that is itself a graph, the locations of its data files.
    companion_data: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Companions that a folder or glob around the whole project matched. The app may need them too.
    project_files: frozenset[Blob] = frozenset()
    is_folder: bool = False
    from_folder: frozenset[str] = frozenset()  # The names that come from the folder itself.
    fetched: Mapping[Blob, Fetched] = field(default_factory=dict)  # Where each file came from.
    excluded: tuple[Path, ...] = ()  # The graphs and data that `exclude` names in a local folder.
    # The files of a local folder that `exclude` names, and the weights that `include` omits.
    unchosen: tuple[Path, ...] = ()
    patterns: Mapping[str, list[str]] = field(default_factory=dict)  # Each glob's matches.
    warnings: tuple[str, ...] = ()

    @property
    def data(self) -> dict[str, Blob]:
        return {
            posixpath.join(posixpath.dirname(name), location): blob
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


def resolve(project: Project, models: Iterable[ModelConfig]) -> list[ResolvedModel]:
    """Fetch and scan some of a project's models."""
    return resolve_in(project.folder, posixpath.dirname(project.config.file), models)


def resolve_in(
    root: ProjectFolder, folder: str, models: Iterable[ModelConfig]
) -> list[ResolvedModel]:
    """Fetch and scan models whose relative paths start at `folder`, which is given from `root`."""
    problems: Problems = []
    found = [_Resolver(root, folder, model, problems).resolve() for model in models]
    if problems:
        raise config_error(problems)
    return found


def _may_hold_weights(path: Path) -> bool:
    """Whether a file is a graph, or large enough to be the weights of another framework."""
    is_large = path.is_file() and path.stat().st_size >= _SMALLEST_CHECKPOINT
    return is_large or formats.has_onnx_name(path.name)


class _Resolver:
    """Collects the files of one model, and notes each problem instead of stopping at it."""

    def __init__(
        self, root: ProjectFolder, folder: str, config: ModelConfig, problems: Problems
    ) -> None:
        self._root = root
        self._config = config
        self._problems = problems
        self._fetcher = Fetcher(root, folder, config)
        self._graphs: dict[str, ScannedModel] = {}
        self._data: dict[str, Fetched] = {}  # Of the graphs and of any graph under `files`.
        self._companions: dict[str, Blob] = {}
        self._companion_data: dict[str, list[str]] = {}
        self._project_files: set[Blob] = set()
        self._fetched: dict[Blob, Fetched] = {}

    def resolve(self) -> ResolvedModel:
        config, folder, problems_before = self._config, None, len(self._problems)
        with self._collecting_errors(config.source.where):
            folder = open_folder(self._root, self._fetcher, config)
            self._add_graphs(folder)
        weights = {blob.identity for blob in self._fetched if isinstance(blob, SourceFile)}
        unchosen_data = self._data_of_unchosen_graphs(folder) if folder else set()
        if folder and len(self._problems) == problems_before:
            with self._collecting_errors(config.source.where):
                for name in folder.chosen:
                    if not any(
                        name in taken for taken in (self._graphs, self._data, unchosen_data)
                    ):
                        self._add_companion(name, fetched := folder.fetch(name))
                        if folder.holds_project:
                            self._project_files.add(fetched.file)
        for source in config.files:
            with self._collecting_errors(source.where):
                self._add_files(source, weights)
        if len(self._problems) == problems_before:
            self._check_data_hashes()

        warnings = folder.warnings if folder else self._renamed_graph_warnings()
        resolved = ResolvedModel(
            config=config,
            graphs=self._graphs,
            companions=self._companions,
            companion_data=self._companion_data,
            project_files=frozenset(self._project_files),
            fetched=self._fetched,
            patterns=self._fetcher.patterns,
            warnings=(*warnings, *self._unpinned_data_warnings()),
        )
        if folder is None:
            return resolved
        excluded = {*filter(formats.has_onnx_name, folder.excluded), *unchosen_data}
        other_weights = filter(_may_hold_weights, self._paths_in(folder, set(folder.others)))
        return replace(
            resolved,
            is_folder=True,
            from_folder=frozenset(folder.chosen),
            excluded=self._paths_in(folder, excluded - set(folder.others)),
            unchosen=(*self._paths_in(folder, {*folder.excluded, *unchosen_data}), *other_weights),
        )

    @contextmanager
    def _collecting_errors(self, where: Where) -> Iterator[None]:
        try:
            yield
        except WeightsError as error:
            self._problems.append((where, str(error)))

    def _data_file(self, name: str, graph: Fetched, location: str) -> SourceFile:
        key = posixpath.join(posixpath.dirname(name), location)
        fetched = self._data[key] = self._fetcher.data_file(graph, location, key)
        self._fetched[fetched.file] = fetched
        return fetched.file

    def _add_graphs(self, folder: Folder | None) -> None:
        config = self._config
        if folder:
            for name in filter(formats.has_onnx_name, folder.chosen):
                self._add_graph(name, folder.fetch(name))
        else:
            name = file_name_of(config.source) if config.keep_path else f"{config.name}.onnx"
            self._add_graph(name, self._fetcher.single_file(config.source, is_graph=True))

    def _add_graph(self, name: str, fetched: Fetched) -> None:
        self._fetched[fetched.file] = fetched
        with self._fetcher.scanning():
            self._graphs[name] = scan(fetched.file, lambda at: self._data_file(name, fetched, at))

    def _add_files(self, source: Source, weights: Container[object]) -> None:
        """Add an item of `files`, but not the model's own `weights`, which a glob can match."""
        path = self._fetcher.path_of(source.address) if source.kind == "path" else None
        is_wide = path is not None and searches_whole_project(self._root, path)
        for name, fetched in self._fetcher.companions(source):
            if is_wide and is_build_file(self._root, fetched.file.path):
                continue
            if fetched.file.identity not in weights:
                self._add_companion(name, fetched)
                if is_wide:
                    self._project_files.add(fetched.file)

    def _add_companion(self, name: str, fetched: Fetched) -> None:
        """Add a file that ships as it is. If it is a graph, its data comes along."""
        self._add_file(name, fetched)
        with self._fetcher.scanning():
            graph = scan_if_model(fetched.file, lambda at: self._data_file(name, fetched, at))
        for location, blob in graph.data_files.items() if graph else ():
            self._companion_data.setdefault(name, []).append(location)
            self._add_file(posixpath.join(posixpath.dirname(name), location), self._fetched[blob])

    def _add_file(self, name: str, fetched: Fetched) -> None:
        file = fetched.file
        if problem := path_problem(name):
            raise WeightsError(
                f"{file.name} would ship as {name!r}, which is unsafe as a file name: "
                f"{problem}. Rename it, or give it a `name`."
            )
        if problem := formats.lfs_pointer_problem(formats.head_of(file)):
            raise WeightsError(f"{file.name} {problem}")
        self._fetched.setdefault(file, fetched)
        other = self._fetched[self._companions.setdefault(name, file)].file
        if other.identity != file.identity:
            raise WeightsError(
                f"{other.name} and {file.name} would both ship as {name!r}. "
                "Give one of them another `name`."
            )

    def _data_of_unchosen_graphs(self, folder: Folder) -> set[str]:
        """The data files of the graphs that `include` or `exclude` leave out. These go too."""
        graphs = list(filter(formats.has_onnx_name, [*folder.excluded, *folder.others]))
        names = {*folder.chosen, *folder.excluded, *folder.others}
        names -= {*self._graphs, *self._data, *graphs}
        unchosen_data = {name for name in names if is_named_as_data_of(name, graphs)}
        # Scan a local graph for its data files. For a remote one, that would need a download.
        if folder.path is not None and any(
            not n.endswith(_TEXT_SUFFIXES) for n in names - unchosen_data
        ):
            for name in graphs:
                with suppress(WeightsError):
                    file = folder.fetch(name).file
                    locations = scan(file, beside(file)).data_files
                    unchosen_data |= {
                        posixpath.join(posixpath.dirname(name), at) for at in locations
                    }
        return unchosen_data & names

    def _paths_in(self, folder: Folder, names: set[str]) -> tuple[Path, ...]:
        """The paths of these files of a local folder, except the data that a chosen graph reads."""
        if folder.path is None:
            return ()
        paths = [join(folder.path, name) for name in sorted(names - self._data.keys())]
        return tuple(map(self._root.locate, paths))

    def _check_data_hashes(self) -> None:
        for name in sorted(self._config.data_sha256.keys() - self._data.keys()):
            hint = suggestion(name, self._data) or " Remove it."
            problem = f"data-sha256: the model has no data file {name!r}.{hint}"
            self._problems.append((self._config.where, problem))

    def _renamed_graph_warnings(self) -> Iterator[str]:
        """Warn if renaming a graph breaks a pair such as Piper's voice.onnx and voice.onnx.json."""
        old = file_name_of(self._config.source)
        for new in self._graphs:
            stems = [(old, new), (posixpath.splitext(old)[0], posixpath.splitext(new)[0])]
            for name in self._companions if old != new else ():
                renamed = (b + name[len(a) :] for a, b in stems if name.startswith(f"{a}."))
                if (fitting := next(renamed, name)) not in self._companions:
                    yield (
                        f"{self._config.where}: {old} ships as {new}, and {name} keeps its name. "
                        "If a library finds that file by the graph's name, "
                        f"give it `name: {fitting}`."
                    )

    def _unpinned_data_warnings(self) -> Iterator[str]:
        if hashes := self._fetcher.unpinned:
            lines = "".join(f"\n      {name!r}: {digest}" for name, digest in hashes.items())
            yield (
                f"{self._config.where}: sha256 covers only the graph, so a change in its remote "
                f"data would go unnoticed. To pin the data, run `hatch-weights pin` or "
                f"add:\n    data-sha256:{lines}"
            )

"""Give onnxruntime a graph so that it maps the data where it lies."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from ._copies import copy_to_cache, path_of, span_of
from ._files import ModelFiles
from ._graph import ExternalTensor, bring_inline, external_tensors, file_of, point_to
from ._message import Message
from ._options import DATA_FOLDER, Source
from ._shared import onnx
from ._shared.disk import below
from ._shared.errors import CacheUnavailableError
from ._store import Archive, Span

_SAMPLE = 256


class Locator:
    """Finds the files that one graph names: the model's own, and some in the cache."""

    def __init__(self, model: ModelFiles, graph: str, cached: Iterable[Path] = ()) -> None:
        self._model = model
        self._graph = graph
        self._files = {path.name: Span(path.resolve(), 0, 0) for path in cached}
        self._anchors = {file.path.anchor for file in self._files.values()}

    def file(self, location: str) -> Span:
        if location not in self._files:
            name = file_of(self._graph, location)
            path, offset, size = span_of(self._model, name)
            if self._anchors - {path.resolve().anchor}:  # No relative path leads to another drive.
                path, offset = below(copy_to_cache(self._model, [name]), name), 0
            self._files[location] = Span(path.resolve(), offset, size)
        return self._files[location]

    def span(self, tensor: ExternalTensor) -> Span:
        file = self.file(tensor.location)
        return Span(file.path, file.offset + tensor.offset, tensor.size)


def is_at_least(ort: ModuleType, *version: int) -> bool:
    """Whether onnxruntime has this version or a later one."""
    return tuple(map(int, re.findall(r"\d+", ort.__version__)[:2])) >= version


def installed_source(model: ModelFiles, graph: str, ort: ModuleType, *, is_mapped: bool) -> Source:
    """The graph as it is installed, by its path if onnxruntime accepts that."""
    names = [graph, *model.data]
    folder = model.real_folder(names)
    if folder and not has_refused_links(model, folder, [graph]):
        return Source(str(below(folder, graph)), {})
    if not model.data:
        if not isinstance(model.store, Archive):
            return Source(str(model.where(graph)), {})
        if not is_mapped:  # onnxruntime holds more memory for bytes, so a path is worth a copy.
            with suppress(CacheUnavailableError):
                return Source(str(path_of(model, graph)), {})
        return Source(model.read(graph), {})
    parsed, locator = Message.parse(model.read(graph)), Locator(model, graph)
    if nested := list(nested_tensors(parsed)):
        try:
            return Source(str(below(copy_to_cache(model, names), graph)), {})
        except CacheUnavailableError:
            for tensor in nested:
                bring_inline(tensor.message, locator.span(tensor))
    return with_real_locations(parsed, locator.span, are_absolute=not is_at_least(ort, 1, 21))


def with_real_locations(
    model: Message, span_of: Callable[[ExternalTensor], Span], *, are_absolute: bool = False
) -> Source:
    """Change a graph to name the real files and the places in them, from a folder above them all.

    That reaches data in several folders, inside an archive, and behind symbolic links.
    """
    found = [(tensor, span_of(tensor)) for tensor in external_tensors(model)]
    paths = {span.path for _, span in found}
    root = os.path.commonpath([path.parent for path in paths]) if paths and not are_absolute else ""
    locations = {path: (path.relative_to(root) if root else path).as_posix() for path in paths}
    for tensor, (path, offset, size) in found:
        point_to(tensor.message, locations[path], offset, size, tensor.entries)
    entries = {DATA_FOLDER: root} if root else {}
    return Source(model.encode(), entries, frozenset(span for _, span in found))


def installed_sample(prepared: Source, entry_data: Path) -> str:
    """A hash of the first bytes of each weight that a prepared graph reads outside its entry.

    It shows at little cost that the installed data is another model's, although the manifest has
    not changed, as happens halfway through an upgrade that overwrites files.
    """
    samples = []
    for path in {span.path for span in prepared.spans} - {entry_data.resolve()}:
        with path.open("rb", buffering=0) as file:
            for span in (span for span in prepared.spans if span.path == path):
                file.seek(span.offset)
                samples.append(file.read(min(span.size, _SAMPLE)))
    return hashlib.sha256(b"".join(sorted(samples))).hexdigest()


def nested_tensors(model: Message) -> Iterator[ExternalTensor]:
    """The external tensors of subgraphs and functions.

    onnxruntime runs onnx's checker on these, which refuses a file with a second hard link. That is
    how uv installs.
    """
    nodes = model.main_graph().all(onnx.GRAPH_NODE) if model.may_have_subgraphs else []
    for scope in (*model.all(onnx.MODEL_FUNCTION), *(g for n in nodes for g in n.own_graphs())):
        yield from external_tensors(scope)


def has_refused_links(model: ModelFiles, folder: Path, graphs: list[str]) -> bool:
    """Whether onnxruntime would refuse these graphs because their data files have hard links."""
    if all(below(folder, name).stat().st_nlink < 2 for name in model.data):
        return False
    return any(any(nested_tensors(Message.parse(model.read(graph)))) for graph in graphs)

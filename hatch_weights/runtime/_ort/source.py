"""Give onnxruntime an installed graph so that it maps the data where it lies."""

from __future__ import annotations

import math
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from .._files.copies import copy_to_cache, copy_to_temporary_folder, span_of
from .._files.installed import InstalledModel
from .._files.store import Span, open_file
from .._shared import onnx
from .._shared.disk import below
from .._shared.errors import CacheUnavailableError
from .message import Message

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class Source(NamedTuple):
    model: str | bytes  # As InferenceSession takes it.
    entries: dict[str, str]  # The config entries that it needs.


class ExternalTensor(NamedTuple):
    message: Message
    entries: dict[str, str]
    file: str  # As the manifest names it.
    offset: int
    size: int


def is_at_least(ort: ModuleType, *version: int) -> bool:
    return tuple(map(int, re.findall(r"\d+", ort.__version__)[:2])) >= version


def source_of(
    model: InstalledModel, graph: str, ort: ModuleType, copy: Callable[[list[str]], Path]
) -> Source:
    """`copy` puts files in a folder, and is called if the installed ones cannot serve."""
    names = [graph, *model.entry["data"]]
    folder = model.real_folder(names)
    if folder and not _has_refused_links(model, folder, [graph]):
        return Source(str(below(folder, graph)), {})
    if not model.entry["data"]:
        return Source(model.read(graph), {})
    parsed = Message.model(model.read(graph))
    if nested := list(_nested_tensors(parsed, graph)):
        try:
            return Source(str(below(copy(names), graph)), {})
        except CacheUnavailableError:
            for tensor in nested:
                span = span_of(model, tensor.file)
                with open_file(span.path) as file:
                    file.seek(span.offset + tensor.offset)
                    tensor.message.store(file.read(tensor.size))
    return _with_real_locations(model, parsed, graph, ort)


def plain_folder(model: InstalledModel) -> Path:
    """The installed folder if a stock InferenceSession can open it, and otherwise a copy."""
    model.confirm(model.files)
    folder = model.real_folder(list(model.files))
    if folder and not _has_refused_links(model, folder, model.graphs):
        return folder
    try:
        return copy_to_cache(model, model.files)
    except CacheUnavailableError:
        return copy_to_temporary_folder(model)


def external_tensors(below_this: Message, graph: str) -> Iterator[ExternalTensor]:
    for tensor, entries in below_this.external_tensors():
        location = posixpath.join(posixpath.dirname(graph), entries["location"].replace("\\", "/"))
        kind = onnx.DATA_TYPES.get(tensor.number(onnx.DATA_TYPE))
        bits = math.prod(tensor.dimensions()) * kind.bits if kind else 0
        size = int(entries.get("length") or 0) or -(-bits // 8)
        offset = int(entries.get("offset") or 0)
        yield ExternalTensor(tensor, entries, posixpath.normpath(location), offset, size)


def _nested_tensors(parsed: Message, graph: str) -> Iterator[ExternalTensor]:
    """The external tensors of subgraphs and functions.

    onnxruntime runs onnx's checker on these, which wants a file with a single hard link beside a
    graph that was given by path. uv installs by hard link.
    """
    scopes = parsed.all(onnx.MODEL_FUNCTION)
    for main in parsed.all(onnx.MODEL_GRAPH) if parsed.may_have_subgraphs else ():
        scopes += [inner for node in main.all(onnx.GRAPH_NODE) for inner in node.own_graphs()]
    for scope in scopes:
        yield from external_tensors(scope, graph)


def _has_refused_links(model: InstalledModel, folder: Path, graphs: list[str]) -> bool:
    if all(below(folder, name).stat().st_nlink < 2 for name in model.entry["data"]):
        return False
    return any(any(_nested_tensors(Message.model(model.read(g)), g)) for g in graphs)


def _with_real_locations(
    model: InstalledModel, parsed: Message, graph: str, ort: ModuleType
) -> Source:
    """Change the graph to name the real files, and the places in them.

    That reaches data inside an archive, and behind links that onnxruntime would not follow.
    """
    tensors = list(external_tensors(parsed, graph))
    spans: dict[str, Span] = {name: span_of(model, name) for name in {t.file for t in tensors}}
    real = {name: span.path.resolve() for name, span in spans.items()}
    entries = {}
    if real and is_at_least(ort, 1, 21):
        entries[_DATA_FOLDER] = os.path.commonpath([path.parent for path in real.values()])
        real = {name: path.relative_to(entries[_DATA_FOLDER]) for name, path in real.items()}
    for tensor in tensors:
        offset = spans[tensor.file].offset + tensor.offset
        location = real[tensor.file].as_posix()
        tensor.message.store({**tensor.entries, "location": location, "offset": str(offset)})
    return Source(parsed.encode(), entries)

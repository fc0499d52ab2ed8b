"""Read a graph without its weights, and say where each of its tensors lies."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from ._message import Message
from ._shared import onnx
from ._shared.wire import MAX_DEPTH, Field, Reader, TooDeepError, WireError, delimited, tag
from ._store import Span, open_file

_SMALLEST_WEIGHT = 1024
_LONGEST_SHAPE_INPUT = 1 << 16
# Past these counts, a tensor or attribute is a long list of values, and a model is not a model:
# text can parse as tiny fields for gigabytes on end.
_MOST_FIELDS = {"Model": 100_000, "Tensor": 100, "Attribute": 100, "Constant's attribute": 100}
# The fields that lead to initializers and to the values of Constant nodes, and what each holds.
_WAYS_TO_WEIGHTS = {
    "Model": {onnx.MODEL_GRAPH: "Graph", onnx.MODEL_FUNCTION: "Function"},
    "Function": {onnx.FUNCTION_NODE: "Node"},
    "Graph": {onnx.GRAPH_NODE: "Node", onnx.GRAPH_INITIALIZER: "Tensor"},
    "Node": {onnx.NODE_ATTRIBUTE: "Attribute"},
    "Attribute": {onnx.ATTRIBUTE_GRAPH: "Graph"},
    "Constant": {onnx.NODE_ATTRIBUTE: "Constant's attribute"},
    "Constant's attribute": {onnx.ATTRIBUTE_TENSOR: "Tensor"},
}
# A packed `float_data` or `double_data` has the same bytes as `raw_data` would.
_FLAT_VALUES = onnx.RAW_DATA, tag(4), tag(10)
_STORAGE = onnx.EXTERNAL_DATA, onnx.DATA_LOCATION


class ExternalTensor(NamedTuple):
    """A tensor whose values are a range of a file."""

    message: Message
    location: str  # The file, as the graph names it.
    offset: int
    size: int
    entries: dict[str, str]  # All of its `external_data`.

    @property
    def name(self) -> str:
        return self.message.text(onnx.TENSOR_NAME)


def is_weight(data_type: int, size: int) -> bool:
    """Whether a tensor belongs in a data file. Shape inference cannot read a short list there."""
    is_list = data_type in (onnx.INT32, onnx.INT64) and size <= _LONGEST_SHAPE_INPUT
    return size >= _SMALLEST_WEIGHT and not is_list


def file_of(graph: str, location: str) -> str:
    """The name, from the model's folder, of a file that this graph refers to."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(graph), location.replace("\\", "/")))


def external_tensors(message: Message, containing: bytes = b"location") -> Iterator[ExternalTensor]:
    """The tensors whose values are in a file. Those that lack `containing` may be skipped."""
    for tensor in message.walk("Tensor", containing):
        entries = tensor.external_data()
        if entries and tensor.number(onnx.DATA_LOCATION) != 1:
            # Protobuf could merge these entries into another tensor, where nothing checks them.
            tensor.set(onnx.EXTERNAL_DATA)
        elif entries:
            size = int(entries.get("length") or 0) or _size_of(tensor)
            offset = int(entries.get("offset") or 0)
            yield ExternalTensor(tensor, entries.get("location", ""), offset, size, entries)


def external_initializers(graph: Message) -> list[ExternalTensor]:
    """A graph's own external initializers, without those of its subgraphs or its Constant nodes."""
    own = set(graph.all(onnx.GRAPH_INITIALIZER))
    return [tensor for tensor in external_tensors(graph) if tensor.message in own]


def point_to(
    tensor: Message, location: str, offset: int, size: int, more: Mapping[str, str] = {}
) -> None:
    """Make a tensor external. `more` has further `external_data` entries."""
    entries = {**more, "location": location, "offset": str(offset), "length": str(size)}
    tensor.rewrite(_STORAGE, onnx.external_fields(entries.items()))


def bring_inline(tensor: Message, values: Span) -> None:
    """Store an external tensor's values in the graph itself."""
    tensor.rewrite(_STORAGE, delimited(onnx.RAW_DATA, b"".join(values.blocks())))


def read_graph(file: Span, location: str, *, every_tensor: bool = False) -> Message:
    """Read an .onnx file, and leave its inline weights on disk.

    Each weight becomes an external tensor that names its range of the file, under `location`.
    With `every_tensor`, the small tensors do too.
    """
    with open_file(file.path) as stream:
        reader = _GraphReader(Reader(stream), file, location, every_tensor)
        model = Message.parse(reader.message("Model", file.offset, file.offset + file.size, 0))
    if not model.all(onnx.MODEL_GRAPH):
        raise WireError("it has no graph")
    return model


class _GraphReader(NamedTuple):
    """Copies the messages of one file, and turns each inline weight into a reference."""

    reader: Reader
    file: Span
    location: str
    every_tensor: bool

    def message(self, kind: str, start: int, end: int, depth: int) -> bytes:
        """The message between two positions, without the values of the weights in it."""
        if depth > MAX_DEPTH:
            raise TooDeepError
        read, most = self.reader.read, _MOST_FIELDS.get(kind)
        fields = list(islice(self.reader.fields(start, end), most))
        if len(fields) == most:
            if kind == "Model":
                raise WireError(f"it has over {most:,} top-level fields")
            return read(start, end)
        if kind == "Tensor":
            return self._tensor(fields) or read(start, end)
        if any(t == onnx.NODE_OP_TYPE and read(*at) == b"Constant" for t, _, *at in fields):
            kind = "Constant" if kind == "Node" else kind
        children, pieces = _WAYS_TO_WEIGHTS[kind], []
        for field, at, value, stop in fields:
            if field in children and (self.every_tensor or stop - value >= _SMALLEST_WEIGHT):
                body = self.message(children[field], value, stop, depth + 1)
                pieces.append(delimited(field, body))
            else:
                pieces.append(read(at, stop))
        return b"".join(pieces)

    def _tensor(self, fields: list[Field]) -> bytes | None:
        values = [field for field in fields if field[0] in _FLAT_VALUES]
        others = [field for field in fields if field[0] not in _FLAT_VALUES]
        if len(values) != 1 or any(field[0] == onnx.EXTERNAL_DATA for field in others):
            return None
        tensor = Message.parse(b"".join(self.reader.read(f[1], f[3]) for f in others), "Tensor")
        start, size = values[0][2], values[0][3] - values[0][2]
        is_wanted = self.every_tensor or is_weight(tensor.number(onnx.DATA_TYPE), size)
        if not is_wanted or size != _size_of(tensor):
            return None
        point_to(tensor, self.location, start - self.file.offset, size)
        return tensor.encode()


def _size_of(tensor: Message) -> int:
    kind = onnx.DATA_TYPES.get(tensor.number(onnx.DATA_TYPE))
    return -(-math.prod(tensor.numbers(onnx.DIMS)) * kind.bits // 8) if kind else 0

"""Read a graph without its weights, and say where each of its tensors lies."""

import math
import posixpath
from collections.abc import Iterator, Mapping
from functools import lru_cache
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
_MOST_FIELDS = {"Model": 100_000, "Tensor": 100, "Attribute": 100}
# A packed `float_data` or `double_data` has the same bytes as `raw_data` would.
_FLAT_VALUES = onnx.RAW_DATA, tag(4), tag(10)
# The fields that lead to the weights which onnxruntime can read from a data file.
_WAYS_TO_WEIGHTS = {
    "Model": (onnx.MODEL_GRAPH, onnx.MODEL_FUNCTION),
    "Function": (onnx.FUNCTION_NODE,),
    "Graph": (onnx.GRAPH_NODE, onnx.GRAPH_INITIALIZER),
    "Node": (onnx.NODE_ATTRIBUTE,),
    "Attribute": (onnx.ATTRIBUTE_GRAPH,),
}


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

    @property
    def data_type(self) -> int:
        return self.message.number(onnx.DATA_TYPE)

    @property
    def shape(self) -> list[int]:
        return self.message.numbers(onnx.DIMS)


def is_weight(data_type: int, size: int) -> bool:
    """Whether a tensor belongs in a data file. Shape inference cannot read a short list there."""
    is_list = data_type in (onnx.INT32, onnx.INT64) and size <= _LONGEST_SHAPE_INPUT
    return size >= _SMALLEST_WEIGHT and not is_list


def file_of(graph: str, location: str) -> str:
    """The name, from the model's folder, of a file that this graph refers to."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(graph), location.replace("\\", "/")))


def external_tensors(message: Message, containing: bytes = b"location") -> Iterator[ExternalTensor]:
    """The tensors whose values are in a file. Those that lack `containing` may be skipped."""
    return filter(None, map(_as_external, message.walk("Tensor", containing)))


def external_initializers(graph: Message) -> list[ExternalTensor]:
    """A graph's own external initializers, without those of its subgraphs or its Constant nodes."""
    return list(filter(None, map(_as_external, graph.all(onnx.GRAPH_INITIALIZER))))


def _as_external(tensor: Message) -> ExternalTensor | None:
    listed = tensor.raw(onnx.EXTERNAL_DATA)
    if listed and tensor.number(onnx.DATA_LOCATION) == 1:
        entries = dict(map(_decode_entry, listed))
        size = int(entries.get("length") or 0) or _size_of(tensor)
        offset = int(entries.get("offset") or 0)
        return ExternalTensor(tensor, entries.get("location", ""), offset, size, entries)
    if listed:  # Protobuf could merge these entries into another tensor, where nothing checks them.
        tensor.set(onnx.EXTERNAL_DATA)
    return None


@lru_cache(64)  # Most tensors have the same location, and many the same length.
def _decode_entry(encoded: bytes) -> tuple[str, str]:
    entry = Message.parse(encoded, "StringStringEntry")
    return entry.text(onnx.ENTRY_KEY), entry.text(onnx.ENTRY_VALUE)


def point_to(
    tensor: Message, location: str, offset: int, size: int, more: Mapping[str, str] = {}
) -> None:
    """Make a tensor external. `more` has further `external_data` entries."""
    entries = {**more, "location": location, "offset": str(offset), "length": str(size)}
    tensor.set(onnx.EXTERNAL_DATA, *map(onnx.entry, entries.items()))
    tensor.set(onnx.DATA_LOCATION, 1)


def bring_inline(tensor: Message, values: Span) -> None:
    """Store an external tensor's values in the graph itself."""
    tensor.set(onnx.EXTERNAL_DATA)
    tensor.set(onnx.DATA_LOCATION)
    tensor.set(onnx.RAW_DATA, b"".join(values.blocks()))


def read_graph(file: Span, location: str) -> Message:
    """Read an .onnx file, and leave its inline weights on disk.

    Each weight becomes an external tensor that names its range of the file, under `location`.
    """
    with open_file(file.path) as stream:
        reader = _GraphReader(Reader(stream), file, location)
        model = Message.parse(reader.message("Model", file.offset, file.offset + file.size, 0))
    if not model.all(onnx.MODEL_GRAPH):
        raise WireError("it has no graph")
    return model


class _GraphReader:
    """Copies the messages of one file, and turns each inline weight into a reference."""

    def __init__(self, reader: Reader, file: Span, location: str) -> None:
        self._reader, self._file, self._location = reader, file, location

    def message(self, kind: str, start: int, end: int, depth: int, operator: bytes = b"") -> bytes:
        """The message between two positions, without the values of the weights in it."""
        if depth > MAX_DEPTH:
            raise TooDeepError
        read, most = self._reader.read, _MOST_FIELDS.get(kind)
        fields = list(islice(self._reader.fields(start, end), most))
        if len(fields) == most:
            if kind == "Model":
                raise WireError(f"it has over {most:,} top-level fields")
            return read(start, end)
        if kind == "Tensor":
            return self._tensor(fields) or read(start, end)
        children, ways, pieces = onnx.CHILDREN[kind], _WAYS_TO_WEIGHTS[kind], []
        if kind == "Node":
            operator = b"".join(read(*f[2:]) for f in fields if f[0] == onnx.NODE_OP_TYPE)
        elif kind == "Attribute" and operator == b"Constant":
            ways = (onnx.ATTRIBUTE_TENSOR,)
        for field, at, value, stop in fields:
            if field in ways and stop - value >= _SMALLEST_WEIGHT:
                body = self.message(children[field], value, stop, depth + 1, operator)
                pieces.append(delimited(field, body))
            else:
                pieces.append(read(at, stop))
        return b"".join(pieces)

    def _tensor(self, fields: list[Field]) -> bytes | None:
        values = [field for field in fields if field[0] in _FLAT_VALUES]
        others = [field for field in fields if field[0] not in _FLAT_VALUES]
        if len(values) != 1 or any(field[0] == onnx.EXTERNAL_DATA for field in others):
            return None
        tensor = Message.parse(b"".join(self._reader.read(f[1], f[3]) for f in others), "Tensor")
        start, size = values[0][2], values[0][3] - values[0][2]
        if not is_weight(tensor.number(onnx.DATA_TYPE), size) or size != _size_of(tensor):
            return None
        point_to(tensor, self._location, start - self._file.offset, size)
        return tensor.encode()


def _size_of(tensor: Message) -> int:
    kind = onnx.DATA_TYPES.get(tensor.number(onnx.DATA_TYPE))
    return -(-math.prod(tensor.numbers(onnx.DIMS)) * kind.bits // 8) if kind else 0

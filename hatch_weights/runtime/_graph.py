"""Read a graph without its weights, and say where each of its tensors lies."""

import math
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from ._message import Message
from ._shared import onnx
from ._shared.wire import MAX_DEPTH, Reader, TooDeepError, WireError, tag
from ._store import Span, open_file

_SMALLEST_WEIGHT = 1024
_LONGEST_SHAPE_INPUT = 1 << 16
_MOST_MODEL_FIELDS = 100_000  # Text can parse as tiny fields for gigabytes on end.
# Packed, `float_data` and `double_data` have the same bytes as `raw_data`.
_FLAT_VALUES = onnx.RAW_DATA, tag(4), tag(10)

# The path of the subgraph or function that a tensor is in, the name that nodes use, and the tensor.
Named = tuple[str, str, Message]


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
    return filter(None, map(as_external, message.walk("Tensor", containing)))


def external_initializers(graph: Message) -> list[ExternalTensor]:
    """A graph's own external initializers, without those of its subgraphs or its Constant nodes."""
    return list(filter(None, map(as_external, graph.all(onnx.GRAPH_INITIALIZER))))


def as_external(tensor: Message) -> ExternalTensor | None:
    """Where a tensor's values lie, unless they are in the graph."""
    listed = tensor.raw(onnx.EXTERNAL_DATA)
    if listed and tensor.number(onnx.DATA_LOCATION) == 1:
        entries = dict(map(onnx.read_entry, listed))
        size = int(entries.get("length") or 0) or size_of(tensor) or 0
        offset = int(entries.get("offset") or 0)
        return ExternalTensor(tensor, entries.get("location", ""), offset, size, entries)
    if listed:  # Protobuf could merge these entries into another tensor, where nothing checks them.
        tensor.set(onnx.EXTERNAL_DATA)
    return None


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
    with open_graph(file) as model:
        for _, _, tensor in named_tensors(model, _SMALLEST_WEIGHT):
            data_type = tensor.number(onnx.DATA_TYPE)
            values = None if tensor.raw(onnx.EXTERNAL_DATA) else flat_values(tensor)
            if values and data_type in onnx.DATA_TYPES and is_weight(data_type, values.size):
                for field in filter(tensor.all, _FLAT_VALUES):
                    tensor.set(field)
                point_to(tensor, location, values.start - file.offset, values.size)
        return Message.parse(model.encode())


@contextmanager
def open_graph(file: Span) -> Iterator[Message]:
    """The model in an .onnx file. Only the parts that are looked into are read."""
    with open_file(file.path) as stream:
        model = Message("Model", Reader(stream), file.offset, file.offset + file.size)
        if not model.has_under(_MOST_MODEL_FIELDS):
            raise WireError(f"it has over {_MOST_MODEL_FIELDS:,} top-level fields")
        if not model.all(onnx.MODEL_GRAPH):
            raise WireError("it has no graph")
        yield model


def named_tensors(model: Message, smallest: int = 0) -> Iterator[Named]:
    """The initializers and Constants at any depth, except those with a field for each value.

    Those that take under `smallest` bytes may be skipped.
    """

    def in_graph(graph: Message, scope: str, depth: int) -> Iterator[Named]:
        if depth > MAX_DEPTH:
            raise TooDeepError
        yield from in_nodes(graph.all(onnx.GRAPH_NODE), scope, depth)
        for tensor in graph.all(onnx.GRAPH_INITIALIZER):
            if tensor.size >= smallest and _is_short(tensor):
                yield scope, tensor.text(onnx.TENSOR_NAME), tensor

    def in_nodes(nodes: list[Message], scope: str, depth: int) -> Iterator[Named]:
        for number, node in enumerate(nodes):
            if node.size < smallest:
                continue
            operator = node.text(onnx.NODE_OP_TYPE)
            is_constant = operator == "Constant" and node.text(onnx.NODE_DOMAIN) in ("", "ai.onnx")
            for attribute in filter(_is_short, node.all(onnx.NODE_ATTRIBUTE)):
                name = attribute.text(onnx.ATTRIBUTE_NAME)
                pieces = attribute.all(onnx.ATTRIBUTE_TENSOR)
                if is_constant and name == "value" and pieces and all(map(_is_short, pieces)):
                    for output in node.texts(onnx.NODE_OUTPUT)[:1]:
                        yield scope, output, attribute.merged(onnx.ATTRIBUTE_TENSOR)
                for graph in (each for field in onnx.GRAPH_VALUES for each in attribute.all(field)):
                    label = node.text(onnx.NODE_NAME) or f"{operator}_{number}"
                    yield from in_graph(graph, f"{scope}{label}/{name}/", depth + 1)

    yield from in_graph(model.merged(onnx.MODEL_GRAPH), "", 0)
    for training in model.all(onnx.MODEL_TRAINING):
        for graph in (each for field in onnx.TRAINING_GRAPHS for each in training.all(field)):
            yield from in_graph(graph, "training/", 0)
    for function in model.all(onnx.MODEL_FUNCTION):
        scope = f"{function.text(onnx.FUNCTION_NAME)}/"
        yield from in_nodes(function.all(onnx.FUNCTION_NODE), scope, 0)


def _is_short(message: Message) -> bool:
    """A tensor or an attribute may have a field for each value, and millions are slow to parse."""
    return message.has_under(100)


def flat_values(tensor: Message) -> Message | None:
    """The field with an inline tensor's values, unless they are strings or a list of varints."""
    if (data_type := tensor.number(onnx.DATA_TYPE)) == onnx.STRING:
        return None
    kind, candidates = onnx.DATA_TYPES.get(data_type), tensor.all(onnx.RAW_DATA)[-1:]
    if kind and tag(kind.field) in _FLAT_VALUES:
        candidates += tensor.all(tag(kind.field))
    return next((values for values in candidates if size_of(tensor) in (None, values.size)), None)


def size_of(tensor: Message) -> int | None:
    """The bytes that a tensor's shape and type call for, if the type is known."""
    kind = onnx.DATA_TYPES.get(tensor.number(onnx.DATA_TYPE))
    return kind.size(math.prod(tensor.numbers(onnx.DIMS))) if kind else None

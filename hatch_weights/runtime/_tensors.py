"""A model's tensors: where its graphs say that they lie, and numpy arrays over those bytes."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ._copies import span_of
from ._files import ModelFiles
from ._graph import file_of
from ._shared import onnx
from ._shared.errors import WeightsError, missing_dependency, unknown_name, warn_once
from ._shared.fork import forks_delayed
from ._shared.onnx import DATA_TYPES, DataType
from ._shared.wire import BYTES, MAX_DEPTH, Reader, TooDeepError, tag
from ._store import open_file

if TYPE_CHECKING:
    from numpy.typing import NDArray

_ML_DTYPES = ("bfloat16", "float8")
_PACKED_DIMS, _ATTRIBUTE_GRAPHS, _MODEL_TRAINING = map(tag, (1, 11, 20))
_FLAT_FIELDS = 4, 10  # Packed, `float_data` and `double_data` have the same bytes as `raw_data`.

_Ranges = list[tuple[int, int]]  # The pieces of one message, which protobuf merges.


class Place(NamedTuple):
    """Where one tensor's values lie in a model's files."""

    data_type: int
    shape: list[int]
    file: str
    offset: int
    size: int


def tensor_index(model: ModelFiles) -> dict[str, Place]:
    """The tensors that can be mapped. A name that graphs disagree on is given as `graph/name`."""
    by_name: dict[str, dict[str, Place]] = defaultdict(dict)
    for graph in model.graphs:
        for name, place in model.while_unchanged([graph], partial(_index_of, model, graph)).items():
            by_name[name][graph] = place
    index = {}
    for name, places in by_name.items():
        first = next(iter(places.values()))
        if all(place == first for place in places.values()):
            index[name] = first
        else:
            index.update((f"{graph}/{name}", place) for graph, place in places.items())
    return index


def _index_of(model: ModelFiles, graph: str) -> dict[str, Place]:
    """A name that one graph repeats gets the path of its subgraph, and failing that a number."""
    file = span_of(model, graph)
    try:
        with open_file(file.path) as stream:
            finder = _TensorFinder(Reader(stream), graph, file.offset)
            found = list(finder.in_model([(file.offset, file.offset + file.size)]))
    except ValueError as error:
        raise WeightsError(f"{model.where(graph)} is damaged ({error}). {model.remedy}") from None
    uses, taken, index = Counter(name for _, name, _ in found), Counter[str](), {}
    for scope, plain_name, place in sorted(found, key=lambda each: bool(each[0])):
        name = scope + plain_name if uses[plain_name] > 1 else plain_name
        while taken[name]:
            taken[name] += 1
            name = f"{name}#{taken[name]}"
        taken[name] = 1
        if place:
            index[name] = place
    return index


_Found = Iterator[tuple[str, str, Place | None]]  # A scope, a name, and the place if it has one.


class _TensorFinder(NamedTuple):
    """Walks a graph's file to its initializers and Constants, and reads none of their values."""

    reader: Reader
    graph: str
    start: int  # Of the graph in its file, which may be an archive.

    def in_model(self, message: _Ranges) -> _Found:
        model = self._parts(message)
        yield from self._in_graph(model[onnx.MODEL_GRAPH], "", 0)
        for training in (self._parts([each]) for each in model[_MODEL_TRAINING]):
            for number in (1, 2):  # `initialization` and `algorithm`.
                yield from self._in_graph(training[tag(number)], "training/", 0)
        for function in (self._parts([each]) for each in model[onnx.MODEL_FUNCTION]):
            scope = f"{self._text(function[onnx.FUNCTION_NAME])}/"
            yield from self._in_nodes(function[onnx.FUNCTION_NODE], scope, 0)

    def _in_graph(self, message: _Ranges, scope: str, depth: int) -> _Found:
        if depth > MAX_DEPTH:
            raise TooDeepError
        graph = self._parts(message)
        yield from self._in_nodes(graph[onnx.GRAPH_NODE], scope, depth)
        for tensor in (self._parts([each]) for each in graph[onnx.GRAPH_INITIALIZER]):
            yield scope, self._text(tensor[onnx.TENSOR_NAME]), self._place(tensor)

    def _in_nodes(self, nodes: _Ranges, scope: str, depth: int) -> _Found:
        for number, node in enumerate(self._parts([each]) for each in nodes):
            operator, outputs = self._text(node[onnx.NODE_OP_TYPE]), node[onnx.NODE_OUTPUT]
            is_onnx = self._text(node[onnx.NODE_DOMAIN]) in ("", "ai.onnx")
            for attribute in (self._parts([each]) for each in node[onnx.NODE_ATTRIBUTE]):
                name = self._text(attribute[onnx.ATTRIBUTE_NAME])
                value = attribute[onnx.ATTRIBUTE_TENSOR]
                if (operator, name) == ("Constant", "value") and is_onnx and value and outputs:
                    yield scope, self._text(outputs[:1]), self._place(self._parts(value))
                listed = ([each] for each in attribute[_ATTRIBUTE_GRAPHS])
                for graph in filter(None, (attribute[onnx.ATTRIBUTE_GRAPH], *listed)):
                    label = self._text(node[onnx.NODE_NAME]) or f"{operator}_{number}"
                    yield from self._in_graph(graph, f"{scope}{label}/{name}/", depth + 1)

    def _place(self, tensor: dict[int, _Ranges]) -> Place | None:
        """None for strings, and for numbers that are stored as a list of varints."""
        data_type = self._number(tensor[onnx.DATA_TYPE])
        dimensions = sorted(tensor[onnx.DIMS] + tensor[_PACKED_DIMS])
        shape = [size for each in dimensions for size in onnx.int64s(self.reader.read(*each))]
        kind = DATA_TYPES.get(data_type)
        size = -(-math.prod(shape) * kind.bits // 8) if kind else None
        if self._number(tensor[onnx.DATA_LOCATION]) == 1:
            entries = dict(onnx.read_entry(self.reader, *e) for e in tensor[onnx.EXTERNAL_DATA])
            file = file_of(self.graph, entries.get("location", ""))
            size = int(entries.get("length") or 0) if size is None else size
            return Place(data_type, shape, file, int(entries.get("offset") or 0), size)
        if size == 0:
            return Place(data_type, shape, self.graph, 0, 0)
        typed = tensor[tag(kind.field)] if kind and kind.field in _FLAT_FIELDS else []
        for start, end in tensor[onnx.RAW_DATA][-1:] + typed:
            if data_type != onnx.STRING and size in (None, end - start):
                return Place(data_type, shape, self.graph, start - self.start, end - start)
        return None

    def _parts(self, message: _Ranges) -> dict[int, _Ranges]:
        """The values of a message's fields, by tag, without the items of long unpacked lists."""
        fields: dict[int, _Ranges] = defaultdict(list)
        for piece in message:
            for field, _, start, end in self.reader.fields(*piece):
                if field & 7 == BYTES or field in (onnx.DIMS, onnx.DATA_TYPE, onnx.DATA_LOCATION):
                    fields[field].append((start, end))
        return fields

    def _text(self, values: _Ranges) -> str:
        return self.reader.text(*values[-1]) if values else ""

    def _number(self, values: _Ranges) -> int:
        return self.reader.number(*values[-1]) if values else 0


class Tensors(Mapping[str, "NDArray[Any]"]):
    """The mapping behind `Model.tensors`. `view` maps one of the model's files."""

    def __init__(self, model: ModelFiles, view: Callable[[str], memoryview]) -> None:
        self._model = model.name
        self._index = tensor_index(model)
        self._graphs, self._view = model.graphs, view

    def __getitem__(self, name: str) -> NDArray[Any]:
        if not (place := self._find(name)):
            raise unknown_name("tensor", name, self._index, f"Model {self._model!r}")
        try:
            with forks_delayed():
                import numpy
        except ImportError as error:
            raise missing_dependency("numpy", "Reading a tensor", error) from None
        values, kind = self._values(place), DATA_TYPES.get(place.data_type)
        if kind is None or kind.bits < 8:  # numpy cannot address less than a byte.
            return numpy.frombuffer(values, numpy.uint8)
        dtype = numpy.dtype(_scalar_type(kind))
        if not numpy.little_endian:
            dtype = dtype.newbyteorder("<")
        return numpy.frombuffer(values, dtype).reshape(place.shape)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._find(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._index)

    def __len__(self) -> int:
        return len(self._index)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors of {self._model!r}>"

    def _values(self, place: Place) -> memoryview:
        return self._view(place.file)[place.offset : place.offset + place.size]

    def _find(self, name: str) -> Place | None:
        """Graphs may each store a tensor that a build would have stored once, under one name."""
        if name in self._index:
            return self._index[name]
        places = list(filter(None, (self._index.get(f"{graph}/{name}") for graph in self._graphs)))
        if len(places) > 1 and all(
            (each.data_type, each.shape) == (places[0].data_type, places[0].shape)
            and self._values(each) == self._values(places[0])
            for each in places[1:]
        ):
            return places[0]
        return None


def _scalar_type(kind: DataType) -> Any:
    if not kind.name.startswith(_ML_DTYPES):
        return kind.name
    try:
        with forks_delayed():
            import ml_dtypes  # type: ignore[import-not-found, unused-ignore]

        return getattr(ml_dtypes, kind.name)
    except (ImportError, AttributeError):
        warn_once(
            f"{kind.name} tensors are given as their bits (uint{kind.bits}). "
            "Run `pip install --upgrade ml_dtypes` to get their values.",
        )
        return f"uint{kind.bits}"

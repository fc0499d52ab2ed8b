"""A model's tensors: where its graphs say that they lie, and numpy arrays over those bytes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ._copies import span_of
from ._files import ModelFiles
from ._graph import as_external, file_of, flat_values, named_tensors, open_graph, size_of
from ._message import Message
from ._shared import onnx
from ._shared.errors import WeightsError, missing_dependency, unknown_name, warn_once
from ._shared.fork import forks_delayed
from ._shared.onnx import DATA_TYPES, DataType

if TYPE_CHECKING:
    from numpy.typing import NDArray

_ML_DTYPES = ("bfloat16", "float8")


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
        with open_graph(file) as parsed:
            found = [
                (scope, name, _place(tensor, graph, file.offset))
                for scope, name, tensor in named_tensors(parsed)
            ]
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


def _place(tensor: Message, graph: str, start: int) -> Place | None:
    """`start` is where the graph begins in its file, which may be an archive."""
    place = partial(Place, tensor.number(onnx.DATA_TYPE), tensor.numbers(onnx.DIMS))
    if (size := size_of(tensor)) == 0:
        return place(graph, 0, 0)
    if external := as_external(tensor):
        return place(file_of(graph, external.location), external.offset, size or external.size)
    values = flat_values(tensor)
    return place(graph, values.start - start, values.size) if values else None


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

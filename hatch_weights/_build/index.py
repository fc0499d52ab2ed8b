"""Build the manifest's tensor index: the shipped file and the offset of each tensor."""

from __future__ import annotations

import bisect
import posixpath
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from .._content import Content, Extent, size_of
from .._convert.structure import Reference, ScannedModel, Tensor
from ..runtime._shared.manifest import TensorEntry


def tensor_index(
    graphs: Mapping[str, ScannedModel],
    files: Mapping[str, Content],
    data: Sequence[str],
    places: Mapping[Tensor, Reference],
) -> list[TensorEntry]:
    """List the file and offset of every tensor that the loader can map.

    `files` has the graphs as they ship, and `places` says where tensors lie in the `data` files.
    A name that stands for different tensors in several graphs is given as `graph/name`.
    """
    numbers = {name: number for number, name in enumerate([*graphs, *data])}
    by_name: dict[str, dict[str, TensorEntry]] = defaultdict(dict)
    for graph, model in graphs.items():
        in_graph = _GraphOffsets(model, files[graph])
        for tensor, name in _names(model).items():
            if place := places.get(tensor):
                file, offset = (
                    posixpath.join(posixpath.dirname(graph), place.location),
                    place.offset,
                )
            elif isinstance(tensor.values, Extent):
                file, offset = graph, in_graph.of(tensor.values)
            else:
                continue  # Strings and varint-encoded integers cannot be mapped.
            shape = list(tensor.dims)
            entry = TensorEntry(name, tensor.data_type, shape, numbers[file], offset, tensor.size)
            by_name[name][graph] = entry
    entries = []
    for name, uses in by_name.items():
        first = next(iter(uses.values()))
        if all(entry == first for entry in uses.values()):
            entries.append(first)
        else:
            entries += [entry._replace(name=f"{graph}/{name}") for graph, entry in uses.items()]
    return entries


def _names(model: ScannedModel) -> dict[Tensor, str]:
    """Give each tensor a unique name. A repeated name in a subgraph gets the subgraph's path."""
    paths = {tensor: tensor.graph.path for tensor in model.tensors if tensor.graph}
    uses = Counter(tensor.name for tensor in paths)
    names: dict[Tensor, str] = {}
    taken: Counter[str] = Counter()
    for tensor in sorted(paths, key=lambda tensor: bool(paths[tensor])):  # The main graph's first.
        name = tensor.name if uses[tensor.name] == 1 else paths[tensor] + tensor.name
        while taken[name]:
            taken[name] += 1
            name = f"{name}#{taken[name]}"
        taken[name] = 1
        names[tensor] = name
    return names


class _GraphOffsets:
    """Translates the position of an inline tensor in the source to its position in the output."""

    def __init__(self, model: ScannedModel, graph: Content) -> None:
        self._whole: dict[Extent, int] = {}  # For values that were brought in from a data file.
        self._shifts: list[tuple[int, int]] = []
        position = 0
        for piece in graph.pieces:
            if isinstance(piece, Extent) and piece.blob is model.file:
                self._shifts.append((piece.offset, position - piece.offset))
            if isinstance(piece, Extent):
                self._whole[piece] = position
            position += size_of(piece)
        self._shifts.sort()

    def of(self, values: Extent) -> int:
        if not values.size or values in self._whole:
            return self._whole.get(values, 0)
        index = bisect.bisect_right(self._shifts, values.offset, key=lambda shift: shift[0])
        return values.offset + self._shifts[index - 1][1]

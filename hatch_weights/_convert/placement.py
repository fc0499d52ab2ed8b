"""Decide which tensors stay in the graph, and account for every byte of a model."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from .._config.alignment import PAGE
from .._content import Extent
from .shapes import ShapeInputs
from .structure import Graph, Reference, ScannedModel, Tensor

# Why bytes stay in the graph, in the words that reports use.
SMALL = "tensors under min-tensor-size"
SHAPE = "tensors that shape inference reads"
STRINGS = "string tensors"
SPARSE = "sparse tensors"
TRAINING = "training_info"
FUNCTION_DEFAULT = "default attributes of functions"
FUNCTION_INITIALIZER = "initializers inside functions"
UNKNOWN_LAYOUT = "tensors in segments or of an unknown type"
# onnxruntime refuses to read these from a hard-linked data file, and uv installs by hard link.
NESTED = "tensors in subgraphs of a model with keep-path"
STRUCTURE = "nodes, names and metadata"
MOVABLE = "weights that could be external"


def attributes_of(op_type: str) -> str:
    """The reason that is reported for values in the attributes of one operator."""
    return f"attributes of {op_type} nodes"


class Placement:
    """Decides for each tensor of a model whether it has to stay in the graph."""

    def __init__(
        self, model: ScannedModel, min_tensor_size: int, *, nested_inline: bool = False
    ) -> None:
        self._nested_inline = nested_inline
        self._shape_inputs = ShapeInputs(model)
        self._min_size = max(min_tensor_size, 1)  # An empty tensor has nothing to move.

    def reason_for(
        self, graph: Graph | None, name: str, data_type: int, dims: tuple[int, ...], size: int
    ) -> str | None:
        """Why a tensor stays inline because of its size or its use, or None if it can move."""
        if size < self._min_size:
            return SMALL
        if graph and self._shape_inputs.reads(graph, name, data_type, dims, size):
            return SHAPE
        return None

    def reason(self, tensor: Tensor) -> str | None:
        """Why a scanned tensor stays inline, or None if it can move to a data file."""
        if self._nested_inline and tensor.is_nested:
            return tensor.inline_reason or NESTED
        return tensor.inline_reason or self.reason_for(
            tensor.graph, tensor.name, tensor.data_type, tensor.dims, tensor.size
        )


def inline_bytes(model: ScannedModel, inline: Mapping[Tensor, str]) -> Counter[str]:
    """The bytes of values in a graph that holds these tensors, by reason."""
    sizes = Counter(model.attribute_bytes)
    for tensor, reason in inline.items():
        sizes[reason] += tensor.size if isinstance(tensor.values, Extent) else tensor.size_in_graph
    return sizes


def bytes_by_reason(values: Counter[str], graph_size: int) -> dict[str, int]:
    """All the bytes of a graph by reason, most first."""
    structure = Counter({STRUCTURE: graph_size - values.total()})
    return dict((values + structure).most_common())


@dataclass(frozen=True)
class ByteBreakdown:
    """How the bytes of a model on disk divide into external, padding and inline."""

    external_bytes: int
    padding_bytes: int  # Whatever is in a data file and belongs to no tensor.
    inline_reasons: dict[str, int]
    inline: dict[Tensor, str]


def byte_breakdown(model: ScannedModel, min_tensor_size: int) -> ByteBreakdown:
    """Count a model's external, padding and inline bytes, as it is now on disk."""
    placement = Placement(model, min_tensor_size)
    inline = {}
    ranges = defaultdict(list)
    for tensor in model.tensors:
        if place := tensor.reference:
            ranges[model.data_files[place.location]].append((place.offset, tensor.size))
        else:
            inline[tensor] = placement.reason(tensor) or MOVABLE
    external = sum(map(_bytes_covered, ranges.values()))
    why = bytes_by_reason(inline_bytes(model, inline), model.file.size)
    return ByteBreakdown(external, model.size - model.file.size - external, why, inline)


def misaligned_tensors(places: Mapping[Tensor, Reference], alignment: int = PAGE) -> list[Tensor]:
    """The external tensors that do not start at a multiple of `alignment`."""
    return [tensor for tensor, place in places.items() if tensor.size and place.offset % alignment]


def _bytes_covered(ranges: list[tuple[int, int]]) -> int:
    total = reached = 0
    for offset, size in sorted(ranges):
        total += max(offset + size - max(offset, reached), 0)
        reached = max(reached, offset + size)
    return total

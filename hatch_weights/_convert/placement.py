"""Decide which tensors stay in the graph, and account for every byte of a model."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from .._archive.content import Extent
from .._config.alignment import PAGE
from ..runtime._shared.onnx import INT32, INT64
from .structure import Graph, Node, Reference, ScannedModel, Tensor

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


_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_SECOND_INPUT = """
    AffineGrid CenterCropPad Expand Reshape Split SplitToSequence Squeeze TopK Unsqueeze Upsample
    DequantizeBFP ExpandDims GreedySearch Sampling
"""
_READ_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(_SECOND_INPUT.split(), (1,)),
    **{f"Reduce{kind}": (1,) for kind in _REDUCTIONS.split()},
    **dict.fromkeys(["BlackmanWindow", "HammingWindow", "HannWindow", "ConstantOfShape"], (0,)),
    **dict.fromkeys(["Col2Im", "DFT", "Tile"], (1, 2)),
    **dict.fromkeys(["MelWeightMatrix", "OneHot"], (0, 1)),
    **dict.fromkeys(["Pad", "STFT"], (1, 3)),
    **dict.fromkeys(["DynamicSlice", "Resize"], (1, 2, 3)),
    **dict.fromkeys(["ConvTransposeWithDynamicPads", "MatMulFpQ4"], (2,)),
    "If": (0,),  # Not inference, but folding a constant condition cannot read a data file either.
    "Range": (0, 1, 2),
    "Slice": (1, 2, 3, 4),
}
# onnxruntime adds contrib operators in every release, and what their inference reads is a
# length, an axis or a shape. So every short integer input of theirs counts, listed or not.
_CONTRIB_DOMAINS = ("com.microsoft", "com.ms.")

# An optimizer may drop these as no-ops, or compute through them. No input outgrows the output.
_PASS_ALL = {"Add", "Concat", "Div", "Mul", "Sub"}
_PASS_FIRST = {
    *("Cast", "CastLike", "Dropout", "Expand", "Flatten", "Identity"),
    *("Reshape", "Squeeze", "Transpose", "Unsqueeze"),
}
# These take a few values from what may be a large table, which can stay external.
_SELECT = {"Gather", "Slice", "Split"}
_SHORT = 1024
# onnxruntime merges equal constants of up to this many elements, and may keep the external one.
_MERGED_ELEMENTS = 8

# When inference reads a value: only if it is a short list of integers, or always.
_IF_SHORT, _ALWAYS = 1, 2
_Value = tuple[Graph, str]
_PendingValue = tuple[Graph, str, int]


class ShapeInputs:
    """The tensors of a model that shape inference may read.

    Shape inference cannot read a data file, so onnxruntime refuses a model in which such a value is
    external. Inference runs again after each optimization, so a value also counts if an optimizer
    could connect it to such an input.
    """

    def __init__(self, model: ScannedModel) -> None:
        self._functions = model.functions
        self._producers: dict[Graph, dict[str, Node | None]] = {}
        self._callers: dict[Graph, list[tuple[Graph, Node]]] = defaultdict(list)
        self._levels: dict[_Value, int] = {}
        for graph in model.graphs:
            names = self._producers[graph] = dict.fromkeys(graph.inputs)
            for node in graph.nodes:
                names.update(dict.fromkeys(node.outputs, node))
                for body in self._bodies(node):
                    self._callers[body].append((graph, node))
        for tensor in model.tensors:
            if tensor.graph:
                self._producers[tensor.graph].setdefault(tensor.name, None)
        pending = [
            value for g in model.graphs for node in g.nodes for value in self._inputs_read(g, node)
        ]
        while pending:
            pending.extend(self._follow(*pending.pop()))
        self._merged_kinds = {
            (tensor.data_type, tensor.dims)
            for tensor in model.tensors
            if tensor.graph
            and self._reads_itself(tensor.graph, tensor.name, tensor.data_type, tensor.size)
        }
        # write_model asks about tensors one at a time, before the kinds of the others are known.
        self._awaits_tensors = any(name not in self._producers[g] for g, name in self._levels)

    def reads(
        self, graph: Graph, name: str, data_type: int, dims: tuple[int, ...], size: int
    ) -> bool:
        """Whether inference may read this tensor, or a small one that it may be merged with."""
        may_be_merged = self._awaits_tensors or (data_type, dims) in self._merged_kinds
        if may_be_merged and math.prod(dims) <= _MERGED_ELEMENTS:
            return True
        return self._reads_itself(graph, name, data_type, size)

    def _reads_itself(self, graph: Graph, name: str, data_type: int, size: int) -> bool:
        level = self._levels.get((graph, name))
        is_short = data_type in (INT32, INT64) and size < _SHORT
        return level == _ALWAYS or (level == _IF_SHORT and is_short)

    def _function(self, node: Node) -> Graph | None:
        return self._functions.get((node.domain, node.op_type, node.overload))

    def _bodies(self, node: Node) -> list[Graph]:
        function = self._function(node)
        return [*node.subgraphs, function] if function else node.subgraphs

    def _inputs_read(self, graph: Graph, node: Node) -> Iterator[_PendingValue]:
        if node.domain and self._function(node):
            return
        for index in _READ_INPUTS.get(node.op_type, ()):
            yield from ((graph, name, _ALWAYS) for name in node.inputs[index : index + 1])
        if node.domain.startswith(_CONTRIB_DOMAINS):
            yield from ((graph, name, _IF_SHORT) for name in node.inputs)

    def _follow(self, graph: Graph, name: str, level: int) -> Iterator[_PendingValue]:
        """Mark a value as read, and yield the values that it comes from."""
        while graph.parent and name not in self._producers[graph]:
            graph = graph.parent
        if not name or self._levels.get((graph, name), 0) >= level:
            return
        self._levels[graph, name] = level
        if node := self._producers[graph].get(name):
            yield from self._through(graph, node, name, level)
        elif name in graph.inputs:
            for outer, caller in self._callers[graph]:
                index = graph.inputs.index(name)
                if caller.op_type == "Scan":  # Scan-8 has one more input than its body, in front.
                    index += max(len(caller.inputs) - len(graph.inputs), 0)
                yield from ((outer, given, level) for given in caller.inputs[index : index + 1])

    def _through(
        self, graph: Graph, node: Node, output: str, level: int
    ) -> Iterator[_PendingValue]:
        if node.op_type == "If" or self._function(node):  # Both can be inlined.
            index = node.outputs.index(output)
            for body in self._bodies(node):
                yield from ((body, name, level) for name in body.outputs[index : index + 1])
        elif node.op_type in _PASS_ALL:
            yield from ((graph, name, level) for name in node.inputs)
        elif node.op_type in _PASS_FIRST:
            yield from ((graph, name, level) for name in node.inputs[:1])
        elif node.op_type in _SELECT:
            yield from ((graph, name, _IF_SHORT) for name in node.inputs)

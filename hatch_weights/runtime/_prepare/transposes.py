"""Keep transposed weights, such as a decoder's tied embedding, out of memory and of the cache.

onnxruntime turns `MatMul(x, Transpose(w))` into a MatMul of a new weight, and holds all such
weights in memory at once. So that step is done here first, on disk, and the optimizer sees the
graph that it would have made itself. Afterwards each matrix product is told to read `w` transposed.
It packs `w` to the very same bytes, so the answers keep every bit, and the copy can go.
"""

from collections.abc import Callable, Iterator

from .._graph import ExternalTensor, external_initializers, point_to
from .._message import Message
from .._names import Use, uses_by_name, value_names
from .._shared import onnx
from .._shared.disk import BLOCK
from .._shared.wire import encode_fields
from .._store import Span, open_file
from .datafile import ContentIndex, DataFile
from .packing import PRODUCTS, SMALL
from .runner import require_memory

_CONTRIB = "com.microsoft"


class Transposes:
    """The transposed copies of one graph's weights: `fold` makes them, `unfold` drops them."""

    def __init__(self, scratch: DataFile) -> None:
        self._scratch = scratch
        self._copies: dict[tuple[Span, int], Span] = {}  # By the original and its row count.
        self._originals = ContentIndex[tuple[Span, int]]()  # The other way round.

    def fold(self, model: Message, span_of: Callable[[ExternalTensor], Span]) -> None:
        """Replace each Transpose that leads from a weight to a MatMul with a weight on disk."""
        # Before IR 4, a new initializer would have to be an input too.
        if model.number(onnx.MODEL_IR_VERSION) < 4 or not model.contains(b"Transpose"):
            return
        uses = {graph: uses_by_name(graph) for graph in model.main_graph().graphs()}
        owners = {node: graph for graph in uses for node in graph.all(onnx.GRAPH_NODE)}
        folded = {}
        for graph in uses:
            for weight in _large_matrices(graph):
                for use in filter(_swaps_two_axes, uses[graph][weight.name]):
                    result = use.reader.text(onnx.NODE_OUTPUT)
                    readers = uses[owners[use.reader]][result]
                    if all(u.operator == "MatMul" and u.position == 1 for u in readers):
                        folded[use.reader] = self._copy(weight, span_of(weight), result)
        for graph in uses:
            nodes = [node for node in graph.all(onnx.GRAPH_NODE) if node in folded]
            graph.remove(onnx.GRAPH_NODE, nodes)
            graph.add(onnx.GRAPH_INITIALIZER, *(folded[node] for node in nodes))

    def unfold(self, model: Message, spans: dict[Message, Span]) -> None:
        """Point the weights that `fold` made back at their originals, where the readers allow."""
        if not self._copies:
            return
        main = model.main_graph()
        uses, restored = uses_by_name(main), set()
        for weight in _large_matrices(main):
            columns, rows = weight.shape
            original, its_rows = self._originals.find(spans[weight.message]) or (None, None)
            if original and its_rows == rows and all(map(_can_read_transposed, uses[weight.name])):
                spans[weight.message] = original
                weight.message.set(onnx.DIMS, rows, columns)
                restored.add(weight.name)
                for use in uses[weight.name]:
                    _read_transposed(use.reader)
        for graph in main.graphs():  # These state the shape of the copy.
            stale = (
                v for v in graph.all(onnx.GRAPH_VALUE_INFO) if v.text(onnx.VALUE_NAME) in restored
            )
            graph.remove(onnx.GRAPH_VALUE_INFO, stale)
        if _CONTRIB not in (each.text(onnx.OPSET_DOMAIN) for each in model.all(onnx.MODEL_OPSET)):
            model.add(onnx.MODEL_OPSET, onnx.opset(_CONTRIB, 1))

    def _copy(self, weight: ExternalTensor, span: Span, name: str) -> Message:
        """A tensor that is the weight's transpose."""
        rows, columns = weight.shape
        if (span, rows) not in self._copies:
            copy = self._copies[span, rows] = self._scratch.append(_transposed(span, rows))
            self._originals.add(copy, (span, rows))
        shape = (onnx.DIMS, columns), (onnx.DIMS, rows)
        fields = encode_fields(*shape, (onnx.DATA_TYPE, onnx.FLOAT), (onnx.TENSOR_NAME, name))
        tensor = Message.parse(fields, "Tensor")
        point_to(tensor, self._scratch.path.name, *self._copies[span, rows][1:])
        return tensor


def _large_matrices(graph: Message) -> list[ExternalTensor]:
    """An initializer that is also an input is no constant, since a run may replace it."""
    inputs = set(value_names(graph, onnx.GRAPH_INPUT))
    return [
        tensor
        for tensor in external_initializers(graph)
        if tensor.size >= SMALL and tensor.data_type == onnx.FLOAT and len(tensor.shape) == 2
        if tensor.name not in inputs
    ]


def _transposed(span: Span, rows: int) -> Iterator[bytes]:
    import numpy

    require_memory(span.size)  # No more than a session takes to pack this weight.
    with open_file(span.path) as file:
        matrix = numpy.fromfile(file, "<u4", span.size // 4, offset=span.offset).reshape(rows, -1)
    step = max(BLOCK // (4 * rows), 16)
    for start in range(0, matrix.shape[1], step):
        yield matrix[:, start : start + step].copy().T.tobytes()


def _swaps_two_axes(use: Use) -> bool:
    if use.operator != "Transpose" or use.reader.text(onnx.NODE_DOMAIN):
        return False
    order = use.reader.attributes().get("perm")
    return order is None or order.numbers(onnx.ATTRIBUTE_INTS) == [1, 0]


def _can_read_transposed(use: Use) -> bool:
    is_built_in = use.operator in PRODUCTS and use.reader.text(onnx.NODE_DOMAIN) in ("", _CONTRIB)
    # A product that does not pack its weight rounds differently when it reads it transposed.
    return is_built_in and use.position == 1 and use.depth <= onnx.PACKING_REACH


def _read_transposed(node: Message) -> None:
    if node.text(onnx.NODE_OP_TYPE) == "MatMul":
        node.set(onnx.NODE_OP_TYPE, "FusedMatMul")
        node.set(onnx.NODE_DOMAIN, _CONTRIB)
    before = node.attributes().get("transB")
    node.remove(onnx.NODE_ATTRIBUTE, [before] if before else [])
    value = onnx.ATTRIBUTE_INT, int(not (before and before.number(onnx.ATTRIBUTE_INT)))
    attribute = encode_fields((onnx.ATTRIBUTE_NAME, "transB"), value, (onnx.ATTRIBUTE_TYPE, 2))
    node.add(onnx.NODE_ATTRIBUTE, attribute)

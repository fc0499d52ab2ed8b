"""What a graph's content means for the way to open it."""

from functools import partial

from ._files import ModelFiles
from ._graph import read_graph
from ._message import Message
from ._names import naming_fault
from ._shared import onnx
from ._shared.wire import Reader

_WIDE_TYPES = {0, 1, 6, 7, 8, 9, 11}  # Unstated, float32, int32, int64, text, bool and float64.
_BUILT_IN_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc")


def why_not_mapped(model: ModelFiles, graph: str) -> str | None:
    """Why `plain` is the better fallback, unless `mapped` differs by float32 rounding alone.

    Without packing, quantized weights get other kernels. And wherever a value is quantized or cut
    to 16 bits, a difference in its last digit can grow to a whole step.
    """
    parsed = _structure(model, graph)
    operators = (node.text(onnx.NODE_OP_TYPE) for node in parsed.walk("Node", b"Quantize"))
    if any("Quantize" in name for name in operators) or not number_types(parsed) <= _WIDE_TYPES:
        return "its quantized or 16-bit values would give other answers"
    return "its answers could change" if naming_fault(parsed.main_graph()) else None


def number_types(model: Message) -> set[int]:
    """The data types of a model's tensors, of its inputs, and of what it casts to."""
    tensors = model.walk("Tensor", b"\x10")  # The tag of `data_type`.
    casts = (node.attributes().get("to") for node in model.walk("Node", b"Cast"))
    inputs = (t for v in model.main_graph().all(onnx.GRAPH_INPUT) for t in v.all(onnx.VALUE_TYPE))
    return {
        *(tensor.number(onnx.DATA_TYPE) for tensor in tensors),
        *(to.number(onnx.ATTRIBUTE_INT) for to in casts if to),
        *(each.number(onnx.ELEMENT_TYPE) for t in inputs for each in t.all(onnx.TYPE_TENSOR)),
    }


def foreign_operators(model: ModelFiles) -> list[tuple[str, str]]:
    """The domain and name of each operator that a caller's custom operators may stand for."""
    found = set()
    for graph in model.graphs:
        if domains := model.while_unchanged([graph], partial(_foreign_domains, model, graph)):
            encoded = (domain.encode("utf-8", "surrogateescape") for domain in domains)
            for node in _structure(model, graph).walk("Node", *encoded):
                if (domain := node.text(onnx.NODE_DOMAIN)) in domains:
                    found.add((domain, node.text(onnx.NODE_OP_TYPE)))
    return sorted(found)


def _structure(model: ModelFiles, graph: str) -> Message:
    """The graph without its weights. A compressed member of an archive can only be read whole."""
    if span := model.span(graph):
        return model.while_unchanged([graph], lambda: read_graph(span, graph))
    return Message.parse(model.read(graph))


def _foreign_domains(model: ModelFiles, graph: str) -> set[str]:
    """Most graphs import none, which their few top-level fields show without reading the rest."""
    with model.open(graph) as stream:
        opsets = Message("Model", Reader(stream), 0, model.files[graph]).all(onnx.MODEL_OPSET)
        return {each.text(onnx.OPSET_DOMAIN) for each in opsets}.difference(_BUILT_IN_DOMAINS)

"""What a graph's content means for the way to open it."""

from __future__ import annotations

from ._files import ModelFiles
from ._graph import read_graph
from ._message import Message
from ._names import naming_fault
from ._shared import onnx
from ._shared.wire import Reader, tag

_BUILT_IN_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc")


def why_not_mapped(model: ModelFiles, graph: str) -> str | None:
    """Why `plain` is the better fallback for this graph, if it is."""
    parsed = _structure(model, graph)
    has_narrow_tensors = any(
        kind.bits < 8 for t in model.tensor_index() if (kind := onnx.DATA_TYPES.get(t.data_type))
    )
    # Where only the weights are quantized, the optimizer fuses them into MatMulNBits too. With
    # prepacking off, that operator unpacks its weights at every run.
    is_weight_only = parsed.contains(b"DequantizeLinear") and not parsed.contains(b"QuantizeLinear")
    if has_narrow_tensors or is_weight_only or parsed.contains(b"MatMulNBits"):
        return "its quantized weights would be unpacked at every run"
    return "its answers could change" if naming_fault(parsed.main_graph()) else None


def foreign_operators(model: ModelFiles) -> list[tuple[str, str]]:
    """The domain and name of each operator that a caller's custom operators may stand for."""
    found = set()
    for graph in model.graphs:
        if domains := _foreign_domains(model, graph):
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

    def read() -> set[str]:
        domains = set()
        with model.open(graph) as stream:
            reader = Reader(stream)
            for field, _, start, end in reader.fields(0, model.files[graph]):
                if field == onnx.MODEL_OPSET:
                    parts = reader.fields(start, end)
                    domains |= {reader.text(at, stop) for t, _, at, stop in parts if t == tag(1)}
        return domains.difference(_BUILT_IN_DOMAINS)

    return model.while_unchanged([graph], read)

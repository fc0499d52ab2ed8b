"""The smallest models that show what some SessionOptions do, encoded without onnx."""

from __future__ import annotations

from collections.abc import Sequence

from .._shared.onnx import FLOAT
from .._shared.wire import VARINT, delimited, tag, varint


def probe_model(dimensions: Sequence[Sequence[str]] = ()) -> bytes:
    """A model of one Identity node, whose input has the given open dimensions."""
    return _model([_texts((1, "x"), (2, "y"), (4, "Identity"))], dimensions)


def operator_probe(domain: str, name: str) -> bytes:
    """A model that never loads, and whose error names the operator unless that is registered."""
    # The second node is unknown, so that no kernel is ever made for the first one's wrong inputs.
    first = _texts((2, "z"), (4, name), (7, domain))
    second = _texts((1, "z"), (2, "y"), (4, "HatchWeightsProbe"), (7, domain))
    return _model([first, second], ()) + delimited(tag(8), _texts((1, domain)) + _number(2, 1000))


def _model(nodes: list[bytes], dimensions: Sequence[Sequence[str]]) -> bytes:
    shape = b"".join(delimited(tag(1), _texts((2, name), (3, kind))) for name, kind in dimensions)
    tensor_type = delimited(tag(1), _number(1, FLOAT) + delimited(tag(2), shape))
    graph = (
        b"".join(delimited(tag(1), node) for node in nodes)
        + _texts((2, "probe"))
        + delimited(tag(11), _texts((1, "x")) + delimited(tag(2), tensor_type))
        + delimited(tag(12), _texts((1, "y")))
    )
    return _number(1, 7) + delimited(tag(7), graph) + delimited(tag(8), _number(2, 13))


def _texts(*fields: tuple[int, str]) -> bytes:
    encoded = ((number, text.encode("utf-8", "surrogateescape")) for number, text in fields)
    return b"".join(delimited(tag(number), text) for number, text in encoded if text)


def _number(field: int, value: int) -> bytes:
    return varint(tag(field, VARINT)) + varint(value)

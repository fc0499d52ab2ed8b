"""The smallest model that shows what some SessionOptions do, encoded without onnx."""

from __future__ import annotations

from collections.abc import Sequence

from .._shared.onnx import FLOAT
from .._shared.wire import VARINT, delimited, tag, varint


def probe_model(dimensions: Sequence[Sequence[str]]) -> bytes:
    """A model of one Identity node, whose input has the given open dimensions."""

    def texts(*fields: tuple[int, str]) -> bytes:
        return b"".join(
            delimited(tag(number), text.encode("utf-8", "surrogateescape"))
            for number, text in fields
            if text
        )

    def number(field: int, value: int) -> bytes:
        return varint(tag(field, VARINT)) + varint(value)

    shape = b"".join(delimited(tag(1), texts((2, name), (3, kind))) for name, kind in dimensions)
    tensor_type = delimited(tag(1), number(1, FLOAT) + delimited(tag(2), shape))
    graph = (
        delimited(tag(1), texts((1, "x"), (2, "y"), (4, "Identity")))
        + texts((2, "probe"))
        + delimited(tag(11), texts((1, "x")) + delimited(tag(2), tensor_type))
        + delimited(tag(12), texts((1, "y")))
    )
    return number(1, 7) + delimited(tag(7), graph) + delimited(tag(8), number(2, 13))

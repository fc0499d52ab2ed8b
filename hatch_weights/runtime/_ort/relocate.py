"""Edit the tensors of a graph in memory."""

from __future__ import annotations

import io
from collections.abc import Callable

from .._shared.onnx import (
    CHILDREN,
    DATA_LOCATION,
    DATA_TYPE,
    EXTERNAL_DATA,
    RAW_DATA,
    TENSOR_HOLDERS,
    TENSOR_NAME,
    external_fields,
    read_entry,
)
from .._shared.wire import Reader, delimited, tag

# Takes a tensor's data type and `external_data`. Returns the new entries, or the values to inline.
Relocator = Callable[[int, dict[str, str]], dict[str, str] | bytes]

_INITIALIZER = tag(5)


def relocate(model: bytes, relocator: Relocator) -> bytes:
    """Change where the external tensors point."""

    def tensor(body: bytes) -> bytes:
        reader = Reader(io.BytesIO(body))
        kept, entries, data_type, external = [], {}, 0, False
        for field, start, value, end in reader.fields(0, len(body)):
            if field == EXTERNAL_DATA:
                key, text = read_entry(reader, value, end)
                entries[key] = text
            elif field == DATA_LOCATION:
                external = reader.number(value, end) == 1
            else:
                kept.append(body[start:end])
                if field == DATA_TYPE:
                    data_type = reader.number(value, end)
        if not external:
            return body
        new = relocator(data_type, entries)
        if isinstance(new, bytes):
            return b"".join([*kept, delimited(RAW_DATA, new)])
        return b"".join([*kept, external_fields(new.items())])

    return _edit(model, "Model", "Tensor", tensor, containing=b"location")


def drop_repeated_initializers(model: bytes) -> bytes:
    """Of the initializers in a graph that have one name, keep the last."""

    def graph(body: bytes) -> bytes:
        reader = Reader(io.BytesIO(body))
        fields: dict[bytes | int, bytes] = {}
        for field, start, value, end in reader.fields(0, len(body)):
            parts = reader.fields(value, end) if field == _INITIALIZER else ()
            name = next((body[at:stop] for t, _, at, stop in parts if t == TENSOR_NAME), None)
            fields[name or start] = body[start:end]
        return b"".join(fields.values())

    return _edit(model, "Model", "Graph", graph)


def _edit(
    body: bytes, kind: str, wanted: str, edit: Callable[[bytes], bytes], containing: bytes = b""
) -> bytes:
    """Apply `edit` to each message of the wanted kind, innermost first."""
    parts, copied = [], 0
    for field, start, value, end in Reader(io.BytesIO(body)).fields(0, len(body)):
        child = CHILDREN[kind].get(field, "")
        # A search rules most nodes out much faster than a walk.
        if (child == wanted or child in TENSOR_HOLDERS) and body.find(containing, value, end) >= 0:
            inner = _edit(body[value:end], child, wanted, edit, containing)
            parts += [body[copied:start], delimited(field, inner)]
            copied = end
    body = b"".join([*parts, body[copied:]])
    return edit(body) if kind == wanted else body

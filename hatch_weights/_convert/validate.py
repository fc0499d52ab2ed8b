"""Check the framing of messages that the converter copies without interpreting them."""

from __future__ import annotations

import io
from functools import lru_cache

from ..runtime._shared.onnx import CHILDREN
from ..runtime._shared.wire import MAX_DEPTH, Reader, TooDeepError, WireError

_NONE: dict[int, str] = {}
_SHORT = 256


def validate(reader: Reader, message: str, start: int, end: int, depth: int) -> None:
    """Raise WireError unless a range of the file is a well-formed message of this type."""
    if depth > MAX_DEPTH:
        raise TooDeepError
    children = CHILDREN.get(message, _NONE)
    for field, _, value, stop in reader.fields(start, end):
        child = children.get(field)
        # A graph's thousands of value types are mostly repeats of a few.
        is_short_type = child == "Type" and stop - value <= _SHORT
        if child and not (is_short_type and _is_valid_type(reader.read(value, stop), depth + 1)):
            validate(reader, child, value, stop, depth + 1)


@lru_cache(maxsize=1024)
def _is_valid_type(body: bytes, depth: int) -> bool:
    try:
        validate(Reader(io.BytesIO(body)), "Type", 0, len(body), depth)
    except WireError:
        return False  # The caller finds it again, with its position in the file.
    return True

"""Protobuf's wire format: walk the fields of a message without loading their values."""

import re
from collections.abc import Iterator, Mapping
from typing import IO

VARINT, FIXED64, BYTES, GROUP_START, GROUP_END, FIXED32 = range(6)
WIDTHS = {FIXED32: 4, FIXED64: 8}

# Protobuf's own parsers stop at this depth. A subgraph takes three levels.
MAX_DEPTH = 100

_WINDOW = 1 << 14
_HEADER = 20  # The longest tag and length together.

# A field's tag, where it begins, where its value begins, and where it ends.
Field = tuple[int, int, int, int]
Runs = Mapping[int, re.Pattern[bytes]]
_NO_RUNS: Runs = {}


class WireError(ValueError):
    """The bytes are not a protobuf message."""


class TooDeepError(WireError):
    """Messages are nested more deeply than protobuf allows."""

    def __init__(self) -> None:
        super().__init__(f"messages nest past the limit of {MAX_DEPTH} levels")


def tag(number: int, wire_type: int = BYTES) -> int:
    """The number that begins a field, made of its field number and its wire type."""
    return number << 3 | wire_type


def varint(value: int) -> bytes:
    """Encode a number that is not negative."""
    if value < 0x80:
        return bytes((value,))
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def delimited(field_tag: int, value: bytes) -> bytes:
    """Encode a field whose value is bytes, text or a message."""
    if field_tag < 0x80 and len(value) < 0x80:  # The common case, which has to be quick.
        return bytes((field_tag, len(value))) + value
    return varint(field_tag) + varint(len(value)) + value


def encode_fields(*pairs: tuple[int, bytes | str | int]) -> bytes:
    """Encode pairs of a tag and a value, each with the wire type that suits the value."""
    pieces = []
    for field_tag, value in pairs:
        if isinstance(value, int):
            pieces.append(varint(field_tag & ~7 | VARINT) + varint(value))
        else:
            text = value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value
            pieces.append(delimited(field_tag, text))
    return b"".join(pieces)


def decode_text(encoded: bytes) -> str:
    """Decode a string field. ONNX is proto2, whose strings need not be valid UTF-8."""
    return encoded.decode("utf-8", "surrogateescape")


def decode_varint(buffer: bytes, at: int) -> tuple[int, int]:
    """The varint at an index, and the index after it."""
    if at < len(buffer) and (byte := buffer[at]) < 0x80:
        return byte, at + 1
    value = shift = 0
    for byte in buffer[at : at + 10]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value & 0xFFFF_FFFF_FFFF_FFFF, at + shift // 7
    raise WireError("a number is cut off or too long")


class Reader:
    """Lets a seekable stream be sliced like bytes. (Pages of an mmap would count in RSS.)"""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._window, self._start = stream, b"", 0

    def __getitem__(self, part: slice) -> bytes:
        start, stop = part.start - self._start, part.stop - self._start
        if start < 0 or stop > len(self._window):
            # What has been read is kept, since a compressed stream is slow to seek backwards.
            kept = self._window[start:] if start >= 0 else b""
            self._start, start, stop = part.start, 0, stop - start
            self._stream.seek(self._start + len(kept))
            self._window = kept + self._stream.read(max(stop, _WINDOW) - len(kept))
        return self._window[start:stop]


def fields(
    buffer: bytes | Reader, position: int, end: int, runs: Runs = _NO_RUNS
) -> Iterator[Field]:
    """Yield the fields between two positions.

    `runs` maps a tag to a pattern for many such fields in a row, which are then yielded as one,
    with a value that begins at the first tag. Unpacked lists can have millions.
    """
    groups: list[tuple[int, int, int]] = []  # Those that are open.
    last_header = -1  # The last position at which the window is sure to hold a whole header.
    while position < end:
        if position > last_header:
            base, limit = position, position + _WINDOW
            window = buffer[base : end if end < limit else limit]
            last_header = limit - _HEADER if len(window) == _WINDOW else base + len(window) - 1
            if not window:
                raise WireError(f"it ends in the middle of the field at byte {position}")
        at = position - base
        field_tag = window[at]
        if field_tag in runs and (run := runs[field_tag].match(window, at)):
            value, stop = position, base + run.end()
        else:
            # Most tags and lengths have one byte, and are not worth a call.
            field_tag, at = (field_tag, at + 1) if field_tag < 0x80 else decode_varint(window, at)
            wire_type = field_tag & 7
            if not 8 <= field_tag <= 0xFFFF_FFFF or wire_type > FIXED32:
                raise WireError(f"byte {position} does not start a field")
            if wire_type == BYTES and at < len(window) and (length := window[at]) < 0x80:
                at += 1
            elif wire_type == BYTES:
                length, at = decode_varint(window, at)
            elif wire_type == VARINT:
                length = decode_varint(window, at)[1] - at
            elif wire_type == GROUP_START:
                groups.append((field_tag, position, base + at))
                if len(groups) > MAX_DEPTH:
                    raise TooDeepError
                length = 0
            elif wire_type == GROUP_END:
                if not groups or groups[-1][0] != field_tag - 1:
                    raise WireError(f"byte {position} ends a group that is not open")
                field_tag, position, value = groups.pop()
                at, length = value - base, base + at - value
            else:
                length = WIDTHS[wire_type]
            value = base + at
            stop = value + length
            if stop > end:
                raise WireError(f"the field at byte {position} lacks {stop - end:,} bytes")
        if not groups:  # ONNX has no groups, so each is yielded whole as an unknown field.
            yield field_tag, position, value, stop
        position = stop
    if groups:
        raise WireError(f"the group at byte {groups[0][1]} never ends")

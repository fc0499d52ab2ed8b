"""Protobuf's wire format: walk the fields of a message without loading their values."""

import re
from collections.abc import Iterator, Mapping
from typing import IO

VARINT, FIXED64, BYTES, GROUP_START, GROUP_END, FIXED32 = range(6)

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


def header(field_tag: int, length: int) -> bytes:
    """Encode the tag and the length of a field whose value follows."""
    return varint(field_tag) + varint(length)


def delimited(field_tag: int, value: bytes) -> bytes:
    """Encode a field whose value is bytes, text or a message."""
    if field_tag < 0x80 and len(value) < 0x80:  # The common case, which has to be quick.
        return bytes((field_tag, len(value))) + value
    return header(field_tag, len(value)) + value


def encode_fields(*fields: tuple[int, bytes | str | int]) -> bytes:
    """Encode pairs of a tag and a value, each with the wire type that suits the value."""
    pieces = []
    for field_tag, value in fields:
        if isinstance(value, int):
            pieces.append(varint(field_tag & ~7 | VARINT) + varint(value))
        else:
            text = value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value
            pieces.append(delimited(field_tag, text))
    return b"".join(pieces)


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
    """Reads a seekable stream through a small window. (Pages of an mmap would count in RSS.)"""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._window = b""
        self._start = 0
        self._last_header = -1  # The last index of the window where a whole header fits.

    def _slide(self, position: int) -> None:
        self._stream.seek(position)
        self._window = self._stream.read(_WINDOW)
        self._start = position
        size = len(self._window)
        self._last_header = size - _HEADER if size == _WINDOW else size - 1
        if not size:
            raise WireError(f"it ends in the middle of the field at byte {position}")

    def read(self, start: int, end: int) -> bytes:
        at = start - self._start
        if at >= 0 and end - self._start <= len(self._window):
            return self._window[at : end - self._start]
        self._stream.seek(start)
        return self._stream.read(end - start)

    def text(self, start: int, end: int) -> str:
        # ONNX is proto2, whose strings need not be valid UTF-8.
        return self.read(start, end).decode("utf-8", "surrogateescape")

    def number(self, start: int, end: int) -> int:
        return decode_varint(self.read(start, end), 0)[0]

    def fields(self, position: int, end: int, runs: Runs = _NO_RUNS) -> Iterator[Field]:
        """Yield the fields between two positions.

        `runs` maps a tag to a pattern for many such fields in a row, which are then yielded as
        one, with a value that begins at the first tag. Unpacked lists can have millions.
        """
        groups: list[int] = []
        group_start = 0
        while position < end:
            at = position - self._start
            if not 0 <= at <= self._last_header:
                self._slide(position)
                at = 0
            window = self._window
            base = position - at
            field_tag = window[at]
            if field_tag in runs and (run := runs[field_tag].match(window, at, end - base)):
                value, stop = position, base + run.end()
            else:
                if field_tag < 0x80:
                    at += 1
                else:
                    field_tag, at = decode_varint(window, at)
                wire_type = field_tag & 7
                if not 8 <= field_tag <= 0xFFFF_FFFF or wire_type > FIXED32:
                    raise WireError(f"byte {position} does not start a field")
                if wire_type == BYTES:
                    if at < len(window) and (length := window[at]) < 0x80:
                        at += 1
                    else:
                        length, at = decode_varint(window, at)
                elif wire_type == VARINT:
                    length = decode_varint(window, at)[1] - at
                elif wire_type == GROUP_START:
                    if not groups:
                        group_start = position
                    groups.append(field_tag)
                    if len(groups) > MAX_DEPTH:
                        raise TooDeepError
                    length = 0
                elif wire_type == GROUP_END:
                    if not groups or groups.pop() != field_tag - 1:
                        raise WireError(f"byte {position} ends a group that is not open")
                    position, length = group_start, 0
                else:
                    length = 4 if wire_type == FIXED32 else 8
                value = base + at
                stop = value + length
                if stop > end:
                    raise WireError(f"the field at byte {position} lacks {stop - end:,} bytes")
            if not groups:  # ONNX has no groups, so each is yielded whole as an unknown field.
                yield field_tag, position, value, stop
            position = stop
        if groups:
            raise WireError(f"the group at byte {group_start} never ends")

"""Count and decode values that a tensor holds in a typed field, such as `int32_data`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING

from .._archive.content import Blob
from ..runtime._shared.onnx import DataType
from ..runtime._shared.wire import (
    BYTES,
    FIXED32,
    FIXED64,
    VARINT,
    WIDTHS,
    Reader,
    Runs,
    WireError,
    fields,
    tag,
)

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# The wire type of one value of each typed field.
WIRE_TYPES = {4: FIXED32, 5: VARINT, 7: VARINT, 10: FIXED64, 11: VARINT}

_CHUNK = 1 << 16  # Decoding needs some tens of bytes for each byte read.
_CONTINUED = bytes(range(0x80, 0x100))
_CLASSES = bytes(0x80) + b"\1" * 0x80
_VALUE_PATTERNS = {
    VARINT: rb"[\x80-\xff]{0,9}[\x00-\x7f]",
    FIXED32: rb".{4}",
    FIXED64: rb".{8}",
    BYTES: b"(?:%b)" % b"|".join(rb"\x%02x.{%d}" % (size, size) for size in range(16)),
}


def runs(*tags: int) -> Runs:
    """Regular expressions with which `wire.fields` skips an unpacked list in one step."""
    return {t: re.compile(rb"(?s)(?:\x%02x%b)+" % (t, _VALUE_PATTERNS[t & 7])) for t in tags}


TENSOR_RUNS = runs(tag(6), *(tag(number, kind) for number, kind in WIRE_TYPES.items()))


def count_values(reader: Reader, number: int, start: int, end: int, *, run: bool) -> int:
    """How many values a range holds. In a run, a tag stands before each."""
    if width := WIDTHS.get(WIRE_TYPES[number]):
        count, rest = divmod(end - start, width + run)
        if rest:
            raise WireError(f"the list at byte {start} ends in the middle of a number")
        return count
    count = sum(len(c.translate(None, _CONTINUED)) for c in _whole_varints(reader, start, end))
    return count // 2 if run else count


def expected_values(kind: DataType, elements: int) -> int:
    """How many values a typed field such as `float_data` has for so many elements."""
    if width := WIDTHS.get(WIRE_TYPES[kind.field]):
        return elements * kind.bits // (8 * width)  # A complex number takes two.
    # Two- and four-bit types come packed into bytes. Six-bit types come one to a value.
    return kind.size(elements) if kind.bits in (2, 4) else elements


@dataclass(frozen=True, slots=True)
class TypedValues:
    """Computes the raw bytes of a tensor that is stored as varints or in several fields."""

    blob: Blob
    size: int
    kind: DataType
    spans: tuple[tuple[int, int], ...]  # The tensor's own fields.

    def chunks(self, stream: IO[bytes]) -> Iterator[bytes]:
        values = self._values(Reader(stream))
        return pack_bits(values, 6) if self.kind.bits == 6 else values

    def _values(self, reader: Reader) -> Iterator[bytes]:
        number = self.kind.field
        width = WIDTHS.get(WIRE_TYPES[number])
        tags = tag(number), tag(number, WIRE_TYPES[number])
        for span in self.spans:
            for field, start, value, end in fields(reader, *span, TENSOR_RUNS):
                if field not in tags:
                    continue
                if not width:
                    for chunk in _whole_varints(reader, value, end):
                        numbers = _decode_varints(chunk)
                        # A run fits in one chunk, and every other number in it is a tag.
                        yield self._narrow(numbers[1::2] if value == start else numbers)
                elif value == start:
                    run = bytearray(reader[value:end])
                    del run[:: width + 1]
                    yield bytes(run)
                else:
                    for at in range(value, end, _CHUNK):
                        yield reader[at : min(at + _CHUNK, end)]

    def _narrow(self, numbers: NDArray[np.uint64]) -> bytes:
        return numbers.astype(f"<u{max(self.kind.bits // 8, 1)}").tobytes()


def pack_bits(chunks: Iterable[bytes], bits: int) -> Iterator[bytes]:
    """Pack the low bits of each byte into a stream, least significant first."""
    import numpy as np

    def pack(codes: bytes) -> bytes:
        column = np.frombuffer(codes, np.uint8)[:, None]
        spread = np.unpackbits(column, axis=1, count=bits, bitorder="little")
        return np.packbits(spread, bitorder="little").tobytes()

    rest = b""
    for chunk in chunks:
        codes = rest + chunk
        whole = len(codes) - len(codes) % 8
        rest = codes[whole:]
        yield pack(codes[:whole])
    yield pack(rest)


def _whole_varints(reader: Reader, start: int, end: int) -> Iterator[bytes]:
    while start < end:
        chunk = reader[start : min(start + _CHUNK, end)].rstrip(_CONTINUED)
        if not chunk or b"\1" * 10 in chunk.translate(_CLASSES):
            raise WireError(f"a number after byte {start} is cut off or too long")
        yield chunk
        start += len(chunk)


def _decode_varints(chunk: bytes) -> NDArray[np.uint64]:
    import numpy as np

    raw = np.frombuffer(chunk, np.uint8)
    ends = np.flatnonzero(raw < 0x80)
    starts = np.concatenate(([0], ends[:-1] + 1))
    places = np.arange(raw.size) - np.repeat(starts, ends - starts + 1)
    digits = (raw & 0x7F).astype(np.uint64) << (7 * places).astype(np.uint64)
    numbers: NDArray[np.uint64] = np.bitwise_or.reduceat(digits, starts)
    return numbers

"""Read one TensorProto: its description, and its values as raw bytes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING

from .._archive.content import Blob, Extent, Piece
from ..runtime._shared import onnx
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.onnx import DataType
from ..runtime._shared.wire import BYTES, FIXED32, FIXED64, VARINT, Reader, Runs, WireError, tag
from . import placement
from .external import DataFiles
from .formats import validate
from .structure import Frame, Graph, Tensor

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# The wire type of one value of each typed field.
WIRE_TYPES = {4: FIXED32, 5: VARINT, 7: VARINT, 10: FIXED64, 11: VARINT}
WIDTHS = {FIXED32: 4, FIXED64: 8}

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
    """Regular expressions with which a Reader skips an unpacked list in one step."""
    return {t: re.compile(rb"(?s)(?:\x%02x%b)+" % (t, _VALUE_PATTERNS[t & 7])) for t in tags}


TENSOR_RUNS = runs(tag(6), *(tag(number, kind) for number, kind in WIRE_TYPES.items()))
_PACKED_DIMS, _SEGMENT = tag(1), tag(3)
_STRING_DATA = tag(6)
_TYPED = {t for n, kind in WIRE_TYPES.items() for t in (tag(n), tag(n, kind))}
_MESSAGES = onnx.CHILDREN["Tensor"]
_MOST_ELEMENTS = 1 << 63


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
    return -(-elements * kind.bits // 8) if kind.bits in (2, 4) else elements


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
            for field, start, value, end in reader.fields(*span, TENSOR_RUNS):
                if field not in tags:
                    continue
                if not width:
                    for chunk in _whole_varints(reader, value, end):
                        numbers = _decode_varints(chunk)
                        # A run fits in one chunk, and every other number in it is a tag.
                        yield self._narrow(numbers[1::2] if value == start else numbers)
                elif value == start:
                    run = bytearray(reader.read(value, end))
                    del run[:: width + 1]
                    yield bytes(run)
                else:
                    for at in range(value, end, _CHUNK):
                        yield reader.read(at, min(at + _CHUNK, end))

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
        chunk = reader.read(start, min(start + _CHUNK, end)).rstrip(_CONTINUED)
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


class _Fields:
    """A TensorProto's fields, merged as protobuf merges them."""

    def __init__(self, reader: Reader, frames: list[Frame]) -> None:
        self.name = ""
        self.data_type = 0
        self.dims: list[int] = []
        self.segmented = False
        self.external = False
        self.entries: dict[str, str] = {}
        self.raw: tuple[int, int] | None = None
        self.counts: dict[int, int] = {}  # Values in each typed field.
        self.flat: dict[int, tuple[int, int] | None] = {}  # Its range, if it has just one.
        self.kept: list[tuple[int, int]] = []
        for frame in frames:
            for field, start, value, end in reader.fields(frame.body, frame.end, TENSOR_RUNS):
                if field in _MESSAGES:
                    validate(reader, _MESSAGES[field], value, end, frame.depth + 1)
                if not self._take_storage(reader, field, start, value, end):
                    self._take_description(reader, field, value, end)
                    if self.kept and self.kept[-1][1] == start:
                        start = self.kept.pop()[0]
                    self.kept.append((start, end))

    def _take_storage(self, reader: Reader, field: int, start: int, value: int, end: int) -> bool:
        if field == onnx.RAW_DATA:
            self.raw = value, end
        elif field in _TYPED:
            number, run = field >> 3, start == value
            count = count_values(reader, number, value, end, run=run)
            self.flat[number] = None if run or number in self.counts else (value, end)
            self.counts[number] = self.counts.get(number, 0) + count
        elif field == onnx.EXTERNAL_DATA:
            key, text = onnx.read_entry(reader, value, end)
            self.entries[key] = text
        elif field == onnx.DATA_LOCATION:
            place = _int32(reader.number(value, end))
            if place not in (0, 1):
                return False  # proto2 treats any other value as an unknown field.
            self.external = place == 1
        else:
            return field == _STRING_DATA
        return True

    def _take_description(self, reader: Reader, field: int, value: int, end: int) -> None:
        if field in (onnx.DIMS, _PACKED_DIMS):
            self.dims.extend(onnx.int64s(reader.read(value, end)))
        elif field == onnx.DATA_TYPE:
            self.data_type = _int32(reader.number(value, end))
        elif field == onnx.TENSOR_NAME:
            self.name = reader.text(value, end)
        elif field == _SEGMENT:
            self.segmented = True


class TensorScanner:
    """Reads and checks a TensorProto, and notes where its values lie."""

    def __init__(self, file: Blob, reader: Reader, data_files: DataFiles) -> None:
        self._file = file
        self._reader = reader
        self._data_files = data_files

    def scan(
        self,
        frames: list[Frame],
        graph: Graph | None,
        inline_reason: str | None,
        name: str | None = None,
    ) -> Tensor:
        """Read the tensor in `frames`. For a Constant, `name` is the node's output."""
        fields = _Fields(self._reader, frames)
        name = name or fields.name
        kind = None if fields.segmented else onnx.DATA_TYPES.get(fields.data_type)
        elements = self._elements(name, fields.dims) if kind else 0
        size = -(-elements * kind.bits // 8) if kind else None
        values: Piece | None = None
        reference = None
        if fields.external:
            if fields.data_type == onnx.STRING:
                raise self._error(name, "holds strings, which cannot be in a data file")
            reference, values = self._data_files.resolve(name, fields.entries, size)
        elif fields.data_type == onnx.STRING:
            inline_reason = placement.STRINGS
        elif fields.raw:
            start, end = fields.raw
            values = Extent(self._file, start, end - start)
            # Some writers leave an empty raw_data beside a typed field that has the values.
            if kind and size and start == end and kind.field in fields.counts:
                values = self._typed(name, fields, kind, elements, frames)
        elif kind:
            values = self._typed(name, fields, kind, elements, frames)
        found = values.size if isinstance(values, Extent | TypedValues) else 0
        if size is not None and found != size:
            raise self._mismatch(name, fields, f"{found:,} bytes", size)
        if values is None or fields.segmented:
            inline_reason = inline_reason or placement.UNKNOWN_LAYOUT
        dims = tuple(fields.dims)
        return Tensor(
            name,
            fields.data_type,
            dims,
            found,
            values,
            reference,
            inline_reason,
            graph,
            frames,
            fields.kept,
        )

    def _typed(
        self, name: str, fields: _Fields, kind: onnx.DataType, elements: int, frames: list[Frame]
    ) -> Extent | TypedValues:
        count = fields.counts.get(kind.field, 0)
        if count != (expected := expected_values(kind, elements)):
            raise self._mismatch(name, fields, f"{count:,} values", expected)
        size = -(-elements * kind.bits // 8)
        flat = fields.flat.get(kind.field)
        if not size or (flat and WIRE_TYPES[kind.field] != VARINT):
            return Extent(self._file, flat[0] if flat else 0, size)
        return TypedValues(self._file, size, kind, tuple((f.body, f.end) for f in frames))

    def _elements(self, name: str, dims: list[int]) -> int:
        if min(dims, default=0) < 0:
            raise self._error(name, f"has a negative dimension in its shape {dims[:8]}")
        elements = 1
        for dim in dims:
            elements = min(elements * dim, _MOST_ELEMENTS)
        return elements

    def _mismatch(self, name: str, fields: _Fields, found: str, expected: int) -> WeightsError:
        kind = onnx.DATA_TYPES[fields.data_type].name
        return self._error(
            name,
            f"has a length of {found}, but its shape {fields.dims[:8]} and type {kind} "
            f"need {expected:,}",
        )

    def _error(self, name: str, problem: str) -> WeightsError:
        return WeightsError(
            f"{self._file.name}: tensor {name!r} {problem}. Export the model again."
        )


def _int32(number: int) -> int:
    return (number + (1 << 31) & 0xFFFF_FFFF) - (1 << 31)

"""Read one TensorProto: its description, and where its values are."""

from __future__ import annotations

from .._content import Blob, Extent, Piece
from ..runtime._shared import onnx
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.wire import VARINT, Reader, tag
from . import placement, typed
from .external import DataFiles
from .structure import Frame, Graph, Tensor
from .validate import validate

_PACKED_DIMS, _SEGMENT = tag(1), tag(3)
_STRING_DATA = tag(6)
_TYPED = {t for n, kind in typed.WIRE_TYPES.items() for t in (tag(n), tag(n, kind))}
_MESSAGES = onnx.CHILDREN["Tensor"]
_MOST_ELEMENTS = 1 << 63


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
            for field, start, value, end in reader.fields(frame.body, frame.end, typed.TENSOR_RUNS):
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
            count = typed.count_values(reader, number, value, end, run=run)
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
        found = values.size if isinstance(values, Extent | typed.TypedValues) else 0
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
    ) -> Extent | typed.TypedValues:
        count = fields.counts.get(kind.field, 0)
        if count != (expected := typed.expected_values(kind, elements)):
            raise self._mismatch(name, fields, f"{count:,} values", expected)
        size = -(-elements * kind.bits // 8)
        flat = fields.flat.get(kind.field)
        if not size or (flat and typed.WIRE_TYPES[kind.field] != VARINT):
            return Extent(self._file, flat[0] if flat else 0, size)
        return typed.TypedValues(self._file, size, kind, tuple((f.body, f.end) for f in frames))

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

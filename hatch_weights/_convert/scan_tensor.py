"""Read and check one TensorProto: its description, and where its values lie."""

from .._archive.content import Blob, Extent
from ..runtime._shared import onnx
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.wire import WIDTHS, Reader, decode_text, decode_varint, fields, tag
from . import placement
from .external import DataFiles
from .formats import CHILDREN, validate
from .structure import Tensor
from .typed_values import TENSOR_RUNS, WIRE_TYPES, TypedValues, count_values, expected_values

_PACKED_DIMS, _SEGMENT, _STRING_DATA = map(tag, (1, 3, 6))
_TYPED = {t for n, kind in WIRE_TYPES.items() for t in (tag(n), tag(n, kind))}
_MESSAGES = CHILDREN["Tensor"]
_MOST_ELEMENTS = 1 << 63


class TensorScanner:
    """Fills in a tensor from the fields in its frames, which it merges as protobuf does."""

    def __init__(self, file: Blob, reader: Reader, tensor: Tensor) -> None:
        self._file, self._reader, self._tensor = file, reader, tensor
        self._is_segmented = self._is_external = False
        self._dims: list[int] = []
        self._entries: dict[str, str] = {}
        self._raw: Extent | None = None
        self._counts: dict[int, int] = {}  # The values in each typed field.
        self._flat: dict[int, int | None] = {}  # Where they start, if they lie in one piece.

    def scan(self, data_files: DataFiles) -> None:
        reader, tensor = self._reader, self._tensor
        kept, name = tensor.kept, tensor.name
        for frame in tensor.frames:
            for field, start, value, end in fields(reader, frame.body, frame.end, TENSOR_RUNS):
                if field in _MESSAGES:
                    validate(reader, _MESSAGES[field], value, end, frame.depth + 1)
                if not self._take_storage(field, start, value, end):
                    self._take_description(field, value, end)
                    kept.append((kept.pop()[0] if kept and kept[-1][1] == start else start, end))
        tensor.name = name or tensor.name  # A Constant keeps the name of its output.
        self._find_values(data_files)

    def _take_storage(self, field: int, start: int, value: int, end: int) -> bool:
        if field == onnx.RAW_DATA:
            self._raw = Extent(self._file, value, end - value)
        elif field in _TYPED:
            number, is_run = field >> 3, start == value
            self._flat[number] = None if is_run or number in self._counts else value
            count = count_values(self._reader, number, value, end, run=is_run)
            self._counts[number] = self._counts.get(number, 0) + count
        elif field == onnx.EXTERNAL_DATA:
            self._entries.update([onnx.read_entry(self._reader[value:end])])
        elif field == onnx.DATA_LOCATION and self._int32(value, end) in (0, 1):
            self._is_external = bool(self._int32(value, end))  # Other values are unknown fields.
        else:
            return field == _STRING_DATA
        return True

    def _take_description(self, field: int, value: int, end: int) -> None:
        if field in (onnx.DIMS, _PACKED_DIMS):
            self._dims.extend(onnx.int64s(self._reader[value:end]))
        elif field == onnx.DATA_TYPE:
            self._tensor.data_type = self._int32(value, end)
        elif field == onnx.TENSOR_NAME:
            self._tensor.name = decode_text(self._reader[value:end])
        elif field == _SEGMENT:
            self._is_segmented = True

    def _find_values(self, data_files: DataFiles) -> None:
        tensor, raw = self._tensor, self._raw
        tensor.dims = tuple(self._dims)
        kind = None if self._is_segmented else onnx.DATA_TYPES.get(tensor.data_type)
        size = kind.size(self._elements()) if kind else None
        values: Extent | TypedValues | None = raw
        if self._is_external:
            if tensor.data_type == onnx.STRING:
                raise self._error("holds strings, which cannot be in a data file")
            tensor.reference, values = data_files.resolve(tensor.name, self._entries, size)
        elif tensor.data_type == onnx.STRING:
            tensor.inline_reason, values = placement.STRINGS, None
        # Some writers leave an empty raw_data beside a typed field that has the values.
        elif kind and (not raw or (size and not raw.size and kind.field in self._counts)):
            values = self._typed(kind)
        tensor.values, tensor.size = values, values.size if values else 0
        if size is not None and tensor.size != size:
            raise self._mismatch(f"{tensor.size:,} bytes", size)
        if values is None or self._is_segmented:
            tensor.inline_reason = tensor.inline_reason or placement.UNKNOWN_LAYOUT

    def _typed(self, kind: onnx.DataType) -> Extent | TypedValues:
        count, elements = self._counts.get(kind.field, 0), self._elements()
        if count != (expected := expected_values(kind, elements)):
            raise self._mismatch(f"{count:,} values", expected)
        size, start = kind.size(elements), self._flat.get(kind.field)
        if not size or (start and WIRE_TYPES[kind.field] in WIDTHS):
            return Extent(self._file, start or 0, size)
        spans = tuple((frame.body, frame.end) for frame in self._tensor.frames)
        return TypedValues(self._file, size, kind, spans)

    def _elements(self) -> int:
        elements = 1
        for dim in self._dims:
            if dim < 0:
                raise self._error(f"has a negative dimension in its shape {self._dims[:8]}")
            elements = min(elements * dim, _MOST_ELEMENTS)
        return elements

    def _int32(self, value: int, end: int) -> int:
        number = decode_varint(self._reader[value:end], 0)[0]
        return (number + (1 << 31) & 0xFFFF_FFFF) - (1 << 31)

    def _mismatch(self, found: str, expected: int) -> WeightsError:
        kind = onnx.DATA_TYPES[self._tensor.data_type].name
        return self._error(
            f"has a length of {found}, but its shape {self._dims[:8]} and type {kind} "
            f"need {expected:,}"
        )

    def _error(self, problem: str) -> WeightsError:
        where = f"{self._file.name}: tensor {self._tensor.name!r}"
        return WeightsError(f"{where} {problem}. Export the model again.")

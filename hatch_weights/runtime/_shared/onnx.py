"""The parts of onnx.proto that matter here. Importing onnx would cost more than a whole build."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from .wire import VARINT, decode_text, decode_varint, delimited, encode_fields, fields, tag

# The submessages that the loader looks into: message -> submessage -> its field numbers.
_FIELDS: dict[str, dict[str, list[int]]] = {
    "Model": {"Graph": [7], "OperatorSetId": [8], "TrainingInfo": [20], "Function": [25]},
    "Graph": {"Node": [1], "Tensor": [5], "ValueInfo": [11, 12, 13], "SparseTensor": [15]},
    "Node": {"Attribute": [5]},
    "Attribute": {"Tensor": [5, 10], "Graph": [6, 11], "SparseTensor": [22, 23]},
    "Function": {"Node": [7], "Attribute": [11]},
    "Tensor": {},
    "SparseTensor": {"Tensor": [1, 2]},
    "TrainingInfo": {"Graph": [1, 2]},
    "ValueInfo": {"Type": [2]},
    "Type": {"Type.Tensor": [1]},
    "Type.Tensor": {"TensorShape": [2]},
    "TensorShape": {"TensorShape.Dimension": [1]},
}
CHILDREN = {  # The same, as message -> tag -> submessage.
    message: {tag(number): child for child, numbers in children.items() for number in numbers}
    for message, children in _FIELDS.items()
}
TENSOR_HOLDERS = {"Model", "Graph", "Node", "Attribute", "Function", "SparseTensor", "TrainingInfo"}

# The tags of fields, each named for its message.
MODEL_IR_VERSION = ELEMENT_TYPE = tag(1, VARINT)
OPSET_VERSION = tag(2, VARINT)
MODEL_GRAPH, MODEL_OPSET, MODEL_TRAINING, MODEL_FUNCTION = map(tag, (7, 8, 20, 25))
TRAINING_GRAPHS = tag(1), tag(2)  # `initialization` and `algorithm`.
GRAPH_NODE, GRAPH_NAME, GRAPH_INITIALIZER, GRAPH_SPARSE = map(tag, (1, 2, 5, 15))
GRAPH_INPUT, GRAPH_OUTPUT, GRAPH_VALUE_INFO = map(tag, (11, 12, 13))
NODE_INPUT, NODE_OUTPUT, NODE_NAME, NODE_OP_TYPE = map(tag, (1, 2, 3, 4))
NODE_ATTRIBUTE, NODE_DOMAIN = map(tag, (5, 7))
ATTRIBUTE_NAME, ATTRIBUTE_TENSOR, ATTRIBUTE_GRAPH = map(tag, (1, 5, 6))
GRAPH_VALUES = ATTRIBUTE_GRAPH, tag(11)  # An attribute holds one graph or a list of them.
ATTRIBUTE_INT, ATTRIBUTE_INTS, ATTRIBUTE_TYPE = (tag(number, VARINT) for number in (3, 8, 20))
FUNCTION_NAME, FUNCTION_OUTPUT, FUNCTION_NODE, FUNCTION_OPSET = map(tag, (1, 5, 7, 9))
FUNCTION_DOMAIN = tag(10)
VALUE_NAME = SPARSE_VALUES = OPSET_DOMAIN = ENTRY_KEY = TYPE_TENSOR = tag(1)
VALUE_TYPE = ENTRY_VALUE = tag(2)

# Fields of TensorProto.
DIMS = tag(1, VARINT)
DATA_TYPE = tag(2, VARINT)
TENSOR_NAME = tag(8)
RAW_DATA = tag(9)
EXTERNAL_DATA = tag(13)
DATA_LOCATION = tag(14, VARINT)

# onnxruntime packs a weight for the nodes of its own graph, and of subgraphs this far down.
PACKING_REACH = 1

FLOAT, INT32, INT64, STRING, FLOAT16 = 1, 6, 7, 8, 10


class DataType(NamedTuple):
    """One of ONNX's tensor element types."""

    name: str  # As numpy or ml_dtypes spells it.
    bits: int
    field: int  # The number of the typed field that can hold its values.

    def size(self, elements: int) -> int:
        """The bytes of so many elements in raw form, where those under 8 bits are packed."""
        return -(-elements * self.bits // 8)


DATA_TYPES = {
    1: DataType("float32", 32, 4),
    2: DataType("uint8", 8, 5),
    3: DataType("int8", 8, 5),
    4: DataType("uint16", 16, 5),
    5: DataType("int16", 16, 5),
    6: DataType("int32", 32, 5),
    7: DataType("int64", 64, 7),
    9: DataType("bool", 8, 5),
    10: DataType("float16", 16, 5),
    11: DataType("float64", 64, 10),
    12: DataType("uint32", 32, 11),
    13: DataType("uint64", 64, 11),
    14: DataType("complex64", 64, 4),
    15: DataType("complex128", 128, 10),
    16: DataType("bfloat16", 16, 5),
    17: DataType("float8_e4m3fn", 8, 5),
    18: DataType("float8_e4m3fnuz", 8, 5),
    19: DataType("float8_e5m2", 8, 5),
    20: DataType("float8_e5m2fnuz", 8, 5),
    21: DataType("uint4", 4, 5),
    22: DataType("int4", 4, 5),
    23: DataType("float4_e2m1fn", 4, 5),
    24: DataType("float8_e8m0fnu", 8, 5),
    25: DataType("uint2", 2, 5),
    26: DataType("int2", 2, 5),
    27: DataType("float6_e2m3fn", 6, 5),
    28: DataType("float6_e3m2fn", 6, 5),
}


@lru_cache(64)  # Most tensors have the same location, and many the same length.
def read_entry(encoded: bytes) -> tuple[str, str]:
    """The key and value of one `external_data` entry."""
    found = {field: encoded[at:end] for field, _, at, end in fields(encoded, 0, len(encoded))}
    return decode_text(found.get(ENTRY_KEY, b"")), decode_text(found.get(ENTRY_VALUE, b""))


@lru_cache(64)
def entry(pair: tuple[str, str]) -> bytes:
    """An `external_data` entry with this key and value."""
    return encode_fields((ENTRY_KEY, pair[0]), (ENTRY_VALUE, pair[1]))


def external_fields(entries: Iterable[tuple[str, str]]) -> bytes:
    """The TensorProto fields that point to a data file."""
    return encode_fields(*((EXTERNAL_DATA, entry(pair)) for pair in entries), (DATA_LOCATION, 1))


def value_info(name: str, data_type: int, shape: Iterable[int | Sequence[str]]) -> bytes:
    """A tensor's ValueInfoProto. An open dimension is given as its name and its denotation."""
    dimensions = (
        encode_fields((tag(1), size))
        if isinstance(size, int)
        else encode_fields(
            *((t, text) for t, text in zip((tag(2), tag(3)), size, strict=True) if text)
        )
        for size in shape
    )
    encoded = encode_fields(*((tag(1), dimension) for dimension in dimensions))
    tensor_type = encode_fields((tag(1), data_type), (tag(2), encoded))
    return encode_fields((VALUE_NAME, name), (VALUE_TYPE, delimited(tag(1), tensor_type)))


def opset(domain: str, version: int) -> bytes:
    """An OperatorSetIdProto."""
    return encode_fields((OPSET_DOMAIN, domain), (OPSET_VERSION, version))


def int64s(packed: bytes) -> Iterator[int]:
    """Decode a run of varints as signed numbers."""
    at = 0
    while at < len(packed):
        number, at = decode_varint(packed, at)
        yield number - (number >> 63 << 64)

"""Tell ONNX from the files that people mistake for it, and from damaged messages."""

import re

from .._archive.content import Blob
from ..runtime._shared import onnx
from ..runtime._shared.wire import MAX_DEPTH, Reader, TooDeepError, fields, tag

_EXPORT = "Export the model to ONNX and use that file."
_SIGNATURES = (
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint", _EXPORT),
    (4, b"ORTM", "an onnxruntime .ort file", "Use the .onnx file that it was made from."),
    (4, b"TFL3", "a TensorFlow Lite file", _EXPORT),
    (0, b"GGUF", "a GGUF file", _EXPORT),
    (0, b"\x89HDF", "an HDF5 file, such as a Keras model", _EXPORT),
    (0, b"\x93NUMPY", "a NumPy array", _EXPORT),
    (0, b"\x1f\x8b", "a gzip file", "Unpack it first."),
    (0, b"\x80\x02", "a Python pickle, such as a PyTorch checkpoint", _EXPORT),
    (0, b"\x80\x04", "a Python pickle, such as a PyTorch checkpoint", _EXPORT),
)
# The fields that hold a message, besides those that the loader reads: message -> number -> message.
_ENTRY = "StringStringEntry"
_OTHER_FIELDS = {
    "Model": {14: _ENTRY, 26: "DeviceConfiguration"},
    "Graph": {14: "TensorAnnotation", 16: _ENTRY},
    "Node": {9: _ENTRY, 10: "NodeDeviceConfiguration"},
    "Attribute": {14: "Type", 15: "Type"},
    "Function": {9: "OperatorSetId", 12: "ValueInfo", 14: _ENTRY},
    "Tensor": {3: "Tensor.Segment", 13: _ENTRY, 16: _ENTRY},
    "TrainingInfo": {3: _ENTRY, 4: _ENTRY},
    "ValueInfo": {4: _ENTRY},
    "Type": {
        4: "Type.Sequence",
        5: "Type.Map",
        7: "Type.Opaque",
        8: "Type.SparseTensor",
        9: "Type.Optional",
    },
    "Type.SparseTensor": {2: "TensorShape"},
    "Type.Sequence": {1: "Type"},
    "Type.Optional": {1: "Type"},
    "Type.Map": {2: "Type"},
    "TensorAnnotation": {2: _ENTRY},
    "NodeDeviceConfiguration": {2: "ShardingSpec"},
    "ShardingSpec": {3: "IntIntListEntry", 4: "ShardedDim"},
    "ShardedDim": {2: "SimpleShardedDim"},
}
# All such fields, by tag. A test compares this table with onnx's descriptors.
CHILDREN = onnx.CHILDREN | {
    message: onnx.CHILDREN.get(message, {}) | {tag(n): child for n, child in others.items()}
    for message, others in _OTHER_FIELDS.items()
}


def has_onnx_name(name: str) -> bool:
    """Whether a name ends in .onnx, in any case."""
    return name.lower().endswith(".onnx")


def is_ort(head: bytes) -> bool:
    """Whether a file begins as one in onnxruntime's own .ort format does."""
    return head.startswith(b"ORTM", 4)


def head_of(blob: Blob) -> bytes:
    """The first bytes of a file, which are enough to recognize it."""
    with blob.open() as stream:
        return stream.read(512)


def lfs_pointer_problem(head: bytes) -> str | None:
    """If a file is a Git LFS pointer, the error text to put after its name."""
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself. Run `git lfs pull`, then try again."
    return None


def web_page_problem(head: bytes) -> str | None:
    """If a file is an HTML or XML page, the error text to put after its name."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if re.match(rb"<(!doctype|\?xml|!--|(html|head|body|meta|title|script|form|div|h1)\b)", text):
        return (
            "is an HTML or XML page, probably the error or login page of a failed download. "
            "Download the file again from its direct link."
        )
    return None


def wrong_format_problem(head: bytes) -> str | None:
    """If a file has a known format other than ONNX, the error text to put after its name."""
    if not head:
        return "is empty. Download or export the model again."
    if problem := lfs_pointer_problem(head) or web_page_problem(head):
        return problem
    if head[8:9] == b"{" and head[5:8] == b"\0\0\0":
        return f"is a safetensors file, not an ONNX model. {_EXPORT}"
    for offset, signature, kind, fix in _SIGNATURES:
        if head.startswith(signature, offset):
            return f"is {kind}, not an ONNX model. {fix}"
    if head.lstrip().startswith((b'{"', b"{\n", b"{\r", b"ir_version")):
        return "is JSON or text, not a binary ONNX model. Use the file that onnx.save writes."
    return None


def validate(reader: Reader, message: str, start: int, end: int, depth: int) -> None:
    """Raise WireError unless a range of the file is a well-formed message of this type."""
    if depth > MAX_DEPTH:
        raise TooDeepError
    children = CHILDREN.get(message, {})
    for field, _, value, stop in fields(reader, start, end):
        if field in children:
            validate(reader, children[field], value, stop, depth + 1)

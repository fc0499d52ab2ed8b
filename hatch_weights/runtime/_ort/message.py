"""Read and edit a graph that is in memory. Only the messages that are looked into get parsed."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping

from .._shared import onnx
from .._shared.wire import Field, Reader, delimited

# The `type` of an attribute that holds one graph or several, as it is encoded.
_GRAPH_ATTRIBUTE_TYPES = b"\xa0\x01\x05", b"\xa0\x01\x0a"


class Message:
    """One field of a model, or the model itself. A field that holds a message has `parts`."""

    __slots__ = ("_added", "_buffer", "_field", "_parts", "_reader", "kind", "tag")

    def __init__(self, kind: str, buffer: bytes, reader: Reader, field: Field) -> None:
        self.kind = kind  # As in onnx.CHILDREN.
        self.tag = field[0]
        self._buffer, self._reader, self._field = buffer, reader, field
        self._parts: list[Message] | None = None
        self._added = b""

    @classmethod
    def model(cls, buffer: bytes) -> Message:
        return cls("Model", buffer, Reader(io.BytesIO(buffer)), (0, 0, 0, len(buffer)))

    @property
    def parts(self) -> list[Message]:
        """The fields. Removing one from this list removes it from the model."""
        if self._parts is None:
            kinds, reader = onnx.CHILDREN.get(self.kind, {}), self._reader
            fields = reader.fields(*self._field[2:])
            self._parts = [Message(kinds.get(f[0], ""), self._buffer, reader, f) for f in fields]
        return self._parts

    def all(self, field_tag: int) -> list[Message]:
        return [part for part in self.parts if part.tag == field_tag]

    def texts(self, field_tag: int) -> list[str]:
        return [self._reader.text(*part._field[2:]) for part in self.all(field_tag)]

    def text(self, field_tag: int) -> str:
        return "".join(self.texts(field_tag)[-1:])

    def number(self, field_tag: int) -> int:
        return sum(self._reader.number(*part._field[2:]) for part in self.all(field_tag)[-1:])

    def contains(self, *texts: bytes) -> bool:
        """A search rules most nodes out much faster than parsing them does."""
        return any(self._buffer.find(text, *self._field[2:]) >= 0 for text in texts)

    @property
    def may_have_subgraphs(self) -> bool:
        return self.contains(*_GRAPH_ATTRIBUTE_TYPES)

    def walk(self, kind: str, *containing: bytes) -> Iterator[Message]:
        """The messages of one kind at any depth that contain one of some bytes."""
        for part in self.parts:
            is_holder = part.kind in onnx.TENSOR_HOLDERS
            if (part.kind == kind or is_holder) and part.contains(*containing):
                if part.kind == kind:
                    yield part
                if is_holder:
                    yield from part.walk(kind, *containing)

    def subgraphs(self) -> Iterator[Message]:
        """The graphs in the attributes of nodes, at any depth below this model or graph."""
        for node in self.walk("Node", *_GRAPH_ATTRIBUTE_TYPES):
            yield from node.own_graphs()

    def own_graphs(self) -> list[Message]:
        """The graphs in this node's attributes."""
        attributes = self.all(onnx.NODE_ATTRIBUTE) if self.may_have_subgraphs else []
        return [part for each in attributes for part in each.parts if part.kind == "Graph"]

    def external_tensors(self) -> Iterator[tuple[Message, dict[str, str]]]:
        """Each tensor that is in a data file, with its `external_data`."""
        for tensor in self.walk("Tensor", b"location"):
            if tensor.number(onnx.DATA_LOCATION) == 1:
                entries = tensor.all(onnx.EXTERNAL_DATA)
                yield tensor, dict(onnx.read_entry(self._reader, *e._field[2:]) for e in entries)

    def store(self, storage: Mapping[str, str] | bytes) -> None:
        """Give this tensor new `external_data`, or its values."""
        old = onnx.EXTERNAL_DATA, onnx.DATA_LOCATION
        self._parts = [part for part in self.parts if part.tag not in old]
        if isinstance(storage, bytes):
            self._added = delimited(onnx.RAW_DATA, storage)
        else:
            self._added = onnx.external_fields(storage.items())

    def dimensions(self) -> tuple[int, ...]:
        """The shape of this tensor."""
        lists = (part._field[2:] for part in self.parts if part.tag >> 3 == onnx.DIMS >> 3)
        return tuple(size for span in lists for size in onnx.int64s(self._reader.read(*span)))

    def encode(self) -> bytes:
        _, start, _, end = self._field
        if self._parts is None:
            return self._buffer[start:end]
        body = b"".join([*(part.encode() for part in self._parts), self._added])
        return delimited(self.tag, body) if self.tag else body

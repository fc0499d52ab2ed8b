"""Read and edit a graph that is in memory. Only the messages that are looked into get parsed."""

from __future__ import annotations

import io
from collections.abc import Container, Iterable, Iterator

from ._shared import onnx
from ._shared.wire import Field, Reader, delimited, encode_field

# The `type` of an attribute that holds one graph or several, as it is encoded.
_GRAPH_ATTRIBUTE_TYPES = b"\xa0\x01\x05", b"\xa0\x01\x0a"


class Message:
    """One protobuf field of a model, or the model itself. A field that is a message has `parts`."""

    __slots__ = ("_buffer", "_field", "_parts", "_reader", "kind", "tag")

    def __init__(self, kind: str, buffer: bytes, reader: Reader, field: Field) -> None:
        self.kind = kind  # As in onnx.CHILDREN.
        self.tag = field[0]
        self._buffer, self._reader, self._field = buffer, reader, field
        self._parts: list[Message] | None = None

    @classmethod
    def parse(cls, buffer: bytes, kind: str = "Model") -> Message:
        return cls(kind, buffer, Reader(io.BytesIO(buffer)), (0, 0, 0, len(buffer)))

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
        return [part._reader.text(*part._field[2:]) for part in self.all(field_tag)]

    def text(self, field_tag: int) -> str:
        return "".join(self.texts(field_tag)[-1:])

    def numbers(self, field_tag: int) -> list[int]:
        """The values of a repeated integer field, whether or not it is packed."""
        lists = (part for part in self.parts if part.tag >> 3 == field_tag >> 3)
        return [n for part in lists for n in onnx.int64s(part._reader.read(*part._field[2:]))]

    def number(self, field_tag: int) -> int:
        return sum(self.numbers(field_tag)[-1:])

    def append(self, encoded: bytes) -> None:
        """Add fields that are already encoded."""
        self.parts.extend(Message.parse(encoded, self.kind).parts)

    def set(self, field_tag: int, *values: bytes | str | int) -> None:
        """Replace every field that has this number."""
        self._parts = [part for part in self.parts if part.tag >> 3 != field_tag >> 3]
        if values:
            self.append(b"".join(encode_field(field_tag, value) for value in values))

    def remove(self, parts: Iterable[Message]) -> None:
        removed = frozenset(parts)
        self._parts = [part for part in self.parts if part not in removed]

    def contains(self, *texts: bytes) -> bool:
        """Search the message as it was read. That rules most nodes out faster than parsing does."""
        return any(self._buffer.find(text, *self._field[2:]) >= 0 for text in texts)

    def walk(self, kind: str, *containing: bytes) -> Iterator[Message]:
        """The messages of one kind, at any depth, that may contain one of these byte strings."""
        for part in self.parts:
            is_holder = part.kind in onnx.TENSOR_HOLDERS
            # A part that has been parsed may have been edited since it was read.
            if (is_holder or part.kind == kind) and (part._parts or part.contains(*containing)):
                if part.kind == kind:
                    yield part
                if is_holder:
                    yield from part.walk(kind, *containing)

    def main_graph(self) -> Message:
        """This model's graph. Protobuf lets it come in several pieces, which are joined here."""
        first, *others = self.all(onnx.MODEL_GRAPH)
        for other in others:
            first.parts.extend(other.parts)
            self.remove([other])
        return first

    @property
    def may_have_subgraphs(self) -> bool:
        return self.contains(*_GRAPH_ATTRIBUTE_TYPES)

    def own_graphs(self) -> list[Message]:
        """The graphs in this node's attributes."""
        attributes = self.all(onnx.NODE_ATTRIBUTE) if self.may_have_subgraphs else []
        return [part for each in attributes for part in each.parts if part.kind == "Graph"]

    def subgraphs(self) -> Iterator[Message]:
        """The graphs in the nodes of this graph, at any depth."""
        for node in self.all(onnx.GRAPH_NODE):
            for graph in node.own_graphs():
                yield graph
                yield from graph.subgraphs()

    def rewrite(self, without: Container[int], added: bytes) -> None:
        """Replace the fields that have these tags. This is faster than `set`, for many tensors."""
        kept = b"".join([part.encode() for part in self.parts if part.tag not in without])
        encoded = delimited(self.tag, kept + added) if self.tag else kept + added
        self._field = self.tag, 0, len(encoded) - len(kept) - len(added), len(encoded)
        self._buffer, self._reader, self._parts = encoded, Reader(io.BytesIO(encoded)), None

    def external_data(self) -> dict[str, str]:
        """The `external_data` entries of this tensor."""
        entries = self.all(onnx.EXTERNAL_DATA)
        return dict(onnx.read_entry(entry._reader, *entry._field[2:]) for entry in entries)

    def encode(self) -> bytes:
        if self._parts is None:
            return self._buffer[self._field[1] : self._field[3]]
        body = b"".join([part.encode() for part in self._parts])
        return delimited(self.tag, body) if self.tag else body

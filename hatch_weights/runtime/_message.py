"""Read and edit a graph that is in memory. Only the messages that are looked into get parsed."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from typing import Any

from ._shared import onnx
from ._shared.wire import BYTES, VARINT, Reader, WireError, decode_varint, delimited, varint

# The `type` of an attribute that holds one graph or several, as it is encoded.
_GRAPH_ATTRIBUTE_TYPES = b"\xa0\x01\x05", b"\xa0\x01\x0a"
# A tensor's fields all stay bytes, which is quicker for the thousands that a graph can have.
_KINDS = {**onnx.CHILDREN, "Tensor": {}}
_FIXED_SIZES = {1: 8, 5: 4}  # By wire type.


class Message:
    """A model or a part of one, such as a node. Its methods take the tags in `_shared/onnx.py`."""

    __slots__ = ("_buffer", "_end", "_fields", "_start", "kind")

    def __init__(self, kind: str, buffer: bytes, start: int, end: int) -> None:
        self.kind = kind  # As in onnx.CHILDREN.
        self._buffer, self._start, self._end = buffer, start, end
        self._fields: dict[int, list[Any]] | None = None  # Each value is a Message or bytes.

    @classmethod
    def parse(cls, buffer: bytes, kind: str = "Model") -> Message:
        return cls(kind, buffer, 0, len(buffer))

    def _parsed(self) -> dict[int, list[Any]]:
        if self._fields is not None:
            return self._fields
        buffer, stop, kinds = self._buffer, self._start, _KINDS.get(self.kind, {})
        fields: dict[int, list[Any]] = {}
        while (start := stop) < self._end:
            tag, at = decode_varint(buffer, start)
            if tag & 7 in (BYTES, VARINT):
                number, stop = decode_varint(buffer, at)
                if tag & 7 == BYTES:
                    at, stop = stop, stop + number
            elif tag & 7 in _FIXED_SIZES:
                stop = at + _FIXED_SIZES[tag & 7]
            else:  # A group, which ONNX does not use, or no field at all.
                stop = next(Reader(io.BytesIO(buffer)).fields(start, self._end))[3]
            if tag < 8 or stop > self._end:
                raise WireError(f"byte {start} does not start a whole field")
            value = Message(kinds[tag], buffer, at, stop) if tag in kinds else buffer[at:stop]
            fields.setdefault(tag, []).append(value)
        self._fields = fields
        return fields

    def all(self, tag: int) -> list[Message]:
        """The values of a field that holds messages."""
        return self._parsed().get(tag, [])

    def raw(self, tag: int) -> list[bytes]:
        """The values of any other field, as they are encoded."""
        return self._parsed().get(tag, [])

    def texts(self, tag: int) -> list[str]:
        # ONNX is proto2, whose strings need not be valid UTF-8.
        return [value.decode("utf-8", "surrogateescape") for value in self.raw(tag)]

    def text(self, tag: int) -> str:
        values = self._parsed().get(tag)
        return values[-1].decode("utf-8", "surrogateescape") if values else ""

    def numbers(self, tag: int) -> list[int]:
        """The values of a repeated integer field, whether or not it is packed."""
        lists = (values for own, values in self._parsed().items() if own in (tag, tag | BYTES))
        return list(onnx.int64s(b"".join(map(b"".join, lists))))

    def number(self, tag: int) -> int:
        values = self._parsed().get(tag)
        return decode_varint(values[-1], 0)[0] if values else 0

    def set(self, tag: int, *values: Message | bytes | str | int) -> None:
        """Replace a field's values. A message may be given as its bytes."""
        fields, kind = self._parsed(), _KINDS.get(self.kind, {}).get(tag)
        fields.pop(tag | BYTES, None)  # Where a list of integers is if it was packed.
        stored = fields[tag] = []
        for value in values:
            if isinstance(value, int):
                stored.append(varint(value))
            elif isinstance(value, str):
                stored.append(value.encode("utf-8", "surrogateescape"))
            else:
                stored.append(
                    Message.parse(value, kind) if kind and type(value) is bytes else value
                )

    def add(self, tag: int, *values: Message | bytes) -> None:
        self.set(tag, *self.all(tag), *values)

    def remove(self, tag: int, values: Iterable[Message]) -> None:
        removed = frozenset(values)
        self.set(tag, *(value for value in self.all(tag) if value not in removed))

    def encode(self) -> bytes:
        if self._fields is None:
            return self._buffer[self._start : self._end]
        pieces = []
        for tag, values in self._fields.items():
            for value in values:
                body = value if type(value) is bytes else value.encode()
                pieces.append(delimited(tag, body) if tag & 7 == BYTES else varint(tag) + body)
        return b"".join(pieces)

    def contains(self, *texts: bytes) -> bool:
        """Search the message as it was read. That rules most nodes out faster than parsing does."""
        for text in texts:  # noqa: SIM110 (`any` takes twice as long, and this runs for each node)
            if self._buffer.find(text, self._start, self._end) >= 0:
                return True
        return False

    def walk(self, kind: str, *containing: bytes) -> Iterator[Message]:
        """The messages of one kind, at any depth. Those with none of these bytes may be skipped."""
        kinds = _KINDS[self.kind]
        for tag, parts in list(self._parsed().items()):
            is_wanted, is_holder = kinds.get(tag) == kind, kinds.get(tag) in onnx.TENSOR_HOLDERS
            for part in parts if is_wanted or is_holder else ():
                # A part that has been parsed may have been edited since it was read.
                if part._fields or part.contains(*containing):
                    if is_wanted:
                        yield part
                    if is_holder:
                        yield from part.walk(kind, *containing)

    def main_graph(self) -> Message:
        """This model's graph. Protobuf lets it come in several pieces, which are joined here."""
        if len(pieces := self.all(onnx.MODEL_GRAPH)) > 1:
            self.set(onnx.MODEL_GRAPH, b"".join(piece.encode() for piece in pieces))
        return self.all(onnx.MODEL_GRAPH)[0]

    @property
    def may_have_subgraphs(self) -> bool:
        return self.contains(*_GRAPH_ATTRIBUTE_TYPES)

    def attributes(self) -> dict[str, Message]:
        """This node's attributes, by name."""
        return {each.text(onnx.ATTRIBUTE_NAME): each for each in self.all(onnx.NODE_ATTRIBUTE)}

    def own_graphs(self) -> list[Message]:
        """The graphs in this node's attributes."""
        holders = (each for each in self.all(onnx.NODE_ATTRIBUTE) if each.may_have_subgraphs)
        return [graph for each in holders for tag in onnx.GRAPH_VALUES for graph in each.all(tag)]

    def graphs(self, depth: int = 0) -> dict[Message, int]:
        """This graph and then its subgraphs, each with the number of levels that it lies down."""
        found = {self: depth}
        for node in self.all(onnx.GRAPH_NODE) if self.may_have_subgraphs else ():
            for graph in node.own_graphs():
                found.update(graph.graphs(depth + 1))
        return found

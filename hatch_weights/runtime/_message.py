"""Read and edit a graph. Only the messages that are looked into get parsed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from ._shared import onnx
from ._shared.wire import BYTES, Field, decode_text, decode_varint, delimited, fields, varint

# The `type` of an attribute that holds one graph or several, as it is encoded.
_GRAPH_ATTRIBUTE_TYPES = b"\xa0\x01\x05", b"\xa0\x01\x0a"
# A tensor's values are held like messages, so that they stay unread. Its other fields are held as
# bytes, which is quicker for the thousands of tensors that a graph can have.
_VALUES = {onnx.RAW_DATA, *(kind.field << 3 | BYTES for kind in onnx.DATA_TYPES.values())}
_KINDS = {**onnx.CHILDREN, "Tensor": dict.fromkeys(_VALUES, "Values")}
_LISTS = {"Tensor": {1, 4, 5, 7, 10, 11}, "Attribute": {7, 8}}  # The fields that may be packed.


class Message:
    """A model or a part of one, such as a node. Its methods take the tags in `_shared/onnx.py`.

    The buffer is bytes or a `wire.Reader`. Only bytes can be searched, as `contains` and `walk` do.
    """

    __slots__ = ("_buffer", "_end", "_fields", "kind", "size", "start")

    def __init__(self, kind: str, buffer: Any, start: int, end: int) -> None:
        self.kind = kind  # As in onnx.CHILDREN.
        self._buffer, self.start, self._end, self.size = buffer, start, end, end - start
        self._fields: dict[int, list[Any]] | None = None  # Each value is a Message or bytes.

    @classmethod
    def parse(cls, buffer: bytes, kind: str = "Model") -> Message:
        return cls(kind, buffer, 0, len(buffer))

    def _parsed(self, found: Iterable[Field] = ()) -> dict[int, list[Any]]:
        if self._fields is not None:
            return self._fields
        buffer, kinds, lists = self._buffer, _KINDS.get(self.kind, {}), _LISTS.get(self.kind, ())
        parsed: dict[int, list[Any]] = {}
        for own, _, at, stop in found or fields(buffer, self.start, self._end):
            # A single value after a packed part of its list joins those parts, to keep its place.
            tag = packed if own >> 3 in lists and (packed := own & ~7 | BYTES) in parsed else own
            value = Message(kinds[tag], buffer, at, stop) if tag in kinds else buffer[at:stop]
            parsed.setdefault(tag, []).append(value)
        self._fields = parsed
        return parsed

    def has_under(self, count: int) -> bool:
        """Whether the message has fewer fields than this. If it has more, it is left unparsed."""
        found = list(islice(fields(self._buffer, self.start, self._end), count))
        if len(found) < count:
            self._parsed(found)
        return len(found) < count

    def all(self, tag: int) -> list[Message]:
        """The values of a field that holds messages."""
        return self._parsed().get(tag, [])

    def raw(self, tag: int) -> list[bytes]:
        """The values of any other field, as they are encoded."""
        return self._parsed().get(tag, [])

    def texts(self, tag: int) -> list[str]:
        return list(map(decode_text, self.raw(tag)))

    def text(self, tag: int) -> str:
        values = self._parsed().get(tag)
        return decode_text(values[-1]) if values else ""

    def numbers(self, tag: int) -> list[int]:
        """The values of a repeated integer field, whether or not it is packed."""
        lists = (values for own, values in self._parsed().items() if own in (tag, tag | BYTES))
        return list(onnx.int64s(b"".join(map(b"".join, lists))))

    def number(self, tag: int) -> int:
        values = self._parsed().get(tag)
        return decode_varint(values[-1], 0)[0] if values else 0

    def set(self, tag: int, *values: Message | bytes | str | int) -> None:
        """Replace a field's values. A message may be given as its bytes."""
        parsed, kind = self._parsed(), _KINDS.get(self.kind, {}).get(tag)
        parsed.pop(tag | BYTES, None)  # Where a list of integers is if it was packed.
        stored = parsed[tag] = []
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

    def merged(self, tag: int) -> Message:
        """The value of a field that holds one message. Protobuf lets it come in several pieces."""
        whole, *rest = self.all(tag)
        for own, values in (field for piece in rest for field in piece._parsed().items()):
            whole._parsed().setdefault(own, []).extend(values)
        self.set(tag, whole)
        return whole

    def encode(self) -> bytes:
        if self._fields is None:
            return self._buffer[self.start : self._end]  # type: ignore[no-any-return]
        pieces = []
        for tag, values in self._fields.items():
            for value in values:
                body = value if type(value) is bytes else value.encode()
                pieces.append(delimited(tag, body) if tag & 7 == BYTES else varint(tag) + body)
        return b"".join(pieces)

    def contains(self, *texts: bytes) -> bool:
        """Search the message as it was read. That rules most nodes out faster than parsing does."""
        for text in texts:  # noqa: SIM110 (`any` takes twice as long, and this runs for each node)
            if self._buffer.find(text, self.start, self._end) >= 0:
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
        """This model's graph. It is in one piece, and so can be searched."""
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

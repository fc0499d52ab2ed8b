"""Edit models.yaml as text, so that its comments, quotes, anchors and layout stay as they are."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import yaml

from .._config import document
from .._config.compose import yaml_scalar
from ..runtime._shared.errors import WeightsError

Value = str | dict[str, "Value"] | None

_NEWLINE = re.compile(r"\r\n|\r|\n")
_LINE_END = re.compile(r"[\r\n]|\Z")
_ANCHOR_OR_TAG = re.compile(r"(?:[&!]\S*\s+)*")
_ENCODINGS = {
    "utf-8": codecs.BOM_UTF8,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
}


class Entry(NamedTuple):
    """A model, or one item of its `files`. Each has a `source`."""

    model: str
    item: int | None = None

    def __str__(self) -> str:
        return f"models.{self.model}" + ("" if self.item is None else f".files[{self.item}]")


@dataclass(eq=False)
class _Node:
    """A part of the document, and where its text is."""

    kind: Literal["scalar", "list", "map", "alias"]
    start: int
    end: int
    column: int
    is_in_flow: bool  # Whether it lies within [] or {}.
    is_flow: bool = False  # Whether it is written with [] or {}.
    text: str | None = None  # A scalar's, unless it is null.
    children: list[_Node] = field(default_factory=list)  # A map's keys and values alternate.
    key: _Node | None = None  # If it is a value in a map.

    @property
    def target(self) -> _Node:
        """The node that an alias refers to, or else this node."""
        return self.children[0] if self.kind == "alias" else self

    def own_values(self) -> dict[str, _Node]:
        values = self.children[1::2] if self.kind == "map" else []
        return {str(value.key.target.text): value for value in values if value.key}

    def values(self) -> dict[str, _Node]:
        """A map's values, with those that `<<` brings in."""
        found = self.target.own_values()
        for base in _flattened(found.pop("<<", None)):
            found = {**base.values(), **found}
        return found

    def value(self) -> Value:
        if self.target.kind == "map":
            return {key: node.value() for key, node in self.values().items()}
        return self.target.text


class _Edit(NamedTuple):
    """Replace the text from `start` to `end`."""

    start: int
    end: int
    text: str


class ConfigText:
    """The text of a models.yaml, which must be YAML but need not be a valid config."""

    def __init__(self, text: str, file: str) -> None:
        document.parse(text, file)  # This refuses what is not YAML, or is past the limits.
        self.text = text
        self._file = file
        self._newline = match[0] if (match := _NEWLINE.search(text)) else "\n"
        models = _read_tree(text, file).values().get("models")
        self._entries: dict[Entry, _Node] = {}
        for name, model in models.values().items() if models else ():
            self._entries[Entry(name)] = model
            for number, item in enumerate(_flattened(model.values().get("files"))):
                self._entries[Entry(name, number)] = item
        # New lines are indented by as much as the names of the models are.
        first = next(iter(self._entries.values()), None)
        self._step = first.key.column if first and first.key and not first.is_in_flow else 2

    def sources(self) -> dict[Entry, str]:
        """The address of each model and of each item of its `files`."""
        nodes = ((entry, self._source_node(entry)) for entry in self._entries)
        return {entry: node.text.strip() for entry, node in nodes if node and node.text}

    def with_sources(self, addresses: Mapping[Entry, str]) -> ConfigText:
        """Replace addresses where they are written, which for an alias is at its anchor."""
        nodes = {self._source_node(entry): address for entry, address in addresses.items()}
        return self._edited(self._replace(node, address) for node, address in nodes.items() if node)

    def with_values(self, changes: Mapping[Entry, Mapping[str, Value]]) -> ConfigText:
        """Set keys of some entries, and leave the meaning of every other entry as it is."""
        keys = list(dict.fromkeys(key for values in changes.values() for key in values))
        wanted = {
            entry: {**{key: _value_of(node, key) for key in keys}, **changes.get(entry, {})}
            for entry, node in self._entries.items()
        }
        # An entry that merges an edited one inherits its new keys. The next pass overrides them.
        current = self
        for _ in range(document.MAX_DEPTH):
            if current._entries.keys() != wanted.keys():
                break
            wrong = {}
            for entry, node in current._entries.items():
                if values := {k: v for k, v in wanted[entry].items() if _value_of(node, k) != v}:
                    wrong[node.target if node.target.kind == "map" else node] = values
            if not wrong:
                return current
            current = current._edited(e for each in wrong.items() for e in current._set(*each))
        raise self._cannot_edit_error()

    def _source_node(self, entry: Entry) -> _Node | None:
        node = self._entries[entry].target
        source = node.values().get("source") if node.kind == "map" else node
        return source.target if source else None

    def _edited(self, edits: Iterable[_Edit]) -> ConfigText:
        pieces, position = [], 0
        for edit in sorted(dict.fromkeys(edits), key=lambda edit: edit.start):
            pieces += [self.text[position : edit.start], edit.text]
            position = edit.end
        text = "".join([*pieces, self.text[position:]])
        try:
            return ConfigText(text, self._file) if pieces else self
        except WeightsError:
            raise self._cannot_edit_error() from None

    def _cannot_edit_error(self) -> WeightsError:
        return WeightsError(
            f"{self._file} cannot be edited without changing its other entries. Write each "
            "address on one line, after a `source` key of its own, and run this again."
        )

    def _set(self, node: _Node, values: Mapping[str, Value]) -> Iterator[_Edit]:
        """The edits that give a map, or a bare address, these keys."""
        if node.kind != "map":
            yield from self._expand(node, values)
            return
        own = node.own_values()
        for key in values.keys() & own.keys():
            old, new = own[key].value(), values[key]
            is_map = own[key].kind == "map"
            if is_map and old and isinstance(new, dict) and set(old) <= new.keys():
                differing = {k: v for k, v in new.items() if v != _value_of(own[key], k)}
                yield from self._set(own[key], differing)
            else:
                yield self._replace(own[key], new)
        if added := {key: value for key, value in values.items() if key not in own}:
            yield from self._add(node, added, own.get("sha256") or own.get("source"))

    def _add(
        self, node: _Node, values: Mapping[str, Value], after: _Node | None
    ) -> Iterator[_Edit]:
        """Add keys to a map, after one of its values or else at its start."""
        first = node.children[0]
        if node.is_flow:
            if self.text[node.end - 1] != "}":  # As in [source: a], which is short for [{...}].
                after = node.children[-1]
                yield _Edit(first.start, first.start, "{")
                yield _Edit(after.end, after.end, f", {_flow_pairs(values)}}}")
            elif after and after.start < after.end:
                yield _Edit(after.end, after.end, f", {_flow_pairs(values)}")
            else:
                yield _Edit(first.start, first.start, f"{_flow_pairs(values)}, ")
        elif after:
            yield self._lines_below(after, values, first.column)
        else:
            lines = self._block_lines(values, first.column).lstrip()
            yield _Edit(first.start, first.start, lines + self._new_line(first.column))

    def _expand(self, node: _Node, values: Mapping[str, Value]) -> Iterator[_Edit]:
        """Turn a bare address into a map with `source` and more keys."""
        if node.is_in_flow:
            yield _Edit(node.start, node.start, "{source: ")
            yield _Edit(node.end, node.end, f", {_flow_pairs(values)}}}")
            return
        before = self.text[node.key.end : node.start] if node.key else ""
        if node.key and not _NEWLINE.search(before):
            column = node.key.column + self._step
            start = node.key.end + len(before.rstrip())
            yield _Edit(start, node.start, f"{self._new_line(column)}source: ")
        else:
            column = node.column
            yield _Edit(node.start, node.start, "source: ")
        yield self._lines_below(node, values, column)

    def _replace(self, node: _Node, value: Value) -> _Edit:
        written = self.text[node.start : node.end]
        old = (node.text or "").strip()
        if old and old in written and isinstance(value, str):  # This keeps any quotes.
            start = node.start + written.rindex(old)
            return _Edit(start, start + len(old), value)
        prefix = _ANCHOR_OR_TAG.match(written)
        start = node.start + (prefix.end() if prefix else 0)
        return _Edit(start, node.end, ("" if written else " ") + _flow(value))

    def _lines_below(self, node: _Node, values: Mapping[str, Value], column: int) -> _Edit:
        line_end = _LINE_END.search(self.text, node.end)
        assert line_end
        return _Edit(line_end.start(), line_end.start(), self._block_lines(values, column))

    def _block_lines(self, values: Mapping[str, Value], column: int) -> str:
        lines = ""
        for key, value in values.items():
            lines += f"{self._new_line(column)}{yaml_scalar(key)}:"
            if isinstance(value, dict) and value:
                lines += self._block_lines(value, column + self._step)
            else:
                lines += f" {_flow(value)}"
        return lines

    def _new_line(self, column: int) -> str:
        return self._newline + " " * column


def encode_as_original(raw: bytes, old_text: str, new_text: str) -> bytes:
    """The bytes of an edited file, in the encoding and with the BOM that it had."""
    for encoding, bom in _ENCODINGS.items():
        before, found, after = raw.partition(old_text.encode(encoding))
        if found and before in (b"", bom):
            return before + new_text.encode(encoding) + after
    raise AssertionError("the text was decoded from these bytes")


def _read_tree(text: str, file: str) -> _Node:
    root = _Node("list", 0, 0, 0, is_in_flow=False)
    open_nodes = [root]
    anchors: dict[str | None, _Node] = {}
    reader = document.Composer(text, file)
    for event in iter(reader.get_event, None):
        parent = open_nodes[-1]
        if isinstance(event, yaml.CollectionEndEvent):
            start, end = _span(event)
            parent.end = end if parent.is_flow and start < end else parent.children[-1].end
            open_nodes.pop()
        elif isinstance(event, yaml.NodeEvent):
            node = _node_for(event, text, parent.is_flow)
            if parent.kind == "map" and len(parent.children) % 2:
                node.key = parent.children[-1]
            parent.children.append(node)
            if node.kind == "alias":
                node.children.append(anchors[event.anchor])
            else:
                anchors[event.anchor] = node
            if node.kind in ("list", "map"):
                open_nodes.append(node)
    return root.children[0] if root.children else root


def _node_for(event: yaml.NodeEvent, text: str, is_in_flow: bool) -> _Node:
    assert event.start_mark
    start, end = _span(event)
    end = start + len(text[start:end].rstrip())  # A block scalar runs on to the next line.
    node = _Node("alias", start, end, event.start_mark.column, is_in_flow)
    if isinstance(event, yaml.ScalarEvent):
        is_null = not event.style and event.value in document.NULLS
        node.kind, node.text = "scalar", None if is_null else event.value
    elif isinstance(event, yaml.CollectionStartEvent):
        node.kind = "map" if isinstance(event, yaml.MappingStartEvent) else "list"
        node.is_flow = bool(event.flow_style)
    return node


def _span(event: yaml.Event) -> tuple[int, int]:
    assert event.start_mark
    assert event.end_mark
    return event.start_mark.index, event.end_mark.index


def _flattened(node: _Node | None) -> Iterator[_Node]:
    """The items of a list and of the lists in it, or a single item given in place of a list."""
    if node and node.target.kind == "list":
        for child in node.target.children:
            yield from _flattened(child)
    elif node and (node.target.kind == "map" or node.target.text is not None):
        yield node


def _value_of(entry: _Node, key: str) -> Value:
    node = entry.values().get(key)
    return node.value() if node else None


def _flow(value: Value) -> str:
    if isinstance(value, dict):
        return f"{{{_flow_pairs(value)}}}"
    if value is None:
        return "null"
    # A hash needs no quotes, unless other YAML readers would take it for a number.
    is_hash = re.fullmatch(r"[0-9a-f]{64}", value) and re.search("[acdf]", value)
    return value if is_hash else yaml_scalar(value)


def _flow_pairs(values: Mapping[str, Value]) -> str:
    return ", ".join(f"{yaml_scalar(key)}: {_flow(value)}" for key, value in values.items())

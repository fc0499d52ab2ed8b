"""Parse YAML into a tree of text, in which each node knows where it is written.

No scalar is given a type here. YAML would turn the name `no` into False and a hash of digits
into a number; the key decides what its value means.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any, NoReturn

import yaml

from ..runtime._shared.errors import WeightsError

MAX_BYTES = 256 * 1024
_MAX_VALUES, _MAX_CHARACTERS = 50_000, 4_000_000  # With aliases expanded.
_MAX_DEPTH = 20
_TOO_DEEP = f"nested past the limit of {_MAX_DEPTH} levels, or an alias contains itself. Flatten it"

_NULLS = {"", "~", "null", "Null", "NULL"}
_QUOTED = re.compile(r'"((?:[^"\\\n]|\\[^\r\n])*\\?)"')
_BLANK = re.compile(r"[ \t]*(?:[#\r\n]|\Z)")
_GAP_WITH_TAB = re.compile(r" *\t[ \t]*")
_VALID_ESCAPES = re.compile(
    r'(?:[^\\]|\\[0abtnvfre "/\\N_LP\t]|\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U000[0-9a-fA-F]{5})*'
)


@dataclass(eq=False)
class Node:
    """A YAML value. An alias is the very node of its anchor, and a mapping has its merges in it."""

    value: str | list[Node] | dict[str, Node] | None = None
    start: int = 0
    end: int = 0
    line: int = 1
    column: int = 0
    is_flow: bool = False  # Whether it is written with [] or {}, or lies within those.
    is_aliased: bool = False
    written: str = ""  # A scalar as it stands in the file.
    style: str | None = None  # A scalar's quote, `|` or `>`.
    keys: dict[str, Node] = field(default_factory=dict)
    repeated: list[tuple[str, int]] = field(default_factory=list)  # Keys, with their second line.
    size: tuple[int, int, int] = (1, 0, 1)  # Its values, characters and depth.

    @property
    def children(self) -> list[Node]:
        items = self.value.values() if isinstance(self.value, dict) else self.value
        return [] if isinstance(items, str | None) else list(items)

    def data(self) -> Any:
        """The content as dicts, lists, text and None."""
        if isinstance(self.value, dict):
            return {key: node.data() for key, node in self.value.items()}
        return [node.data() for node in self.value] if isinstance(self.value, list) else self.value


def decode(raw: bytes, file: str) -> str:
    """The text of a YAML file in any of the encodings that YAML allows, which are JSON's."""
    if len(raw) > MAX_BYTES:
        raise WeightsError(
            f"{file}:1: the file is larger than the limit of {MAX_BYTES // 1024} KiB. "
            "Use globs or folders for long lists of files."
        )
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise WeightsError(
            f"{file}:{line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8."
        ) from None


def parse(text: str, file: str) -> Node:
    """The tree of a YAML document. `file` is what errors call it."""
    try:
        composer = _Composer(text.rstrip("\x1a"), file)  # Windows' `copy` appends a Ctrl-Z.
        root = composer.get_single_node()
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise WeightsError(f"{file}:{line}: YAML forbids a character here. Remove it.") from None
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold credentials.
        mark = error.problem_mark or error.context_mark
        problem = " ".join(filter(None, [error.context, error.problem]))
        is_tab = "'\\t'" in problem
        fix = "Indent with spaces, not tabs." if is_tab else "Check the indentation and quotes."
        if "\xa0" in text:
            fix += " Replace the file's no-break spaces (U+00A0) with ordinary ones."
        line = mark.line + 1 if mark else 1
        raise WeightsError(f"{file}:{line}: not valid YAML: {problem}. {fix}") from None
    return composer.made[root] if root else Node()


class _Composer(yaml.BaseLoader):
    """PyYAML's parser, made to give our nodes within limits, and to take tabs and Windows paths."""

    def __init__(self, text: str, file: str) -> None:
        super().__init__(text)
        self._text, self._file, self._depth = text, file, 0
        self.made: dict[yaml.Node, Node] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        found: Any = super().compose_node(parent, index) if self._depth <= _MAX_DEPTH else None
        self._depth -= 1
        if found is None or (is_alias and found not in self.made):
            self._refuse(_TOO_DEEP)
        if not is_alias:
            self.made[found] = self._node(found, is_in_flow=bool(parent and parent.flow_style))
        self.made[found].is_aliased |= is_alias
        return self.made[found] if parent else found  # PyYAML itself goes on to read the root.

    def _node(self, found: Any, is_in_flow: bool) -> Node:
        """Convert one of PyYAML's nodes, whose children are converted already."""
        mark = found.start_mark
        node = Node(found.value, mark.index, found.end_mark.index, mark.line + 1, mark.column)
        node.is_flow = is_in_flow or bool(getattr(found, "flow_style", False))
        if isinstance(found, yaml.ScalarNode):
            # A block scalar runs on to the next line.
            node.written, node.style = self._text[node.start : node.end].rstrip(), found.style
            node.value = None if not found.style and found.value in _NULLS else found.value
            node.end, node.size = node.start + len(node.written), (1, len(found.value), 1)
            return node
        if isinstance(found, yaml.MappingNode):
            node.value = self._mapping(node, found.value)
        sizes = (child.size for child in (*node.keys.values(), *node.children))
        values, characters, depths = zip((1, 0, 0), *sizes, strict=True)
        node.size = sum(values), sum(characters), max(depths) + 1
        if sum(values) > _MAX_VALUES or sum(characters) > _MAX_CHARACTERS:
            limits = f"{_MAX_VALUES:,} values or {_MAX_CHARACTERS:,} characters"
            self._refuse(f"aliases expand past the limit of {limits}. Use fewer")
        if max(depths) > _MAX_DEPTH:
            self._refuse(_TOO_DEEP)
        return node

    def _mapping(self, node: Node, pairs: list[tuple[Node, Node]]) -> dict[str, Node]:
        values: dict[str, Node] = {}
        bases: list[Node] = []
        for key, value in pairs:
            name = key.written if key.value is None else key.value
            if not isinstance(name, str):
                self._refuse("a key is a list or mapping. Write it as text", key.line)
            if key.written == "<<":
                bases += value.value if isinstance(value.value, list) else [value]
            elif name in values:
                node.repeated.append((name, key.line))
            else:
                node.keys[name], values[name] = key, value
        for base in dict.fromkeys(bases):
            if not isinstance(base.value, dict):
                self._refuse("<< needs an alias of a mapping", base.line)
            node.repeated = list(dict.fromkeys(node.repeated + base.repeated))
            for name in base.value:
                node.keys.setdefault(name, base.keys[name])
                values.setdefault(name, base.value[name])
        return values

    def _refuse(self, problem: str, line: int | None = None) -> NoReturn:
        raise WeightsError(f"{self._file}:{line or self.line + 1}: {problem}.")

    def fetch_flow_collection_start(self, TokenClass: Any) -> None:
        if self.flow_level > _MAX_DEPTH:  # The scanner looks ahead, at a cost of depth squared.
            self._refuse(_TOO_DEEP)
        super().fetch_flow_collection_start(TokenClass)

    # YAML allows a tab wherever it allows a space, except in indentation. PyYAML allows none.
    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        while self.peek() == "\t":
            is_indentation = not self._text[self.index - self.column : self.index].strip(" \t")
            if is_indentation and not self.flow_level and not _BLANK.match(self._text, self.index):
                return
            self.forward()
            super().scan_to_next_token()

    def scan_plain_spaces(self, indent: int, start_mark: Any) -> Any:
        gap = _GAP_WITH_TAB.match(self._text, self.index)
        if gap:
            self.forward(len(gap[0]))
        return super().scan_plain_spaces(indent, start_mark) or (gap and [gap[0]])

    def scan_flow_scalar(self, style: str) -> Any:
        # "C:\Users\me" is not valid YAML, so read it as a path without escapes.
        quoted = _QUOTED.match(self._text, self.index)
        if not quoted or _VALID_ESCAPES.fullmatch(quoted[1]):
            return super().scan_flow_scalar(style)
        start = self.get_mark()
        self.forward(len(quoted[0]))
        end = self.get_mark()
        return yaml.ScalarToken(quoted[1], False, start, end, style)

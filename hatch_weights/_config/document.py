"""Parse YAML into a tree of text in which each node knows where it is written.

No scalar is given a type here. YAML would turn the name `no` into False and a hash of digits
into a number; the key decides what its value means.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import yaml

from ..runtime._shared.errors import WeightsError

MAX_BYTES = 256 * 1024
MAX_NODES = 50_000  # With aliases expanded.
MAX_CHARACTERS = 4_000_000  # Likewise.
MAX_DEPTH = 20

_NULLS = {"", "~", "null", "Null", "NULL"}
_QUOTED = re.compile(r'"((?:[^"\\\n]|\\[^\r\n])*\\?)"')
_BLANK = re.compile(r"[ \t]*(?:[#\r\n]|\Z)")
_GAP_WITH_TAB = re.compile(r" *\t[ \t]*")
_VALID_ESCAPES = re.compile(
    r'(?:[^\\]|\\[0abtnvfre "/\\N_LP\t]|\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U000[0-9a-fA-F]{5})*'
)


class Span(NamedTuple):
    """Where a node is written. For a node that an alias stands for, that is at the anchor."""

    start: int
    end: int
    line: int  # From 1.
    column: int
    is_flow: bool  # Whether it is written with [] or {}, or lies within those.


@dataclass(frozen=True)
class Scalar:
    """A single YAML value, as text."""

    span: Span
    text: str
    is_null: bool = False
    literal: str | None = None  # Between double quotes, before escapes were applied.
    is_quoted: bool = False


@dataclass(frozen=True)
class List:
    """A YAML sequence."""

    span: Span
    items: list[Node]


@dataclass(frozen=True)
class Map:
    """A YAML mapping, with its merges applied."""

    span: Span
    values: dict[str, Node] = field(default_factory=dict)
    keys: dict[str, Span] = field(default_factory=dict)
    repeated: list[Scalar] = field(default_factory=list)  # Keys that came a second time.
    aliased: set[str] = field(default_factory=set)  # Keys whose value an alias refers to.


Node = Scalar | List | Map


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
    if root is None:
        return Scalar(Span(0, 0, 1, 0, is_flow=False), "", is_null=True)
    return _Expander(text, file, composer.aliased).expand(root, 0, is_in_flow=False)


def data_of(node: Node) -> Any:
    """A node's content as dicts, lists, text and None."""
    if isinstance(node, Map):
        return {key: data_of(value) for key, value in node.values.items()}
    if isinstance(node, List):
        return [data_of(item) for item in node.items]
    return None if node.is_null else node.text


def _refuse(file: str, line: int, problem: str) -> NoReturn:
    raise WeightsError(f"{file}:{line}: {problem}.")


_TOO_DEEP = f"nested past the limit of {MAX_DEPTH} levels, or an alias contains itself. Flatten it"


class _Composer(yaml.BaseLoader):
    """PyYAML's parser with a limit on depth, which also takes tabs and Windows paths."""

    def __init__(self, text: str, file: str) -> None:
        super().__init__(text)
        self._text = text
        self._file = file
        self._depth = 0
        self.aliased: set[int] = set()

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            _refuse(self._file, self.line + 1, _TOO_DEEP)
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if is_alias:
            self.aliased.add(id(node))
        self._depth -= 1
        return node

    def fetch_flow_collection_start(self, TokenClass: Any) -> None:
        if self.flow_level > MAX_DEPTH:  # The scanner looks ahead, at a cost of depth squared.
            _refuse(self._file, self.line + 1, _TOO_DEEP)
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


class _Expander:
    """Resolves aliases and `<<` merges, within limits."""

    def __init__(self, text: str, file: str, aliased: set[int]) -> None:
        self._text = text
        self._file = file
        self._aliased = aliased
        self._nodes = 0
        self._characters = 0

    def expand(self, node: Any, depth: int, is_in_flow: bool) -> Node:
        start, line = node.start_mark.index, node.start_mark.line + 1
        self._nodes += 1
        self._characters += len(node.value)
        if self._nodes > MAX_NODES or self._characters > MAX_CHARACTERS:
            limits = f"{MAX_NODES:,} values or {MAX_CHARACTERS:,} characters"
            _refuse(self._file, line, f"aliases expand past the limit of {limits}. Use fewer")
        if depth > MAX_DEPTH:
            _refuse(self._file, line, _TOO_DEEP)
        is_flow = is_in_flow or bool(getattr(node, "flow_style", False))
        span = Span(start, node.end_mark.index, line, node.start_mark.column, is_flow)
        if isinstance(node, yaml.SequenceNode):
            return List(span, [self.expand(item, depth + 1, is_flow) for item in node.value])
        if isinstance(node, yaml.MappingNode):
            return self._map(node, span, depth)
        written = self._text[start : span.end].rstrip()  # A block scalar runs on to the next line.
        literal = written[written.index('"') + 1 : -1] if node.style == '"' else None
        is_null = not node.style and node.value in _NULLS
        span = span._replace(end=start + len(written))
        return Scalar(span, node.value, is_null, literal, is_quoted=bool(node.style))

    def _map(self, node: yaml.MappingNode, span: Span, depth: int) -> Map:
        result = Map(span)
        bases: list[Node] = []
        for pair in node.value:
            key, value = (self.expand(part, depth + 1, span.is_flow) for part in pair)
            if not isinstance(key, Scalar):
                _refuse(self._file, key.span.line, "a key is a list or mapping. Write it as text")
            if key.text == "<<" and not key.is_quoted:
                bases += value.items if isinstance(value, List) else [value]
            elif key.text in result.keys:
                result.repeated.append(key)
            else:
                result.keys[key.text], result.values[key.text] = key.span, value
                if any(id(part) in self._aliased for part in _with_children(pair[1])):
                    result.aliased.add(key.text)
        for base in bases:
            if not isinstance(base, Map):
                _refuse(self._file, base.span.line, "<< needs an alias of a mapping")
            result.repeated.extend(base.repeated)
            for name in base.keys:
                result.keys.setdefault(name, base.keys[name])
                result.values.setdefault(name, base.values[name])
        return result


def _with_children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [node, *(value for _, value in node.value)]
    return [node, *node.value] if isinstance(node, yaml.SequenceNode) else [node]

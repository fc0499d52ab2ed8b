"""The kinds of value in models.yaml. Each has a reader and a description in JSON Schema."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ..runtime._shared.errors import suggestion
from . import names
from .document import List, Map, Node, Scalar
from .model import Where
from .values import SWITCHES, as_written

Problems = list[tuple[Where, str]]
Schema = dict[str, Any]


class ParsedValue(NamedTuple):
    """A value that has been read, with its place in the file."""

    value: Any  # None when it was wrong, which has then been reported.
    where: Where


class Kind(Protocol):
    """One kind of value that a key can have."""

    def read(self, node: Node, where: Where, problems: Problems) -> Any:
        """Return the node's value, and add anything that is wrong with it to `problems`."""

    def schema(self) -> Schema:
        """Describe the valid values in JSON Schema."""


@dataclass(frozen=True)
class Text:
    """A single value, which `convert` reads or refuses with ValueError."""

    convert: Callable[[str], object] = str.strip
    describe: Schema = field(default_factory=lambda: {"type": "string"})
    is_path: bool = False
    is_name: bool = False  # If so, an unquoted boolean such as `wheel: true` is refused.

    def read(self, node: Node, where: Where, problems: Problems) -> object:
        if not isinstance(node, Scalar):
            problems.append((where, f"expected one value, but found {_describe(node)}."))
            return None
        if self.is_name and not node.is_quoted and node.text.lower() in (*SWITCHES, "y", "n"):
            problem = (
                f"this takes a name, and `{node.text}` is a YAML boolean. Give a name, or remove "
                "the key. If that really is the name, put it in quotes."
            )
            problems.append((where, problem))
            return None
        try:
            return self.convert(as_written(node) if self.is_path else node.text)
        except ValueError as error:
            problems.append((where, str(error)))
            return None

    def schema(self) -> Schema:
        return self.describe


def choice(options: Sequence[str], aliases: Mapping[str, str] | None = None) -> Text:
    """One of a few words. An alias is refused with a hint at the word that it means."""

    def convert(text: str) -> str:
        word = text.strip().lower()
        if word not in options:
            hint = suggestion((aliases or {}).get(word, word), options)
            raise ValueError(f"{text[:40]!r} is not one of {', '.join(options)}.{hint}")
        return word

    return Text(convert, {"enum": list(options)})


@dataclass(frozen=True)
class Key:
    """One key of a table, with the description that the JSON Schema shows."""

    name: str
    kind: Kind
    description: str
    required: bool = False


@dataclass(frozen=True)
class Table:
    """A mapping with known keys. Reads as {key: ParsedValue}."""

    keys: Sequence[Key]
    shorthand: str | None = None  # The key that a bare value stands for.
    holds_anchors: bool = False  # Whether other keys may exist only to define anchors.

    def read(self, node: Node, where: Where, problems: Problems) -> dict[str, ParsedValue] | None:
        known = {key.name: key for key in self.keys}
        if self.shorthand and isinstance(node, Scalar) and not node.is_null:
            return {
                self.shorthand: ParsedValue(
                    known[self.shorthand].kind.read(node, where, problems), where
                )
            }
        table = _as_map(node, where, problems)
        if table is None:
            return None
        found = {}
        for name, (line, value) in table.entries.items():
            here = where.below(name, line)
            if name in known:
                if not (isinstance(value, Scalar) and value.is_null):
                    found[name] = ParsedValue(known[name].kind.read(value, here, problems), here)
            elif not (self.holds_anchors and (name.startswith("x-") or name in table.aliased)):
                hint = suggestion(name, known) or f" The keys are {', '.join(known)}."
                problems.append((here, f"unknown key.{hint}"))
        for key in self.keys:
            if key.required and key.name not in found:
                problems.append(
                    (where, f"`{key.name}` is missing or empty. Add it. ({key.description})")
                )
        return found

    def schema(self) -> Schema:
        def described(key: Key) -> Schema:
            kind = key.kind.schema()
            allowed = kind if key.required else {"anyOf": [kind, {"type": "null"}]}
            return {"description": key.description, **allowed}

        table: Schema = {
            "type": "object",
            "properties": {key.name: described(key) for key in self.keys},
            "required": [key.name for key in self.keys if key.required],
            "additionalProperties": False,
        }
        if self.holds_anchors:
            table["patternProperties"] = {"^x-": {"description": "A place for YAML anchors."}}
        return {"anyOf": [{"type": "string"}, table]} if self.shorthand else table


@dataclass(frozen=True)
class NameMap:
    """A mapping whose keys are file names. Reads as {name: ParsedValue}."""

    check_name: Callable[[str], str]
    kind: Kind

    def read(self, node: Node, where: Where, problems: Problems) -> dict[str, ParsedValue] | None:
        table = _as_map(node, where, problems)
        if table is None:
            return None
        found = {}
        seen: dict[str, str] = {}
        for name, (line, value) in table.entries.items():
            here = where.below(name, line)
            other = seen.setdefault(names.case_folded(name), name)
            if other != name:
                clash = f"{name!r} and {other!r} are the same file where case is ignored."
                problems.append((here, f"{clash} Rename one."))
            checked = Text(self.check_name).read(Scalar(line, name), here, problems)
            found[str(checked or name)] = ParsedValue(self.kind.read(value, here, problems), here)
        return found

    def schema(self) -> Schema:
        return {"type": "object", "additionalProperties": self.kind.schema()}


@dataclass(frozen=True)
class ListOf:
    """A list, or one item alone. A list inside it, such as an alias of one, is spliced in."""

    kind: Kind

    def read(self, node: Node, where: Where, problems: Problems) -> list[Any]:
        if not isinstance(node, List):
            return [self.kind.read(node, where, problems)]
        return [
            value
            for index, item in enumerate(node.items)
            for value in self.read(
                item, Where(where.file, item.line, f"{where.key}[{index}]"), problems
            )
        ]

    def schema(self) -> Schema:
        item = self.kind.schema()
        return {"anyOf": [{"type": "array", "items": item}, item]}


@dataclass(frozen=True)
class OneOrMap:
    """A single value of one kind, or a mapping of another."""

    single: Kind
    mapping: Kind

    def read(self, node: Node, where: Where, problems: Problems) -> Any:
        return (self.mapping if isinstance(node, Map) else self.single).read(node, where, problems)

    def schema(self) -> Schema:
        return {"anyOf": [self.single.schema(), self.mapping.schema()]}


def _as_map(node: Node, where: Where, problems: Problems) -> Map | None:
    if isinstance(node, Scalar) and node.is_null:
        return Map(node.line, {})
    if not isinstance(node, Map):
        problems.append((where, f"expected `key: value` lines, but found {_describe(node)}."))
        return None
    for name, line, first in node.repeated:
        problems.append(
            (where.below(name, line), f"repeated key, first on line {first}. Keep one.")
        )
    return node


def _describe(node: Node) -> str:
    return {Scalar: "a single value", List: "a list", Map: "a mapping"}[type(node)]

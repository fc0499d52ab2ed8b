"""The kinds of value in models.yaml. Each has a reader and a description in JSON Schema."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Protocol

from ..runtime._shared.errors import suggestion
from .document import List, Map, Node, Scalar
from .names import case_folded
from .values import SWITCHES

KeyPath = tuple[str | int, ...]  # The keys and indexes that lead to a value.
Schema = dict[str, Any]


@dataclass(frozen=True)
class Where:
    """A line and key of models.yaml, which an error message starts with."""

    file: str
    line: int  # 0 if there is no line to point to.
    key: str = ""
    path: KeyPath = ()

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return f"{place}: {self.key}" if self.key else place

    def below(self, key: str | int, line: int) -> Where:
        """The place of a key, or of a list's item, that is nested in this one."""
        if isinstance(key, int):
            return Where(self.file, line, f"{self.key}[{key}]", (*self.path, key))
        shown = key if key.isprintable() and len(key) <= 80 else repr(key[:80])
        return Where(self.file, line, f"{self.key}.{shown}".removeprefix("."), (*self.path, key))


Problems = list[tuple[Where, str]]


class Kind(Protocol):
    """One kind of value that a key can have."""

    def read(self, node: Node, where: Where, problems: Problems) -> Any:
        """Return the node's value. If it is wrong, add to `problems` and return anything."""

    def schema(self) -> Schema:
        """Describe the valid values in JSON Schema."""


class Key(NamedTuple):
    """Makes a dataclass's field a key of models.yaml: `name: Annotated[type, Key(...)]`."""

    kind: Kind
    description: str
    required: bool = False


def keys_of(cls: type) -> dict[str, Key]:
    """The keys that a dataclass declares, by their names in models.yaml."""
    declared = ((each.name, getattr(each.type, "__metadata__", ())) for each in fields(cls))
    return {name.replace("_", "-"): keys[0] for name, keys in declared if keys}


@dataclass(frozen=True)
class Text:
    """A single value, which `convert` reads or refuses with ValueError."""

    convert: Callable[[str], object] = str.strip
    describe: Schema = field(default_factory=lambda: {"type": "string"})
    is_path: bool = False
    is_name: bool = False  # If so, an unquoted boolean such as `wheel: true` is refused.

    def read(self, node: Node, where: Where, problems: Problems) -> object:
        try:
            return self.convert(self._text_of(node))
        except ValueError as error:
            problems.append((where, str(error)))
            return None

    def _text_of(self, node: Node) -> str:
        if not isinstance(node, Scalar):
            raise ValueError(f"expected one value, but found {_describe(node)}.")
        if self.is_name and not node.is_quoted and node.text.lower() in (*SWITCHES, "y", "n"):
            raise ValueError(
                f"this takes a name, and `{node.text}` is a YAML boolean. Give a name, or remove "
                "the key. If that really is the name, put it in quotes."
            )
        # In the path "models\voice.onnx", \v was not meant as a vertical tab.
        literal = node.literal if self.is_path and node.literal else ""
        has_escape = re.search(r"\\[0abtnvfreN_LP]", literal.replace("\\\\", ""))
        return literal if has_escape else node.text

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
class Located:
    """A value of another kind, which `make` joins with its place in the file."""

    kind: Kind
    make: Callable[[Any, Where], object]

    def read(self, node: Node, where: Where, problems: Problems) -> object:
        before = len(problems)
        value = self.kind.read(node, where, problems)
        return self.make(value, where) if len(problems) == before else None

    def schema(self) -> Schema:
        return self.kind.schema()


@dataclass(frozen=True)
class Table:
    """A mapping with known keys. Reads as the keyword arguments of its dataclass."""

    keys: Mapping[str, Key]
    shorthand: str | None = None  # The key that a bare value stands for.
    holds_anchors: bool = False  # Whether other keys may exist only to define anchors.

    def read(self, node: Node, where: Where, problems: Problems) -> dict[str, Any]:
        if self.shorthand and isinstance(node, Scalar) and not node.is_null:
            here = replace(where, path=(*where.path, self.shorthand))
            return {self.shorthand: self.keys[self.shorthand].kind.read(node, here, problems)}
        if (table := _as_map(node, where, problems)) is None:
            return {}
        found = {}
        for name, value in table.values.items():
            here = where.below(name, table.keys[name].line)
            if name in self.keys:
                if not (isinstance(value, Scalar) and value.is_null):
                    found[name] = self.keys[name].kind.read(value, here, problems)
            elif not (self.holds_anchors and (name.startswith("x-") or name in table.aliased)):
                hint = suggestion(name, self.keys) or f" The keys are {', '.join(self.keys)}."
                problems.append((here, f"unknown key.{hint}"))
        problems += [
            (where, f"`{name}` is missing or empty. Add it. ({key.description})")
            for name, key in self.keys.items()
            if key.required and name not in found
        ]
        return {name.replace("-", "_"): value for name, value in found.items()}

    def schema(self) -> Schema:
        def described(key: Key) -> Schema:
            kind = key.kind.schema()
            allowed = kind if key.required else {"anyOf": [kind, {"type": "null"}]}
            return {"description": key.description, **allowed}

        table: Schema = {
            "type": "object",
            "properties": {name: described(key) for name, key in self.keys.items()},
            "required": [name for name, key in self.keys.items() if key.required],
            "additionalProperties": False,
        }
        if self.holds_anchors:
            table["patternProperties"] = {"^x-": {"description": "A place for YAML anchors."}}
        return {"anyOf": [{"type": "string"}, table]} if self.shorthand else table


@dataclass(frozen=True)
class NameMap:
    """A mapping whose keys are file names."""

    check_name: Callable[[str], str]
    kind: Kind

    def read(self, node: Node, where: Where, problems: Problems) -> dict[object, Any]:
        if (table := _as_map(node, where, problems)) is None:
            return {}
        found = {}
        seen: dict[str, str] = {}
        for name, span in table.keys.items():
            here = where.below(name, span.line)
            if (other := seen.setdefault(case_folded(name), name)) != name:
                clash = f"{name!r} and {other!r} are the same file where case is ignored."
                problems.append((here, f"{clash} Rename one."))
            checked = Text(self.check_name).read(Scalar(span, name), here, problems)
            found[checked] = self.kind.read(table.values[name], here, problems)
        return found

    def schema(self) -> Schema:
        return {"type": "object", "additionalProperties": self.kind.schema()}


@dataclass(frozen=True)
class ListOf:
    """A list, or one item alone. A list inside it, such as an alias of one, is spliced in."""

    kind: Kind

    def read(self, node: Node, where: Where, problems: Problems) -> tuple[Any, ...]:
        if not isinstance(node, List):
            return (self.kind.read(node, where, problems),)
        return tuple(
            value
            for index, item in enumerate(node.items)
            for value in self.read(item, where.below(index, item.span.line), problems)
        )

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
        return Map(node.span)
    if not isinstance(node, Map):
        problems.append((where, f"expected `key: value` lines, but found {_describe(node)}."))
        return None
    for key in node.repeated:
        problem = f"repeated key, first on line {node.keys[key.text].line}. Keep one."
        problems.append((where.below(key.text, key.span.line), problem))
    return node


def _describe(node: Node) -> str:
    return {Scalar: "a single value", List: "a list", Map: "a mapping"}[type(node)]

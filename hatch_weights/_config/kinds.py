"""The kinds of value in models.yaml. Each has a reader and a description in JSON Schema."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from ..runtime._shared.errors import suggestion
from .document import Node
from .names import case_folded
from .values import SWITCHES


@dataclass(frozen=True)
class Where:
    """A line and key of models.yaml, which an error message starts with."""

    file: str
    line: int  # 0 if there is no line to point to.
    key: str = ""
    path: tuple[str | int, ...] = ()  # The keys and indexes that lead to the value.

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


@dataclass(eq=False)
class Kind:
    """One kind of value that a key can have."""

    read: Callable[[Node, Where, Problems], Any]  # What is wrong is added to the problems.
    schema: dict[str, Any]

    def then(self, make: Callable[[Any, Where], object]) -> Kind:
        """This kind, with each valid value and its place passed through `make`."""

        def read(node: Node, where: Where, problems: Problems) -> object:
            before = len(problems)
            value = self.read(node, where, problems)
            return make(value, where) if len(problems) == before else None

        return Kind(read, self.schema)


class Key(NamedTuple):
    """Makes a dataclass's field a key of models.yaml: `name: Annotated[type, Key(...)]`."""

    kind: Kind
    description: str
    required: bool = False


def keys_of(cls: type) -> dict[str, Key]:
    """The keys that a dataclass declares, by their names in models.yaml."""
    declared = ((each.name, getattr(each.type, "__metadata__", ())) for each in fields(cls))
    return {name.replace("_", "-"): keys[0] for name, keys in declared if keys}


def text(
    convert: Callable[[str], object] = str.strip,
    *,
    is_path: bool = False,
    is_name: bool = False,
    **schema: object,
) -> Kind:
    """A single value, which `convert` reads or refuses with ValueError."""

    def text_of(node: Node) -> str:
        if isinstance(node.value, list | dict):
            raise ValueError(f"expected one value, but found {_describe(node)}.")
        if is_name and node.written.lower() in (*SWITCHES, "y", "n"):
            raise ValueError(
                f"this takes a name, and `{node.value}` is a YAML boolean. Give a name, or remove "
                "the key. If that really is the name, put it in quotes."
            )
        # In the path "models\voice.onnx", \v was not meant as a vertical tab.
        literal = node.written.partition('"')[2][:-1] if is_path and node.style == '"' else ""
        has_escape = re.search(r"\\[0abtnvfreN_LP]", literal.replace("\\\\", ""))
        return literal if has_escape else node.written if node.value is None else node.value

    def read(node: Node, where: Where, problems: Problems) -> object:
        try:
            return convert(text_of(node))
        except ValueError as error:
            problems.append((where, str(error)))
            return None

    return Kind(read, schema or {"type": "string"})


def choice(options: Sequence[str], aliases: Mapping[str, str] | None = None) -> Kind:
    """One of a few words. An alias is refused with a hint at the word that it means."""

    def convert(written: str) -> str:
        word = written.strip().lower()
        if word not in options:
            hint = suggestion((aliases or {}).get(word, word), options)
            raise ValueError(f"{written[:40]!r} is not one of {', '.join(options)}.{hint}")
        return word

    return text(convert, enum=list(options))


def table(keys: Mapping[str, Key], shorthand: str | None = None) -> Kind:
    """A mapping with known keys, read as keyword arguments. A bare value is the `shorthand` key."""

    def read(node: Node, where: Where, problems: Problems) -> dict[str, Any]:
        if shorthand and isinstance(node.value, str):
            here = replace(where, path=(*where.path, shorthand))
            return {shorthand: keys[shorthand].kind.read(node, here, problems)}
        found = {}
        for name, value, here in _entries(node, where, problems):
            is_aliased = any(part.is_aliased for part in (value, *value.children))
            holds_anchors = not where.path and (name.startswith("x-") or is_aliased)
            if name in keys and value.value is not None:
                found[name] = keys[name].kind.read(value, here, problems)
            elif name not in keys and not holds_anchors:
                hint = suggestion(name, keys) or f" The keys are {', '.join(keys)}."
                problems.append((here, f"unknown key.{hint}"))
        problems += [
            (where, f"`{name}` is missing or empty. Add it. ({key.description})")
            for name, key in keys.items()
            if key.required and name not in found and isinstance(node.value, dict | None)
        ]
        return {name.replace("-", "_"): value for name, value in found.items()}

    def described(key: Key) -> dict[str, Any]:
        optional = {"anyOf": [key.kind.schema, {"type": "null"}]}
        return {"description": key.description, **(key.kind.schema if key.required else optional)}

    schema = {
        "type": "object",
        "properties": {name: described(key) for name, key in keys.items()},
        "required": [name for name, key in keys.items() if key.required],
        "additionalProperties": False,
    }
    return Kind(read, {"anyOf": [{"type": "string"}, schema]} if shorthand else schema)


def by_name(check_name: Callable[[str], str], kind: Kind) -> Kind:
    """A mapping whose keys are file names."""

    def read(node: Node, where: Where, problems: Problems) -> dict[str, Any]:
        found = {}
        seen: dict[str, str] = {}
        for name, value, here in _entries(node, where, problems):
            if (other := seen.setdefault(case_folded(name), name)) != name:
                clash = f"{name!r} and {other!r} are the same file where case is ignored."
                problems.append((here, f"{clash} Rename one."))
            checked = text(check_name).read(Node(name), here, problems)
            found[checked] = kind.read(value, here, problems)
        return found

    return Kind(read, {"type": "object", "additionalProperties": kind.schema})


def list_of(kind: Kind) -> Kind:
    """A list, or one item alone. A list inside it, such as an alias of one, is spliced in."""

    def read(node: Node, where: Where, problems: Problems) -> tuple[Any, ...]:
        if not isinstance(node.value, list):
            return (kind.read(node, where, problems),)
        lists = (read(n, where.below(i, n.line), problems) for i, n in enumerate(node.value))
        return tuple(value for items in lists for value in items)

    return Kind(read, {"anyOf": [{"type": "array", "items": kind.schema}, kind.schema]})


def one_or_map(single: Kind, mapping: Kind) -> Kind:
    """A single value of one kind, or a mapping of another."""

    def read(node: Node, where: Where, problems: Problems) -> Any:
        return (mapping if isinstance(node.value, dict) else single).read(node, where, problems)

    return Kind(read, {"anyOf": [single.schema, mapping.schema]})


def _entries(node: Node, where: Where, problems: Problems) -> list[tuple[str, Node, Where]]:
    """A mapping's keys, each with its value and its place."""
    if not isinstance(node.value, dict | None):
        problems.append((where, f"expected `key: value` lines, but found {_describe(node)}."))
    for name, line in node.repeated:
        problem = f"repeated key, first on line {node.keys[name].line}. Keep one."
        problems.append((where.below(name, line), problem))
    items = node.value.items() if isinstance(node.value, dict) else ()
    return [(name, value, where.below(name, node.keys[name].line)) for name, value in items]


def _describe(node: Node) -> str:
    if isinstance(node.value, list | dict):
        return "a list" if isinstance(node.value, list) else "a mapping"
    return "a single value"

"""Edit a user's YAML or TOML file, and keep its comments and layout.

The caller gives the data that the file should hold. The edited text is parsed again, and is
returned only if it holds exactly that data. `write_together` then replaces the file.
"""

import difflib
import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import yaml

from ..runtime._shared.errors import WeightsError
from .document import Node, decode, parse

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Edit = tuple[int, int, str]  # Where some text starts and ends, and what replaces it.
_YAML_STYLE: dict[str, Any] = {"allow_unicode": True, "sort_keys": False, "width": sys.maxsize}
_NEWLINE = re.compile(r"\r\n?|\n")
_TOML_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\])*"|'[^']*'|\S""")


def yaml_lines(data: Mapping[str, object], step: int = 2) -> list[str]:
    """Data as the lines of a YAML block. Every YAML reader takes its text for that same text."""
    return str(yaml.safe_dump(data, indent=step, **_YAML_STYLE)).splitlines()


def edit_yaml(raw: bytes, wanted: Any, file: str) -> bytes | None:
    """The YAML file with new and changed keys, or None if it cannot be edited so.

    That happens where an alias or a `<<` merge makes one piece of text stand for several values.
    A bare value can become a mapping, in which it is the `source`.
    """
    text = decode(raw, file)
    edits = _YamlEditor(text).edits(parse(text, file), wanted, key=None)
    for start, end, new in sorted(set(edits), reverse=True):
        text = text[:start] + new + text[end:]
    return encode_if_intended(text, wanted, raw, file)


def encode_if_intended(text: str, wanted: Any, raw: bytes, file: str) -> bytes | None:
    """An edited YAML text in the encoding of `raw`, or None unless it holds the wanted data."""
    with suppress(WeightsError):
        if parse(text, file).data() == wanted:
            encoding = json.detect_encoding(raw)
            if raw.startswith((b"\xfe\xff", b"\0\0\xfe\xff")):  # Python's own BOM is little-endian.
                return f"\ufeff{text}".encode(f"{encoding}-be")
            return text.encode(encoding)
    return None


class _YamlEditor:
    """Finds the edits of a text that give its nodes other values."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._newline = match[0] if (match := _NEWLINE.search(text)) else "\n"
        indented = re.search(r"[\r\n]( +)[^ #\r\n]", text)
        self._step = len(indented[1]) if indented else 2

    def edits(self, node: Node, wanted: Any, key: Node | None) -> Iterator[Edit]:
        """`key` is the node's key, if the node is a value in a mapping."""
        value = node.value
        if node.data() == wanted:
            return
        if isinstance(value, list):
            for item, new in zip(value, wanted, strict=True):
                yield from self.edits(item, new, key=None)
        elif isinstance(value, dict) and value and value.keys() <= wanted.keys():
            for name, item in value.items():
                yield from self.edits(item, wanted[name], node.keys[name])
            if added := {name: new for name, new in wanted.items() if name not in value}:
                name = next((name for name in ("sha256", "source") if name in value), [*value][-1])
                yield self._add_after(value[name], added, node.keys[name].column)
        elif isinstance(value, str) and isinstance(wanted, dict):
            yield from self._expand(node, wanted, key)
        else:
            # The span of a block mapping has the comments below it too.
            end = node.children[-1].end if node.children and not node.is_flow else node.end
            yield node.start, end, " " * (node.start == end) + _rewritten(node, wanted)

    def _expand(self, node: Node, wanted: dict[str, Any], key: Node | None) -> Iterator[Edit]:
        """Turn a bare address into a mapping with `source` and more keys."""
        added = {name: value for name, value in wanted.items() if name != "source"}
        source = f"source: {_rewritten(node, wanted['source'])}"
        start, column = node.start, node.column
        if node.is_flow:
            yield start, node.end, f"{{{source}, {_flow(added)[1:]}"
            return
        if key and key.line == node.line:  # A block mapping cannot begin on its key's line.
            start, column = len(self._text[:start].rstrip()), key.column + self._step
            source = self._newline + " " * column + source
        yield start, node.end, source
        yield self._add_after(node, added, column)

    def _add_after(self, node: Node, added: dict[str, Any], column: int) -> Edit:
        """Add keys to the mapping that has this node as a value."""
        if node.is_flow:
            return node.end, node.end, f", {_flow(added)[1:-1]}"
        line_end = _NEWLINE.search(self._text, node.end)
        end = line_end.start() if line_end else len(self._text)
        lines = yaml_lines(added, self._step)
        return end, end, "".join(self._newline + " " * column + line for line in lines)


def _rewritten(node: Node, wanted: Any) -> str:
    """A node's text for another value. An address or a plain word keeps the node's quotes."""
    old, new = node.value, _flow(wanted)
    if wanted == old:
        return node.written
    if old and isinstance(old, str) and old in node.written and (wanted == new or "://" in wanted):
        return str(wanted).join(node.written.rsplit(old, 1))
    return new


def _flow(value: object) -> str:
    """A value on one line, in a form that is valid within [] or {} too."""
    return str(yaml.safe_dump([value], default_flow_style=True, **_YAML_STYLE)).strip()[1:-1]


def parse_toml(raw: bytes, file: object) -> dict[str, Any]:
    """The data of a TOML file. Floats stay text, so that `nan` equals itself."""
    try:
        return tomllib.loads(raw.decode("utf-8-sig"), parse_float=str)
    except ValueError as error:
        raise WeightsError(f"{file} cannot be read: {error}. Correct it.") from None


def edit_toml(raw: bytes, wanted: dict[str, Any], file: str) -> bytes:
    """The TOML file with new keys and changed values. New tables go at its end."""
    import tomlkit

    if (old := parse_toml(raw, file)) == wanted:
        return raw
    with suppress(ValueError, WeightsError, tomlkit.exceptions.TOMLKitError):
        # Line ends that are all CRLF are restored at the end, since tomlkit adds lines with LF.
        newline = "\r\n" if raw.count(b"\r\n") == raw.count(b"\n") > 0 else "\n"
        document = tomlkit.parse(raw.decode().replace(newline, "\n"))
        tables = "".join(_update_table(document, old, wanted, ()))
        text = tomlkit.dumps(document)
        text += "\n" + tables if tables and not text.endswith("\n") else tables
        edited = text.replace("\n", newline).encode()
        if parse_toml(edited, file) == wanted:
            return edited
    raise WeightsError(
        f"{file} cannot be edited without changing something else in it, and was left as it is. "
        f"Give it these values yourself:\n{tomlkit.dumps(_difference(old, wanted))}"
    )


def _difference(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _difference(old.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in new.items()
        if value != old.get(key)
    }


def _update_table(table: Any, old: Any, new: Any, path: tuple[str, ...]) -> Iterator[str]:
    """Edit a table in place. Yields the text of each table that has to be added below it."""
    import tomlkit

    is_inline = isinstance(table, tomlkit.items.InlineTable)  # No header can extend one of these.
    for key, value in new.items():
        if value == old.get(key):
            continue
        if isinstance(value, dict) and key in old:
            yield from _update_table(table[key], old[key], value, (*path, key))
        elif isinstance(value, dict) and not is_inline:
            yield from _new_tables(value, (*path, key))
        elif isinstance(value, list) and key in old:
            _update_array(table, key, old[key], value)
        else:
            table[key] = _toml_item(value, is_inline)


def _new_tables(data: dict[str, Any], path: tuple[str, ...]) -> Iterator[str]:
    import tomlkit

    tables = {key: value for key, value in data.items() if isinstance(value, dict)}
    values = {key: _toml_item(value, False) for key, value in data.items() if key not in tables}
    if values or not tables:
        yield f"\n[{tomlkit.key(path).as_string()}]\n{tomlkit.dumps(values)}"
    for key, table in tables.items():
        yield from _new_tables(table, (*path, key))


def _update_array(table: Any, key: str, old: list[Any], new: list[Any]) -> None:
    import tomlkit

    # tomlkit appends with no comma if the last item has none and a comment follows it.
    text = table[key].as_string()
    *_, last = (token for token in _TOML_TOKEN.finditer(text[:-1]) if token[0][0] != "#")
    if last[0] not in "[," and "#" in text[last.end() :] and old[-1:] != new[-1:]:
        table[key] = tomlkit.array(f"{text[: last.end()]},{text[last.end() :]}")
    array = table[key]
    matcher = difflib.SequenceMatcher(None, [*map(repr, old)], [*map(repr, new)], autojunk=False)
    for action, start, end, first, stop in reversed(matcher.get_opcodes()):
        for index, value in enumerate(new[first:stop] if action != "equal" else (), start):
            if index < end:
                array[index] = _toml_item(value, True)  # The comment on its line stays.
            else:
                array.insert(index, _toml_item(value, True))
        for index in reversed(range(start + stop - first, end)):
            del array[index]


def _toml_item(value: Any, is_inline: bool) -> Any:
    """A value for tomlkit, in which each table is inline."""
    import tomlkit

    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({key: _toml_item(each, True) for key, each in value.items()})
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(_toml_item(each, True) for each in value)
        return array.multiline(len(value) > 2 and not is_inline)
    return value

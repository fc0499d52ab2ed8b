"""Core metadata, as in a wheel's METADATA and an sdist's PKG-INFO."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from email.parser import HeaderParser

from .._config.names import project_name
from .._content import Blob, read_all
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.manifest import WheelPin


@dataclass(frozen=True)
class Metadata:
    """A wheel's METADATA file, with the fields that the build reads."""

    member: str
    text: bytes
    name: str  # Normalized.
    version: str
    requires_python: str
    requirements: tuple[str, ...]

    @classmethod
    def from_members(cls, members: Mapping[str, Blob]) -> Metadata:
        member = next((n for n in members if re.fullmatch(r"[^/]+\.dist-info/METADATA", n)), None)
        if member is None:
            raise WeightsError("The wheel has no METADATA. Build it again.")
        text = read_all(members[member])
        fields = HeaderParser().parsestr(text.decode(errors="replace"))
        name, version, python = (fields.get(k, "") for k in ("Name", "Version", "Requires-Python"))
        requirements = tuple(fields.get_all("Requires-Dist", []))
        return cls(member, text, project_name(name), version, python, requirements)


def compose(name: str, version: str, fields: Iterable[tuple[str, str]] = ()) -> bytes:
    """Write a METADATA file. Each value is put on one line, so it cannot begin another field."""
    lines = [("Metadata-Version", "2.4"), ("Name", name), ("Version", version), *fields]
    return "".join(f"{key}: {' '.join(value.split())}\n" for key, value in lines).encode()


def _requirement_of(pin: WheelPin) -> str:
    marker = f"; extra == '{pin['extra']}'" if pin["extra"] else ""
    return f"{pin['name']}=={pin['version']}{marker}"


def exact_version(requirement: str) -> str | None:
    """The version that a requirement pins with `==`, if that is all it asks of the version."""
    match = re.fullmatch(r"[\w\s.-]+(?:\[.*\])?[\s(]*==\s*([\w.!+-]+)[\s)]*(?:;.*)?", requirement)
    return match[1] if match else None


def extras_of(requirement: str) -> list[str]:
    """The normalized extras that a requirement such as `app[voice, ocr]` asks for."""
    match = re.match(r"[\w\s.-]+\[(.*?)\]", requirement)
    return list(map(project_name, match[1].split(","))) if match else []


def requirements_by_extra(text: bytes) -> dict[str | None, list[str]]:
    """A METADATA file's requirements without their markers. Those of no extra are under None."""
    found: dict[str | None, list[str]] = {}
    for item in HeaderParser().parsestr(text.decode(errors="replace")).get_all("Requires-Dist", []):
        found.setdefault(_extra_in_marker(item), []).append(item.partition(";")[0].strip())
    return found


def _extra_in_marker(requirement: str) -> str | None:
    match = re.search(r"""\bextra\s*==\s*['"](.+?)['"]""", requirement.partition(";")[2])
    return project_name(match[1]) if match else None


def with_pins(text: bytes, pins: Iterable[WheelPin], extras: Iterable[str]) -> bytes:
    """Add the model wheels' pins and extras to METADATA, replacing any earlier lines for them."""
    pins, extras = list(pins), list(dict.fromkeys(extras))
    newline = b"\r\n" if text.partition(b"\n")[0].endswith(b"\r") else b"\n"
    header, gap, body = text.partition(newline * 2)
    places = {(pin["name"], pin["extra"]) for pin in pins}
    wheels = {name for name, _ in places}

    def is_replaced(line: bytes) -> bool:
        key, _, value = line.decode(errors="replace").partition(":")
        name = project_name(value)
        if key.lower() == "requires-dist" and name in wheels:
            # A looser requirement in another extra is the user's own, and stays.
            return bool(exact_version(value)) or (name, _extra_in_marker(value)) in places
        return key.lower() == "provides-extra" and name in extras

    lines = [line for line in header.removesuffix(newline).split(newline) if not is_replaced(line)]
    lines += [f"Provides-Extra: {extra}".encode() for extra in extras]
    lines += dict.fromkeys(f"Requires-Dist: {_requirement_of(pin)}".encode() for pin in pins)
    return newline.join(lines) + (gap or newline) + body

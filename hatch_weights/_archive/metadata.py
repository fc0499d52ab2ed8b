"""Core metadata, as in a wheel's METADATA and an sdist's PKG-INFO."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from email.parser import HeaderParser
from typing import NamedTuple

from .._config.names import project_name
from ..runtime._shared.errors import WeightsError
from .content import Blob, read_all


class Metadata(NamedTuple):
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

"""Where a wheel keeps its SBOM (PEP 770), and what `check` and `inspect` read back from it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .._content import Blob, read_all
from ..runtime._shared.errors import WeightsError
from .reading import REBUILD

PATH = "sboms/hatch-weights.cdx.json"  # From the .dist-info folder.
# The names of CycloneDX properties.
ALLOWED_LICENSES = "hatch-weights:policy:licenses"
ORIGIN = "hatch-weights:origin"

_MEMBER = re.compile(rf"[^/]+\.dist-info/{re.escape(PATH)}")


@dataclass(frozen=True)
class SbomFacts:
    """The facts that only the SBOM records. Both are empty for a wheel without an SBOM."""

    allowed_licenses: tuple[str, ...] | None  # The `policy.licenses` that it was built with.
    origins: Mapping[str, str]  # By model name.

    @classmethod
    def from_members(cls, members: Mapping[str, Blob]) -> SbomFacts:
        member = next(filter(_MEMBER.fullmatch, members), None)
        if member is None:
            return cls(None, {})
        try:
            document = json.loads(read_all(members[member]))
            policy = _property(document["metadata"], ALLOWED_LICENSES)
            origins = {each["name"]: _property(each, ORIGIN) for each in document["components"]}
            return cls(
                None if policy is None else tuple(map(str, json.loads(policy))),
                {name: origin for name, origin in origins.items() if origin},
            )
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise WeightsError(f"{member} is damaged ({error!r}). {REBUILD}") from None


def _property(holder: Any, name: str) -> str | None:
    values = (each["value"] for each in holder.get("properties", ()) if each["name"] == name)
    return next(map(str, values), None)

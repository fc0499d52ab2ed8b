"""Add the hook to a pyproject.toml, keeping its comments and layout."""

from __future__ import annotations

import json
from importlib.metadata import distribution
from typing import Any

import tomlkit

from .. import _urls
from ..runtime._shared.errors import WeightsError
from .project import TABLE, project_name

_NAME = "hatch-weights"
_BACKEND = "hatchling.build"


def own_requirement() -> str:
    """A requirement for this very copy. On PyPI, the bare name is not ours."""
    origin = json.loads(distribution(_NAME).read_text("direct_url.json") or "{}")
    if "url" not in origin:
        return _NAME
    url = origin["url"]
    if not url.startswith(("file:", "ssh://git@")):
        url = _urls.public(url)
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if subdirectory := origin.get("subdirectory"):
        url += f"#subdirectory={subdirectory}"
    return f"{_NAME} @ {url}"


def with_hook(text: str, requirement: str) -> str:
    is_crlf = "\r\n" in text
    document: Any = tomlkit.parse(text.replace("\r\n", "\n"))
    system = document.get("build-system", {})
    if system.get("build-backend", _BACKEND) != _BACKEND:
        raise WeightsError(
            f"pyproject.toml builds with {system['build-backend']}, and the hook needs Hatchling. "
            f'Set build-backend = "{_BACKEND}" and requires = ["hatchling"], then run this again.'
        )
    before = tomlkit.dumps(document)
    system = document.setdefault("build-system", tomlkit.table())
    requires = system.setdefault("requires", tomlkit.array())
    present = set(map(project_name, requires))
    for name, item in (("hatchling", "hatchling"), (_NAME, requirement)):
        if name not in present:
            requires.append(item)
    system.setdefault("build-backend", _BACKEND)
    edited = tomlkit.dumps(document)

    build = document.get("tool", {}).get("hatch", {}).get("build", {})
    wheel = build.get("targets", {}).get("wheel", {})
    if "weights" not in build.get("hooks", {}) and "weights" not in wheel.get("hooks", {}):
        edited = _with_table(edited)
    if edited == before:
        return text
    return edited.replace("\n", "\r\n") if is_crlf else edited


def _with_table(text: str) -> str:
    document: Any = tomlkit.parse(text)
    table = document
    for key in ("tool", "hatch", "build", "hooks", "weights"):
        if isinstance(table, tomlkit.items.InlineTable):  # No header can extend one of these.
            table = table.setdefault(key, tomlkit.inline_table())
        elif key in table:
            table = table[key]
        else:
            return f"{text.rstrip()}\n\n{TABLE}\n"
    return tomlkit.dumps(document)

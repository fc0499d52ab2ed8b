"""Add the hook to a project's pyproject.toml or hatch.toml, keeping comments and layout."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from importlib.metadata import distribution
from typing import Any

import tomlkit

from .._config import urls
from .._config.names import project_name
from ..runtime._shared.errors import WeightsError
from .project import BACKEND, Pyproject

_NAME = "hatch-weights"


def installed_requirement() -> str:
    """A requirement for the path or commit that hatch-weights was installed from.

    The bare name is the last resort, because the project is not on PyPI.
    """
    origin = json.loads(distribution(_NAME).read_text("direct_url.json") or "{}")
    if "url" not in origin:
        return _NAME
    url = origin["url"]
    if not url.startswith(("file:", "ssh://git@")):
        url = urls.public(url)
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if subdirectory := origin.get("subdirectory"):
        url += f"#subdirectory={subdirectory}"
    return f"{_NAME} @ {url}"


def edits_for_hook(pyproject: Pyproject, requirement: str) -> dict[str, str]:
    """The new text of each file that has to change for the hook to run."""
    root, settings = pyproject.root, pyproject.settings
    if settings is not None and settings.get("enable-by-default") is False:
        raise WeightsError(
            f"{root / 'pyproject.toml'}: the hook has `enable-by-default = false`, so a build "
            "would leave the models out. Remove that line, then run this again."
        )
    steps: list[tuple[str, Callable[[str], str]]] = []
    steps.append(("pyproject.toml", partial(_with_requirement, requirement)))
    if settings is None:
        # A `build` table in hatch.toml replaces the whole of pyproject.toml's.
        own = root / "hatch.toml"
        if own.is_file() and "build" in tomlkit.parse(own.read_bytes().decode()):
            steps.append((own.name, partial(_with_table, "build.hooks.weights")))
        else:
            steps.append(("pyproject.toml", partial(_with_table, "tool.hatch.build.hooks.weights")))
    edits: dict[str, str] = {}
    for name, edit in steps:
        text = edits.get(name) or (root / name).read_bytes().decode()
        plain = text.replace("\r\n", "\n")
        if (edited := edit(plain)) != plain:
            edits[name] = edited.replace("\n", "\r\n") if plain != text else edited
    return edits


def _with_requirement(requirement: str, text: str) -> str:
    document: Any = tomlkit.parse(text)
    before = tomlkit.dumps(document)
    system = document.setdefault("build-system", tomlkit.table())
    requires = system.setdefault("requires", tomlkit.array())
    present = set(map(project_name, requires))
    for name, item in (("hatchling", "hatchling"), (_NAME, requirement)):
        if name not in present:
            requires.append(item)
    system.setdefault("build-backend", BACKEND)
    return text if (edited := tomlkit.dumps(document)) == before else edited


def _with_table(name: str, text: str) -> str:
    document: Any = tomlkit.parse(text)
    table = document
    for key in name.split("."):
        if isinstance(table, tomlkit.items.InlineTable):  # No header can extend one of these.
            table = table.setdefault(key, tomlkit.inline_table())
        elif key in table:
            table = table[key]
        else:
            return f"{text.rstrip()}\n\n[{name}]\n"
    return tomlkit.dumps(document)

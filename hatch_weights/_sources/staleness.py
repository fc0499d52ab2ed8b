"""Notice that the sources of an editable install have changed since it was built.

Only an editable wheel carries this file, as the loader's `_editable` module.
"""

from __future__ import annotations

import glob
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

NAME = "editable.json"


class Watched(TypedDict):
    """A source file as it was when the editable wheel was built."""

    size: int
    modified: int
    sha256: str


class Editable(TypedDict):
    """The content of editable.json."""

    package: str
    project: str
    root: str
    files: dict[str, Watched]
    patterns: dict[str, list[str]]  # The files that each glob or folder matched.


def files_matching(pattern: str) -> list[str]:
    """The files that a glob matches. As in a shell, hidden files do not count."""
    found = {path for path in _expand(pattern) if not os.path.isdir(path)}
    return sorted(path for path in found if "__pycache__" not in Path(path).parts)


def _expand(pattern: str) -> Iterator[str]:
    """Expand `**` here, because glob's own follows symbolic links round in circles."""
    head, stars, tail = f"{pattern}/".partition("/**/")
    if not stars:
        yield from glob.glob(pattern)
        return
    for top in glob.glob(f"{head}/"):
        for folder in _folders_below(top, set(), is_linked=False):
            yield from _expand(f"{glob.escape(folder)}/{tail.rstrip('/') or '*'}")


def _folders_below(folder: str, seen: set[Path], *, is_linked: bool) -> Iterator[str]:
    """Skip a link to a folder above it, and a link behind a link to a folder already seen."""
    yield folder.rstrip("/\\")
    here = Path(folder).resolve()
    seen.add(here)
    for child in sorted(glob.glob(f"{glob.escape(folder)}/*/")):
        target = Path(child).resolve()
        is_link = target != here / Path(child).name
        if not (is_link and (here.is_relative_to(target) or (is_linked and target in seen))):
            yield from _folders_below(child.rstrip("/\\"), seen, is_linked=is_linked or is_link)


def check() -> str | None:
    """What to tell the user, if the models are out of date."""
    install: Editable = json.loads(Path(__file__).with_name(NAME).read_bytes())
    changed = [path for path, before in install["files"].items() if _differs(Path(path), before)]
    for pattern, before_paths in install["patterns"].items():
        changed += sorted(set(files_matching(pattern)) - set(before_paths))
    if changed:
        return (
            f"{changed[0]} has changed since {install['project']} was installed in editable mode, "
            "so its models are out of date. Install it again, with the tool that you used:\n"
            f'  pip install -e "{install["root"]}"\n'
            f"  uv sync --reinstall-package {install['project']}\n"
            "  hatch env remove"
        )
    return None


def _differs(path: Path, before: Watched) -> bool:
    try:
        status = path.stat()
        if status.st_size != before["size"]:
            return True
        if status.st_mtime_ns == before["modified"]:
            return False
        hasher = hashlib.sha256()
        with path.open("rb") as file:  # A checkout can touch a file without changing it.
            while block := file.read(1 << 20):
                hasher.update(block)
        return hasher.hexdigest() != before["sha256"]
    except OSError:
        return True

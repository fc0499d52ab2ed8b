"""Notice that the sources of an editable install have changed since it was built.

Only an editable wheel carries this file, as the loader's `_editable` module.
"""

from __future__ import annotations

import glob
import hashlib
import json
import os
from pathlib import Path
from typing import TypedDict

NAME = "editable.json"


class Watched(TypedDict):
    size: int
    modified: int
    sha256: str


class Editable(TypedDict):
    package: str
    project: str
    root: str
    files: dict[str, Watched]
    patterns: dict[str, list[str]]  # The files that each glob or folder matched.


def matches(pattern: str) -> list[str]:
    """The files that a glob stands for. As in a shell, hidden files do not count."""
    found = glob.glob(pattern, recursive=True)
    return sorted(
        path for path in found if not os.path.isdir(path) and "__pycache__" not in Path(path).parts
    )


def check() -> str | None:
    """What to tell the user, if the models are out of date."""
    install: Editable = json.loads(Path(__file__).with_name(NAME).read_bytes())
    changed = [path for path, before in install["files"].items() if _differs(Path(path), before)]
    for pattern, before_paths in install["patterns"].items():
        changed += sorted(set(matches(pattern)) - set(before_paths))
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

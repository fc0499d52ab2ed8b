"""Paths as models.yaml gives them, on disk and in the sdist.

An sdist cannot hold anything above its root, so it keeps such sources in a folder of their own,
and a build from that sdist looks for them there.
"""

from __future__ import annotations

import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path

OUTSIDE = "_outside_sources"
_ANCHORED = re.compile(r"/|~/|[A-Za-z]:/")


def is_anchored(path: str) -> bool:
    return bool(_ANCHORED.match(path))


def join(folder: str, path: str) -> str:
    """A normalized path from the project's root, or an absolute one."""
    return posixpath.normpath(path if is_anchored(path) else posixpath.join(folder, path))


def archive_name(path: str) -> str:
    if is_anchored(path):
        return f"{OUTSIDE}/absolute/{path.replace(':', '').lstrip('/')}"
    parts = path.split("/")
    if ups := parts.count(".."):
        return "/".join([OUTSIDE, f"up{ups}", *parts[ups:]])
    return path


@dataclass(frozen=True)
class ProjectFolder:
    """The folder that a project is built in: its repository, or an unpacked sdist."""

    root: Path
    may_be_sdist: bool = True

    @property
    def is_sdist(self) -> bool:
        return self.may_be_sdist and (self.root / "PKG-INFO").is_file()

    def locate(self, path: str) -> Path:
        if self.may_be_sdist and (self.root / OUTSIDE).is_dir():
            return self.root / archive_name(path)
        return self.root / (os.path.expanduser(path) if path.startswith("~/") else path)

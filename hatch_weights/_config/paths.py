"""Paths as models.yaml gives them, on disk and in the sdist.

An sdist cannot hold anything above its root, so it keeps such sources in a folder of their own,
and a build from that sdist looks for them there.
"""

import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path

OUTSIDE = "_outside_sources"
# An sdist leaves out the models that have wheels, and carries their manifest entries in this file.
PINS = "_model_wheels.json"
_ANCHORED = re.compile(r"/|~/|[A-Za-z]:/")


def is_anchored(path: str) -> bool:
    """Whether a path is absolute or starts at the home folder."""
    return bool(_ANCHORED.match(path))


def join(folder: str, path: str) -> str:
    """A normalized path from the project's root, or an absolute one."""
    return posixpath.normpath(path if is_anchored(path) else posixpath.join(folder, path))


def archive_name(path: str) -> str:
    """Where an sdist keeps the file at this path."""
    if is_anchored(path):
        return f"{OUTSIDE}/absolute/{path.replace(':', '').lstrip('/')}"
    parts = path.split("/")
    if ups := parts.count(".."):
        return "/".join([OUTSIDE, f"up{ups}", *parts[ups:]])
    return path


def is_added_by_sdist(name: str) -> bool:
    """Whether a path from an sdist's root is one that the project's repository does not have."""
    return name.partition("/")[0] in (OUTSIDE, PINS)


def is_environment(folder: Path) -> bool:
    """Whether a folder is a virtual environment or a conda environment."""
    return any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))


@dataclass(frozen=True)
class ProjectFolder:
    """The folder that a project is built in: its repository, or an unpacked sdist."""

    root: Path
    may_be_sdist: bool = True

    @property
    def is_sdist(self) -> bool:
        return self.may_be_sdist and (self.root / "PKG-INFO").is_file()

    def lies_in(self, path: str) -> bool:
        """Whether this path is the project's own folder, or a folder above it."""
        return self.root.resolve().is_relative_to(self.locate(path).resolve())

    def locate(self, path: str) -> Path:
        """The file at a path that is given from the project's root."""
        if self.may_be_sdist and (self.root / OUTSIDE).is_dir():
            return self.root / archive_name(path)
        return self.root / (os.path.expanduser(path) if path.startswith("~/") else path)

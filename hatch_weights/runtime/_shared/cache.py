"""The cache folder: where it is, whom it belongs to, and how entries leave it."""

from __future__ import annotations

import os
import shutil
import stat
import sys
import time
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from .errors import CacheUnavailableError
from .lock import locked

VARIABLE = "HATCH_WEIGHTS_CACHE_DIR"
RELOCATE = f"Set {VARIABLE} to a writable folder of this user's, with free space."

DAY = 24 * 60 * 60


def root() -> Path:
    if chosen := os.environ.get(VARIABLE):
        return Path(os.path.expanduser(chosen)).absolute()
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/AppData/Local")
    elif sys.platform == "darwin":
        base = os.path.expanduser("~/Library/Caches")
    else:
        base = os.environ.get("XDG_CACHE_HOME", "")
        base = base if os.path.isabs(base) else os.path.expanduser("~/.cache")
    if not os.path.isabs(base):
        raise CacheUnavailableError(f"This user has no home folder for a cache. {RELOCATE}")
    return Path(base, "hatch-weights")


def area(name: str) -> Path:
    """A folder of the cache. A new one is private to this user."""
    folder = root() / name
    try:
        if not folder.is_dir():
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise unwritable(folder, error) from None
    return folder


def trusted_area(name: str) -> Path:
    """For entries that are used without hashing them: only this user or root can write there."""
    folder = area(name)
    status = folder.stat()
    # On Windows the profile's ACL does this job.
    if sys.platform != "win32" and (
        status.st_uid not in (0, os.geteuid()) or status.st_mode & stat.S_IWOTH
    ):
        raise CacheUnavailableError(f"Another user can write to the cache {folder}. {RELOCATE}")
    return folder


def unwritable(path: Path, error: OSError) -> CacheUnavailableError:
    cause = error.strerror or error
    return CacheUnavailableError(f"The cache {path} cannot be written: {cause}. {RELOCATE}")


def entries(name: str) -> list[Path]:
    """The entries of an area, whole or not. Creates nothing."""
    try:
        return sorted(path for path in (root() / name).iterdir() if path.suffix != ".lock")
    except (OSError, CacheUnavailableError):
        return []


def writing(entry: Path, *, wait: bool = True) -> AbstractContextManager[None]:
    """Hold the lock that covers an entry and its `.partial` twin."""
    return locked(entry.with_suffix(".lock"), wait=wait)


def discard(entry: Path) -> None:
    """Remove an entry whose lock is held. Processes that have mapped its files keep them."""
    partial = entry.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    if entry != partial:
        # It vanishes in one step. Windows refuses this while its files are open, which is right.
        with suppress(FileNotFoundError):
            entry.rename(partial)
        shutil.rmtree(partial, ignore_errors=True)


def evict(entry: Path) -> None:
    """Remove an entry unless it is being written or cannot be removed."""
    with suppress(OSError), writing(entry, wait=False):
        discard(entry)


def age(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except OSError:
        return 0


def mark_used(path: Path) -> None:
    if age(path) > DAY:
        with suppress(OSError):  # The cache may be read-only.
            os.utime(path)


def is_unused(path: Path) -> bool:
    return age(path) > 30 * DAY


def flush(path: Path) -> None:
    """Reach the disk before a rename publishes the file, or a power cut could leave it hollow."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())

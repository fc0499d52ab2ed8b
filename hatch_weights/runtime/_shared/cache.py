"""The cache folder: where it is, whom it belongs to, and how entries enter and leave it.

An entry is a folder that is named for its key and holds a marker file. Nothing else is ever
removed, since the user may have pointed the cache at a folder with files of their own.
"""

import os
import re
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from .disk import remove_folder
from .errors import CacheUnavailableError
from .lock import Lease, locked, without_leases

VARIABLE = "HATCH_WEIGHTS_CACHE_DIR"
GROUP_VARIABLE = "HATCH_WEIGHTS_CACHE_GROUP"
RELOCATE = f"Set {VARIABLE} to a writable folder of this user's, with free space."
DAY = 24 * 60 * 60

AREA = "entries"
PATIENCE = 10  # Seconds for which the holder of an entry's lock may show no sign of life.
_MARKER = "hatch-weights-entry"
# A key, then what tells apart the entries for one key, or the drafts.
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{8}|\.[0-9a-f]{8}\.partial)?")

# For the entries whose paths were handed out, and so may be opened at any later time.
lifelong_leases: dict[Path, Lease] = {}


def root() -> Path:
    """The cache's folder, which may not exist yet."""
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


def _require_trust() -> None:
    """Entries are used without hashing them, so only this user or root may be able to write any."""
    folder = area(AREA)
    if sys.platform != "win32":  # On Windows the profile's ACL does this job.
        try:
            status, above = folder.stat(), folder.parent.stat()
        except OSError as error:
            raise unwritable(folder, error) from None
        is_ours = status.st_uid in (0, os.geteuid()) or _has_trusted_group(status)
        is_open = not is_ours or status.st_mode & stat.S_IWOTH
        # A folder that is open to all, such as a container's volume, may hold a private area.
        # One that is open to a group is meant to be that group's cache.
        is_a_groups = not above.st_mode & stat.S_IWOTH and _shared_group_can_write(above)
        if is_open or is_a_groups or _shared_group_can_write(status):
            trust = f" To trust all of its group, set {GROUP_VARIABLE}={above.st_gid}."
            fix = RELOCATE if is_open else RELOCATE + trust
            raise CacheUnavailableError(f"Another user can write to the cache {folder}. {fix}")


if sys.platform != "win32":

    def _has_trusted_group(status: os.stat_result) -> bool:
        """Kubernetes makes an `fsGroup` volume writable for that group again at each mount."""
        return os.environ.get(GROUP_VARIABLE, "").strip() == str(status.st_gid)

    def _shared_group_can_write(status: os.stat_result) -> bool:
        if not status.st_mode & stat.S_IWGRP or _has_trusted_group(status):
            return False
        import grp
        import pwd

        try:  # Many systems give each user a group of their own, and a umask that lets it write.
            owner, group = pwd.getpwuid(status.st_uid).pw_name, grp.getgrgid(status.st_gid)
        except KeyError:
            return True
        return {group.gr_name, *group.gr_mem} != {owner}


def unwritable(path: Path, error: OSError) -> CacheUnavailableError:
    """The error to raise when a write to the cache fails."""
    if isinstance(error, TimeoutError):
        return CacheUnavailableError(f"{error} Resume or end that process.")
    if isinstance(error, BlockingIOError):
        return CacheUnavailableError(f"{path} is in use by another process. Stop it and try again.")
    cause = error.strerror or error
    return CacheUnavailableError(f"The cache {path} cannot be written: {cause}. {RELOCATE}")


def path_for(key: str) -> Path:
    """Where the entry for this key is or will be. This creates nothing."""
    return root() / AREA / key


def entries(prefix: str = "") -> list[Path]:
    """The entries whose key starts like this, and their drafts, whose suffix is `.partial`."""
    try:
        folder = root() / AREA
        names = (n for n in os.listdir(folder) if n.startswith(prefix) and _ENTRY_NAME.fullmatch(n))
        return [folder / name for name in sorted(names) if is_entry(folder / name)]
    except (OSError, CacheUnavailableError):
        return []


def drafts_of(entry: Path) -> list[Path]:
    """While the entry's lock is held, its drafts are those of processes that died."""
    return [draft for draft in entries(key_of(entry)) if draft.suffix]


def is_entry(folder: Path) -> bool:
    """Whether the loader made this folder, which its marker file shows."""
    return os.path.exists(folder / _MARKER)


def writing(entry: Path, *, wait: bool = True) -> AbstractContextManager[None]:
    """Hold the lock that covers the entries for one key, and their drafts.

    Raises TimeoutError if its holder seems to be suspended, or without `wait`, BlockingIOError.
    """
    _require_trust()
    lock = entry.with_name(f"{key_of(entry)}.lock")
    return locked(lock, patience=PATIENCE) if wait else locked(lock, wait=False)


def new_draft(entry: Path) -> Path:
    """A folder to fill and then rename to `entry`, whose lock is held."""
    draft = _draft_path(entry)
    draft.mkdir()
    (draft / _MARKER).touch()
    return draft


@contextmanager
def drafting(entry: Path) -> Iterator[Path]:
    """A new draft that is left behind only if the process is killed or made to exit."""
    draft = new_draft(entry)
    try:
        yield draft
    except (Exception, KeyboardInterrupt):
        with suppress(OSError):
            discard(draft)
        raise


def lease(entry: Path) -> Lease:
    """Keep other processes from removing an entry that can be trusted. Raises if it is gone."""
    held = Lease(entry / _MARKER)
    _require_trust()
    return held


def discard(entry: Path, *, is_damaged: bool = False) -> None:
    """Remove an entry whose lock is held. Processes that have mapped its files keep them.

    Raises BlockingIOError if it is leased, unless it is damaged and the system can do without it.
    """
    if not entry.exists():
        return
    if is_damaged:
        lifelong_leases.pop(entry, None)
    ignores_leases = (is_damaged and sys.platform != "win32") or not is_entry(entry)
    with nullcontext() if ignores_leases else without_leases(entry / _MARKER):
        doomed = entry.rename(_draft_path(entry))  # So that it vanishes in one step.
    # The marker goes last, so that what cannot be removed now is still known to be ours later.
    with suppress(OSError):
        for path in [path for path in doomed.iterdir() if path.name != _MARKER]:
            if path.is_dir():
                remove_folder(path)
            else:
                path.unlink()
        remove_folder(doomed)


def age(path: Path) -> float:
    """The seconds since a file was last modified, or 0 if it is gone."""
    try:
        return time.time() - path.stat().st_mtime
    except OSError:
        return 0


def key_of(entry: Path) -> str:
    """The part of a name that the entries for one key and their drafts have in common."""
    return re.split("[-.]", entry.name)[0]


def _draft_path(entry: Path) -> Path:
    # Each has a new name, so that one which Windows will not let go of blocks nothing.
    return entry.with_name(f"{key_of(entry)}.{os.urandom(4).hex()}.partial")

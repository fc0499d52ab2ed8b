"""The one kind of cache entry, the users who keep it there, and the rule that prunes it.

An entry is a folder of files with a record of their hashes. It may hold prepared graphs, copies of
a model's files, a download, or what was learnt by reading a model. It stays while it has a user.
"""

from __future__ import annotations

import atexit
import json
import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from ._shared import cache
from ._shared.disk import below, flush, remove_folder, sha256_of
from ._shared.errors import LOADER, WeightsError
from ._shared.lock import Lease
from ._shared.manifest import FileEntry, fingerprint
from ._store import store_at

_RECORD = "entry.json"
_USERS = "users"  # This folder of an entry has a marker file for each user.
_MONTH = 30 * cache.DAY

_STARTED = os.getpid(), time.time_ns() - 10**7  # A file's clock lags by a tick.

_users_seen: set[User] = set()


class Record(TypedDict):
    """The content of an entry's `entry.json`."""

    kind: str  # "prepared", "copied", "downloaded" or "scanned".
    # The subfolder with the files. It is named for their hashes, so that a reader never pairs the
    # graph of an entry with the data of one that has replaced it.
    folder: str
    files: dict[str, FileEntry]
    details: Any  # Whatever else this kind of entry has to remember.


class User(NamedTuple):
    """One install's use of one model, which keeps the entries for that model in the cache."""

    name: str  # Stands for the place that the model is in, whichever version is there.
    version: str  # A user who comes with another version has stopped using the earlier one.
    file: str | None = None  # The path of a model that no build has seen. Its deletion ends a use.
    named_in: str | None = None  # A manifest. The use lasts for as long as it has `version` in it.

    @property
    def on_this_host(self) -> str:
        """Hosts that share a cache may have different versions at one path."""
        host = os.environ.get("COMPUTERNAME") if sys.platform == "win32" else os.uname().nodename
        return fingerprint(self.name, host)


class Entry(NamedTuple):
    """A whole entry, which no other process removes for as long as this object lives."""

    path: Path
    record: Record
    lease: Lease

    @classmethod
    def find(cls, path: Path) -> Entry | None:
        """Raises CacheUnavailableError if another user could have written the entry."""
        with suppress(FileNotFoundError, NotADirectoryError):
            lease = cache.lease(path)
            if record := read_record(path):
                return cls(path, record, lease)
        return None

    @property
    def folder(self) -> Path:
        return self.path / self.record["folder"]

    def keep_for_life(self) -> None:
        cache.lifelong_leases[self.path] = self.lease


def read_record(path: Path) -> Record | None:
    """The record, if it is undamaged and the entry has all its files at their full size.

    Raises OSError if that cannot be told, as when the process is out of descriptors.
    """
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        stored = json.loads((path / _RECORD).read_bytes())
        record: Record = stored["record"]
        if stored["checksum"] == fingerprint(record):
            folder, files = path / record["folder"], record["files"].items()
            if all(below(folder, name).stat().st_size == file["size"] for name, file in files):
                return record
    return None


def write_record(path: Path, record: Record) -> None:
    """Replace the record in one step. The entry's lock is held, and its files are on the disk."""
    draft = path / f"{_RECORD}.partial"
    draft.write_bytes(json.dumps({"record": record, "checksum": fingerprint(record)}).encode())
    flush(draft)
    draft.replace(path / _RECORD)


def publish(
    draft: Path, path: Path, kind: str, files: dict[str, FileEntry], user: User, details: Any = None
) -> None:
    """Turn a draft into the entry at `path`, whose lock is held. Its files are in `files/`."""
    folder = draft / fingerprint(files)[:8]
    (draft / "files").mkdir(exist_ok=True)
    (draft / "files").rename(folder)
    for name in files:
        flush(below(folder, name))
    # This marker names no host, so that an image's cache is the same wherever it is built.
    (draft / _USERS).mkdir(exist_ok=True)
    (draft / _USERS / user.name).write_bytes(_marker_of(user))
    write_record(draft, Record(kind=kind, folder=folder.name, files=files, details=details))
    cache.discard(path, is_damaged=read_record(path) is None)
    draft.rename(path)
    _users_seen.add(user)
    for earlier in cache.drafts_of(path):
        cache.discard(earlier)


def remove(path: Path, *, is_damaged: bool = False) -> None:
    """Remove an entry, or raise a WeightsError that says why that cannot be done."""
    try:
        with cache.writing(path):
            cache.discard(path, is_damaged=is_damaged)
    except (BlockingIOError, TimeoutError):
        raise WeightsError(
            f"{path} is in use, and was not removed. Stop the processes that use it and try again."
        ) from None
    except OSError as error:
        raise cache.unwritable(path, error) from None


def is_intact(path: Path, record: Record, names: Iterable[str] | None = None) -> bool:
    """Whether these files of an entry, or all of them, still have their SHA-256."""
    with suppress(FileNotFoundError):
        for name in record["files"] if names is None else names:
            with below(path / record["folder"], name).open("rb") as stream:
                if sha256_of(stream) != record["files"][name]["sha256"]:
                    return False
        return True
    return False


def note_use(path: Path, user: User, *, on_any_host: bool = False) -> None:
    """Record that this user needs an entry. The first time, prune what it needed before."""
    marker = path / _USERS / (user.name if on_any_host else user.on_this_host)
    _users_seen.add(user)
    with suppress(OSError):  # The cache may be read-only.
        if _read_marker(marker).get("version") != user.version:
            marker.write_bytes(_marker_of(user))
            prune(user)
        elif cache.age(marker) > cache.DAY:
            os.utime(marker)


def is_prepared_graph(file: Path) -> bool:
    """Whether a file is a prepared graph in an entry, as in a folder that `folder()` gave."""
    for folder, path in pairwise(file.parents):
        if path.parent.name == cache.AREA and (record := read_record(path)):
            name = file.relative_to(folder).as_posix()
            return record["kind"] == "prepared" and name in record["details"]["made"]
    return False


def files_opened_by_path(path: Path) -> set[str]:
    """The files that no build has seen, and for which this app's loader has used an entry."""
    markers = map(_read_marker, (path / _USERS).glob("*"))
    return {each["file"] for each in markers if each.get("loader") == LOADER}


def prune(
    user: User | None, *, of_deleted_files: bool = False, is_short_of_disk: bool = False
) -> None:
    """Remove the entries that have no user left, and what dead processes left in their drafts.

    A use ends when its user comes with another version, has not been seen for 30 days, or, with
    `of_deleted_files`, has lost its file. So two venvs never evict each other.
    """
    own = {user.name, user.on_this_host} if user else set()

    def ended_uses(markers: list[Path]) -> list[Path]:
        ended = []
        for marker in markers:
            facts = _read_marker(marker)
            has_moved_on = user and marker.name in own and facts.get("version") != user.version
            if user and has_moved_on and is_short_of_disk and marker.name == user.name:
                # This install made the entry. In containers, its other hosts no longer exist.
                return markers
            if has_moved_on or _has_lapsed(marker, facts, of_deleted_files):
                ended.append(marker)
        return ended

    for path in cache.entries():
        with suppress(OSError, WeightsError):
            if not (path.suffix or ended_uses(list((path / _USERS).glob("*")))):
                continue
            with cache.writing(path, wait=False):
                if path.suffix:
                    _prune_draft(path)
                elif (ended := ended_uses(markers := list((path / _USERS).glob("*")))) == markers:
                    cache.discard(path)
                else:
                    for marker in ended:
                        marker.unlink()


@atexit.register
def _prune_at_exit() -> None:
    """Leave no copy of a model whose file is deleted. People decrypt models to temporary files."""
    files = {user: Path(user.file) for user in list(_users_seen) if user.file}
    if files or "multiprocessing" in sys.modules:  # Its workers run no exit handlers of their own.
        cache.lifelong_leases.clear()
        for user in (user for user, file in files.items() if _is_temporary(file)):
            prune(user._replace(version=""))
        prune(None, of_deleted_files=True)


def _is_temporary(file: Path) -> bool:
    """Whether a file is about to go. The app's own clean-up may run later than the loader's."""
    try:
        status = file.stat()
    except OSError:
        return True
    if _STARTED[0] != os.getpid() or status.st_mtime_ns < _STARTED[1]:
        return status.st_nlink == 0
    tempfile = sys.modules.get("tempfile")
    is_in_temp = bool(tempfile and tempfile.tempdir in map(str, list(file.parents)[:2]))
    return is_in_temp or any(part.startswith("tmp") for part in file.parts[-2:])


def prune_drafts(path: Path) -> None:
    """Free the room that dead processes took for an entry whose lock is held."""
    for draft in cache.drafts_of(path):
        _prune_draft(draft)


def _prune_draft(draft: Path) -> None:
    """Its top-level files stay for a while, as they let the next attempt learn from this one."""
    for folder in filter(Path.is_dir, list(draft.iterdir())):
        remove_folder(folder)
    if cache.age(draft) > _MONTH:
        cache.discard(draft)


def _marker_of(user: User) -> bytes:
    facts: dict[str, object] = {"version": user.version, "named_in": user.named_in}
    if user.file:
        device = _nearest_existing(user.file).stat().st_dev
        facts.update(file=user.file, device=device, loader=LOADER)
    return json.dumps(facts).encode()


def _read_marker(marker: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(marker.read_bytes()))
    return {}


def _has_lapsed(marker: Path, facts: dict[str, Any], of_deleted_files: bool) -> bool:
    if named_in := facts.get("named_in"):
        folder, name = os.path.split(named_in)
        with suppress(OSError, WeightsError), store_at(Path(folder)).open(name) as stream:
            return facts["version"].encode() not in stream.read()
    file = facts.get("file")
    is_absent = of_deleted_files and file and not os.path.exists(file)
    # A file is not deleted just because it is on a volume that this container does not have.
    if file and is_absent and _nearest_existing(file).stat().st_dev == facts["device"]:
        return True
    return cache.age(marker) > _MONTH


def _nearest_existing(file: str) -> Path:
    path = Path(file)
    return next(filter(os.path.exists, (path, *path.parents)), path)

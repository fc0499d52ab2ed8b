"""The one kind of cache entry, the users who keep it there, and the rule that prunes it.

An entry is a folder of files with a record of their hashes. It may hold prepared graphs, copies of
a model's files, a download, or what was learnt by reading a model. It stays while it has a user.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterable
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

# The commands turn this off, so that an image's cache is the same whichever host builds it.
markers_name_the_host = True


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
    named_in: str | None = None  # For a download: the app's manifest, which has `version` in it.

    @property
    def on_this_host(self) -> str:
        """A name for this host alone. Hosts that share a cache may have different versions."""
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
                entry, files = cls(path, record, lease), record["files"].items()
                if all(below(entry.folder, n).stat().st_size == file["size"] for n, file in files):
                    return entry
        return None

    @property
    def folder(self) -> Path:
        return self.path / self.record["folder"]

    def keep_for_life(self) -> None:
        cache.lifelong_leases[self.path] = self.lease


def read_record(path: Path) -> Record | None:
    """An entry's record, if that is undamaged.

    Raises OSError if that cannot be told, as when the process is out of descriptors.
    """
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        stored = json.loads((path / _RECORD).read_bytes())
        record: Record = stored["record"]
        if stored["checksum"] == fingerprint(record):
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
) -> Entry:
    """Turn a draft into the entry at `path`, whose lock is held. Its files are in `files/`."""
    folder = draft / fingerprint(files)[:8]
    (draft / "files").mkdir(exist_ok=True)
    (draft / "files").rename(folder)
    for name in files:
        flush(below(folder, name))
    # This marker names no host, so that an image's cache is the same wherever it is built.
    (draft / _USERS).mkdir(exist_ok=True)
    (draft / _USERS / user.name).write_bytes(_marker_of(user))
    record = Record(kind=kind, folder=folder.name, files=files, details=details)
    write_record(draft, record)
    cache.discard(path, is_damaged=Entry.find(path) is None)
    draft.rename(path)
    for earlier in cache.drafts_of(path):
        cache.discard(earlier)
    return Entry(path, record, cache.lease(path))


def is_intact(path: Path, record: Record, names: Iterable[str] | None = None) -> bool:
    """Whether these files of an entry, or all of them, still have their SHA-256."""
    with suppress(FileNotFoundError):
        for name in record["files"] if names is None else names:
            with below(path / record["folder"], name).open("rb") as stream:
                if sha256_of(stream) != record["files"][name]["sha256"]:
                    return False
        return True
    return False


def note_use(path: Path, user: User) -> None:
    """Record that this user needs an entry. The first time, prune what it needed before."""
    names_host = markers_name_the_host and not user.named_in
    marker = path / _USERS / (user.on_this_host if names_host else user.name)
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
    user: User | None,
    *,
    of_deleted_files: bool = False,
    is_doomed: Callable[[str], bool] = lambda _: False,
    is_short_of_disk: bool = False,
) -> None:
    """Remove the entries that have no user left, and what dead processes left in their drafts.

    `user` gives up the entries of its other versions, and no user gives up those of another. So
    two venvs never evict each other.

    Args:
        of_deleted_files: A use also ends if the model's file is gone. Without this, a model that
            was only moved finds its entry again.
        is_doomed: Tells whether a model's file is about to be deleted, which ends its use now.
        is_short_of_disk: An entry that `user` made for another version goes even if other hosts
            have used it. In containers, those hosts no longer exist.
    """

    def has_ended(marker: Path) -> bool:
        facts = _read_marker(marker)
        if user and marker.name in (user.name, user.on_this_host):
            return facts.get("version") != user.version
        if "file" in facts and is_doomed(facts["file"]):
            return True
        return (of_deleted_files and _is_deleted(facts)) or _has_lapsed(marker, facts)

    for path in cache.entries():
        with suppress(OSError, WeightsError):  # The entry is in use, or the cache is read-only.
            if path.suffix:
                with cache.writing(path, wait=False):
                    _prune_draft(path)
                continue
            markers = set((path / _USERS).glob("*"))
            ended = set(filter(has_ended, markers))
            if user and is_short_of_disk and path / _USERS / user.name in ended:
                ended = markers
            if ended:
                _end_uses(path, ended)


def _is_deleted(facts: dict[str, Any]) -> bool:
    """A file on a volume that this container does not mount is absent, but is not deleted."""
    file = facts.get("file")
    return bool(file and not os.path.exists(file) and _device_of(file) == facts["device"])


def _has_lapsed(marker: Path, facts: dict[str, Any]) -> bool:
    """A download is needed for as long as its app names it, and all else for a month unused."""
    if manifest := facts.get("named_in"):
        folder, name = os.path.split(manifest)
        with suppress(OSError, WeightsError), store_at(Path(folder)).open(name) as stream:
            return facts["version"].encode() not in stream.read()
    return cache.age(marker) > _MONTH


def _end_uses(path: Path, markers: set[Path]) -> None:
    """Remove these markers, or the whole entry if it has no others."""
    with cache.writing(path, wait=False):
        if markers.issuperset((path / _USERS).iterdir()):
            cache.discard(path)
        else:
            for marker in markers:
                marker.unlink()


def prune_drafts(path: Path) -> None:
    """Free the room that dead processes took for an entry whose lock is held."""
    for draft in cache.drafts_of(path):
        _prune_draft(draft)


def _prune_draft(draft: Path) -> None:
    """Keep only the top-level files, such as half a download, which the next attempt can use."""
    for folder in filter(Path.is_dir, list(draft.iterdir())):
        remove_folder(folder)
    if cache.age(draft) > _MONTH:
        cache.discard(draft)


def _marker_of(user: User) -> bytes:
    facts: dict[str, object] = {"version": user.version, "named_in": user.named_in}
    if user.file:
        facts.update(file=user.file, device=_device_of(user.file), loader=LOADER)
    return json.dumps(facts).encode()


def _read_marker(marker: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(marker.read_bytes()))
    return {}


def _device_of(file: str) -> int:
    """The file system that has a file, or would have it."""
    path = Path(file)
    return next(filter(os.path.exists, (path, *path.parents)), path).stat().st_dev

"""One prepared model in the cache: its record, and the installs that use it."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TypedDict

from ._key import Key
from ._shared import cache
from ._shared.disk import below, flush, sha256_of
from ._shared.lock import Lease
from ._shared.manifest import FileEntry
from ._store import Span

# Apps built with hatch-weights 0.1 prune whatever they find in `prepared`, even while it is in use.
PREPARED = "prepared-2"
RECORD = "entry.json"
_USERS = "users"  # Has one marker file for each install that uses the entry.
_SAMPLE = 256


class PreparedGraph(TypedDict):
    """What a later start needs to know of one prepared graph."""

    sample: str  # As `sample_of` gave it for the graph's weights.
    is_shared: bool  # False if a session on it is mostly private even so.
    rewritten: list[str]  # The source's initializers that the optimizer merged or renamed.


class Refusal(TypedDict):
    """Why a graph could not be prepared."""

    reason: str
    memory: int | None  # If memory was the cause: how much must be available to try again.
    limits: list[int]  # The resource limits of the process that tried.


class Record(TypedDict):
    """The content of an entry's `entry.json`."""

    model: str
    fingerprint: str  # Of the model's files.
    generation: str  # As in the key.
    onnxruntime: str
    options: dict[str, object]
    # The subfolder with the files. It is named for their hashes, so that nobody can pair the graph
    # of one build with the data of a different one.
    folder: str
    files: dict[str, FileEntry]  # Empty if every graph was refused.
    prepared: dict[str, PreparedGraph]
    refused: dict[str, Refusal]


class Entry(NamedTuple):
    """A whole entry, which no other process removes for as long as this object lives."""

    path: Path
    record: Record
    lease: Lease

    @classmethod
    def find(cls, path: Path) -> Entry | None:
        with suppress(FileNotFoundError):
            lease = cache.lease(path)
            if record := read_record(path):
                return cls(path, record, lease)
        return None

    @property
    def folder(self) -> Path:
        return self.path / self.record["folder"]


def read_record(entry: Path) -> Record | None:
    """The record, if the entry has all its files at their full size.

    Raises OSError if that cannot be told, as when the process is out of descriptors.
    """
    absent = FileNotFoundError, NotADirectoryError
    with suppress(*absent, ValueError, KeyError, TypeError, AttributeError):
        record: Record = json.loads((entry / RECORD).read_bytes())
        sizes = [below(entry / record["folder"], name).stat().st_size for name in record["files"]]
        is_whole = sizes == [file["size"] for file in record["files"].values()]
        if is_whole and cache.is_entry(entry) and record.keys() >= Record.__annotations__.keys():
            return record
    return None


def write_record(draft: Path, record: Record, key: Key) -> None:
    """Finish a draft, and have all of it reach the disk."""
    (draft / _USERS).mkdir()
    _write_marker(draft / _USERS / key.install, key)
    (draft / RECORD).write_bytes(json.dumps(record, indent=1).encode())
    flush(draft / RECORD)
    for name in record["files"]:
        flush(below(draft / record["folder"], name))


def mark_used_and_prune(entry: Path, key: Key) -> None:
    """Note that this install uses an entry. The first time, prune what it used before."""
    marker = entry / _USERS / key.user
    if marker.exists():
        cache.mark_used(marker)
        return
    with suppress(OSError):  # The cache may be read-only.
        _write_marker(marker, key)
        prune(key)


def prune(key: Key, *, is_building: bool = False, is_short_of_disk: bool = False) -> None:
    """Remove the entries that no install uses any more.

    An install stops using an entry when it has another version of the model or of onnxruntime, or
    has not been seen for a month. So two venvs never evict each other.
    """
    for entry in cache.entries(PREPARED):
        if entry.name.startswith(key.name):
            continue
        with suppress(OSError), cache.writing(entry, wait=False):
            markers = set((entry / _USERS).glob("*"))
            gone = set(filter(cache.is_unused, markers))
            # Only when building: an app that was moved must first find all its entries again.
            if is_building:
                gone.update(filter(_names_a_deleted_file, markers))
            own = {marker for marker in markers if marker.name in (key.install, key.user)}
            if own and _generation_of(entry) != key.generation:
                # On a full disk the other hosts' markers go too, if this install made the entry.
                # In containers, those hosts no longer exist.
                is_maker = entry / _USERS / key.install in own
                gone |= markers if is_short_of_disk and is_maker else own
            # A draft whose lock is free belongs to a process that has died.
            if entry.suffix or (gone == markers and (markers or cache.is_unused(entry))):
                cache.discard(entry)
            else:
                for marker in gone:
                    marker.unlink()


def _generation_of(entry: Path) -> object:
    with suppress(ValueError, KeyError, TypeError):
        return json.loads((entry / RECORD).read_bytes())["generation"]
    return None


def _write_marker(marker: Path, key: Key) -> None:
    marker.write_text(json.dumps([key.file, os.stat(key.file).st_dev]) if key.file else "")


def _names_a_deleted_file(marker: Path) -> bool:
    """A file is not deleted just because it is on a volume that this container does not have."""
    with suppress(ValueError, TypeError):
        file, device = json.loads(marker.read_bytes())
        nearest = next(filter(os.path.exists, (file, *Path(file).parents)), file)
        return bool(nearest != file and os.stat(nearest).st_dev == device)
    return False


def is_intact(folder: Path, files: dict[str, FileEntry]) -> bool:
    """Whether these files still have their SHA-256."""
    with suppress(FileNotFoundError):
        for name, file in files.items():
            with below(folder, name).open("rb") as stream:
                if sha256_of(stream) != file["sha256"]:
                    return False
        return True
    return False


def sample_of(spans: Iterable[Span]) -> str:
    """A hash of the first bytes of each weight, whatever their order and place.

    It shows at little cost that the installed data is another model's, although the manifest has
    not changed, as happens halfway through an upgrade that overwrites files.
    """
    samples = []
    by_file = sorted(spans, key=lambda span: str(span.path))
    for path, group in groupby(by_file, lambda span: span.path):
        with path.open("rb", buffering=0) as file:
            for span in group:
                file.seek(span.offset)
                samples.append(file.read(min(span.size, _SAMPLE)))
    return hashlib.sha256(b"".join(sorted(samples))).hexdigest()


def resource_limits() -> list[int]:
    """The limits of this process that can make onnxruntime fail."""
    if sys.platform == "win32":
        return []
    else:  # noqa: RET505 (mypy follows platforms only through branches)
        import resource

        kinds = resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_FSIZE
        return [resource.getrlimit(kind)[0] for kind in kinds]

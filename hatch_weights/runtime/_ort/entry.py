"""One prepared model in the cache: its record, and the installs that use it."""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypedDict

from .._shared import cache
from .._shared.disk import below, flush, sha256_of
from .._shared.manifest import FileEntry

# Apps built with hatch-weights 0.1 prune whatever they find in `prepared`, even while it is in use.
PREPARED = "prepared-2"
RECORD = "entry.json"
_USERS = "users"


class Refusal(TypedDict):
    """Why a graph could not be prepared."""

    reason: str
    memory: int | None  # If memory was the cause: how much must be available to try again.


class Record(TypedDict):
    model: str
    fingerprint: str  # Of the installed files.
    generation: str  # Of the model, onnxruntime and the CPU: all of the key but the options.
    onnxruntime: str
    options: dict[str, object]
    # The subfolder with the files. Its name is new each time, so that nobody can pair the graph
    # of one making with the data of another.
    folder: str
    files: dict[str, FileEntry]  # Empty if every graph was refused.
    refused: dict[str, Refusal]  # By graph. Beside prepared graphs, such a one is as installed.
    unshared: dict[str, int]  # The private bytes of each graph that is mostly private even so.
    peak_memory: int  # Of the process that prepared it, or 0 if that is not known.


class Entry(NamedTuple):
    folder: Path

    def record(self) -> Record | None:
        """The record, if the entry has all its files at their full size.

        Raises OSError if that cannot be told, as when the process is out of descriptors.
        """
        absent = FileNotFoundError, NotADirectoryError
        with suppress(*absent, ValueError, KeyError, TypeError, AttributeError):
            record: Record = json.loads((self.folder / RECORD).read_bytes())
            sizes = [below(self.files(record), name).stat().st_size for name in record["files"]]
            whole = sizes == [file["size"] for file in record["files"].values()]
            if (
                whole
                and cache.is_entry(self.folder)
                and record.keys() >= Record.__annotations__.keys()
            ):
                return record
        return None

    def files(self, record: Record) -> Path:
        return self.folder / record["folder"]

    def write(self, record: Record) -> None:
        (self.folder / _USERS).mkdir()
        (self.folder / RECORD).write_bytes(json.dumps(record, indent=1).encode())
        flush(self.folder / RECORD)
        for name in record["files"]:
            flush(below(self.files(record), name))

    def claim(self, user: str, generation: str) -> None:
        """Note that an install uses this entry, and drop the entries that it used before.

        An entry goes when its last user has moved on or has not been seen for a month. So two
        venvs never evict each other, whatever their versions.
        """
        marker = self.folder / _USERS / user
        if marker.exists():
            cache.mark_used(marker)
            return
        try:
            marker.touch()
        except OSError:  # A read-only cache.
            return
        for folder in cache.entries(PREPARED):
            with suppress(OSError), cache.writing(folder, wait=False):
                if folder != self.folder and Entry(folder)._is_outdated(user, generation):
                    cache.discard(folder)

    def _is_outdated(self, user: str, generation: str) -> bool:
        if self.folder.suffix:  # A draft whose lock is free: whoever was writing it has died.
            return True
        users = list((self.folder / _USERS).glob("*"))
        # Keep an entry with no users yet: the process that made it may still be loading it.
        if not users:
            return cache.is_unused(self.folder)
        record = self.record()
        moved_on = record is not None and record["generation"] != generation
        gone = [u for u in users if cache.is_unused(u) or (moved_on and u.name == user)]
        if len(gone) == len(users):
            return True
        for marker in gone:
            marker.unlink()
        return False


def describe_files(folder: Path, names: Iterable[str]) -> dict[str, FileEntry]:
    files = {}
    for name in names:
        with below(folder, name).open("rb") as file:
            files[name] = FileEntry(sha256=sha256_of(file), size=file.tell())
    return files


def is_intact(folder: Path, files: dict[str, FileEntry]) -> bool:
    try:
        return describe_files(folder, files) == files
    except FileNotFoundError:
        return False

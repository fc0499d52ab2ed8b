"""One prepared model in the cache: its record, and the installs that use it."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypedDict

from .._shared import cache
from .._shared.manifest import FileEntry, sha256_of

PREPARED = "prepared"
GRAPH = "model.onnx"
_RECORD = "entry.json"
_USERS = "users"


class Record(TypedDict):
    model: str
    fingerprint: str  # Of the shipped graph and data.
    generation: str  # Of the model, onnxruntime and the CPU: all of the key but the options.
    onnxruntime: str
    options: dict[str, object]
    files: dict[str, FileEntry]
    refused: str | None  # Why onnxruntime could not prepare it.


class Entry(NamedTuple):
    folder: Path

    def record(self) -> Record | None:
        """The record, if the entry has all its files at their full size."""
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            record: Record = json.loads((self.folder / _RECORD).read_bytes())
            sizes = ((self.folder / name).stat().st_size for name in record["files"])
            whole = list(sizes) == [file["size"] for file in record["files"].values()]
            if whole and record.keys() >= Record.__annotations__.keys():
                return record
        return None

    def write(self, record: Record) -> None:
        (self.folder / _USERS).mkdir(exist_ok=True)
        (self.folder / _RECORD).write_text(json.dumps(record, indent=1), encoding="utf-8")
        for name in (*record["files"], _RECORD):
            cache.flush(self.folder / name)

    def describe_files(self, names: list[str]) -> dict[str, FileEntry]:
        files = {}
        for name in names:
            with (self.folder / name).open("rb") as file:
                files[name] = FileEntry(sha256=sha256_of(file), size=file.tell())
        return files

    def holds(self, files: dict[str, FileEntry]) -> bool:
        try:
            return self.describe_files(list(files)) == files
        except OSError:
            return False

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
        if self.folder.suffix:  # Its lock is free, so whoever was writing it has died.
            return True
        users = list((self.folder / _USERS).glob("*"))
        if not users:  # It may be so new that its maker has yet to claim it.
            return cache.is_unused(self.folder)
        record = self.record()
        moved_on = record is not None and record["generation"] != generation
        gone = [u for u in users if cache.is_unused(u) or (moved_on and u.name == user)]
        for marker in gone:
            marker.unlink()
        return len(gone) == len(users)


def entries_of(fingerprint: str) -> list[tuple[Entry, Record]]:
    """The whole entries that were made from one model."""
    found = ((Entry(f), Entry(f).record()) for f in cache.entries(PREPARED) if not f.suffix)
    return [(entry, r) for entry, r in found if r and r["fingerprint"] == fingerprint]

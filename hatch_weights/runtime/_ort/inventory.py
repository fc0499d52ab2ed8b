"""What the cache holds for one model: list it, check it, remove it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .._files.shipped import EXTRACTED, Shipped
from .._shared import cache
from .._shared.errors import WeightsError
from .._shared.manifest import FileEntry, fingerprint_of
from .entry import Entry, entries_of


class Cached(NamedTuple):
    folder: Path
    kind: str
    files: dict[str, FileEntry]


def cached(shipped: Shipped) -> Iterator[Cached]:
    for entry, record in entries_of(fingerprint_of(shipped.entry, shipped.model_files)):
        outcome = "refused by" if record["refused"] else "prepared for"
        yield Cached(
            entry.folder, f"{outcome} onnxruntime {record['onnxruntime']}", record["files"]
        )
    extracted = shipped.extracted_entry()
    for folder in cache.entries(EXTRACTED):
        if folder.name == extracted:
            files = shipped.entry["files"].items()
            yield Cached(folder, "extracted", {n: f for n, f in files if (folder / n).exists()})


def verify(shipped: Shipped) -> None:
    damaged = [item for item in cached(shipped) if not Entry(item.folder).holds(item.files)]
    for item in damaged:
        with suppress(WeightsError):
            remove(item)
    if damaged:
        folders = ", ".join(str(item.folder) for item in damaged)
        fix = (
            "Delete it, and it will be made again."
            if any(item.folder.exists() for item in damaged)
            else "It has been removed and will be made again. Restart the processes that use it."
        )
        raise WeightsError(
            f"The cache of model {shipped.name!r} is damaged: {folders} fails its SHA-256 check. "
            + fix
        )


def remove(item: Cached) -> None:
    try:
        with cache.writing(item.folder):
            cache.discard(item.folder)
    except OSError as error:
        raise cache.unwritable(item.folder, error) from None

"""What the cache holds: list it, check it, remove it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ._copies import COPIES, FILES
from ._entry import PREPARED, RECORD, is_intact, read_record
from ._files import ModelFiles
from ._shared import cache
from ._shared.disk import below
from ._shared.errors import WeightsError
from ._shared.manifest import FileEntry


class Cached(NamedTuple):
    """One entry of the cache, with the files that it should have."""

    entry: Path
    kind: str
    folder: Path  # Of the files.
    files: dict[str, FileEntry]


def cached(model: ModelFiles) -> Iterator[Cached]:
    """The cache's entries for this version of a model."""

    def copies_in(folder: Path) -> dict[str, FileEntry]:
        present = (name for name in model.files if below(folder, name).exists())
        return {n: FileEntry(size=model.files[n], sha256=model.hashes[n]) for n in present}

    for entry in cache.entries(PREPARED):
        with suppress(OSError):
            record = None if entry.suffix else read_record(entry)
            if record and record["fingerprint"] == model.fingerprint:
                outcome = "prepared for" if record["files"] else "refused by"
                kind = f"{outcome} onnxruntime {record['onnxruntime']}"
                folder = entry / record["folder"]
                yield Cached(entry, kind, folder, {**copies_in(folder), **record["files"]})
    for entry in cache.entries(COPIES):
        if entry.name == model.fingerprint:
            yield Cached(entry, "copied", entry / FILES, copies_in(entry / FILES))


def all_entries() -> list[Path]:
    """Those of every model and app, with the ones that hatch-weights 0.1 prepared."""
    return [*cache.entries(PREPARED), *cache.entries(COPIES), *cache.entries("prepared", RECORD)]


def verify(model: ModelFiles) -> None:
    """Check the model's entries by SHA-256. Remove any that is damaged, and then raise."""
    damaged = [item.entry for item in cached(model) if not is_intact(item.folder, item.files)]
    for entry in damaged:
        with suppress(WeightsError):
            remove(entry, is_damaged=True)
    if damaged:
        fix = (
            "Stop the processes that use it and delete it, and it will be made again."
            if any(entry.exists() for entry in damaged)
            else "It has been removed and will be made again. Restart the processes that use it."
        )
        raise WeightsError(
            f"The cache of model {model.name!r} is damaged: {', '.join(map(str, damaged))} fails "
            f"its SHA-256 check. {fix}"
        )


def remove(entry: Path, *, is_damaged: bool = False) -> None:
    """Remove an entry, or raise a WeightsError that says why that cannot be done."""
    try:
        with cache.writing(entry):
            cache.discard(entry, is_damaged=is_damaged)
    except BlockingIOError:
        raise WeightsError(
            f"{entry} is in use, and was not removed. Stop the processes that use it and try again."
        ) from None
    except OSError as error:
        raise cache.unwritable(entry, error) from None

"""What the cache holds for a model, or for the files that were opened by their paths."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from . import _entry
from ._entry import Record
from ._files import ModelFiles
from ._prepared import name_in
from ._shared import cache
from ._shared.errors import WeightsError

Entries = dict[Path, Record]


def records(key: str = "") -> Entries:
    """All entries, or those with this key. Their files may be damaged."""
    found = {}
    for path in cache.entries(key):
        with suppress(OSError):
            if not path.suffix and (record := _entry.read_record(path)):
                found[path] = record
    return found


def entries_of(model: ModelFiles) -> Entries:
    """The entries that have graphs, copies or the download of this version of a model."""

    def has_it(path: Path, record: Record) -> bool:
        if record["kind"] == "prepared":
            return any(name_in(record, model, graph) for graph in model.graphs)
        return path.name == model.fingerprint or path == model.store.root.parent

    return {path: record for path, record in records().items() if has_it(path, record)}


def entries_by_path() -> dict[str, Entries]:
    """The entries that `share` and `open_model` have used in this app, by the model's path."""
    found: dict[str, Entries] = defaultdict(dict)
    for path, record in records().items():
        for file in _entry.files_opened_by_path(path):
            found[file][path] = record
    return dict(sorted(found.items()))


def verify(name: str, entries: Entries) -> None:
    """Check a model's entries by SHA-256. Remove any that is damaged, and then raise."""
    if damaged := [path for path, record in entries.items() if not _entry.is_intact(path, record)]:
        try:
            clear(damaged, is_damaged=True)
            fix = "It has been removed and will be made again. Restart the processes that use it."
        except WeightsError:
            fix = "Stop the processes that use it and delete it, and it will be made again."
        raise WeightsError(
            f"The cache of model {name!r} is damaged: {', '.join(map(str, damaged))} fails "
            f"its SHA-256 check. {fix}"
        )


def clear(paths: Iterable[Path], *, is_damaged: bool = False) -> None:
    """Remove as many of these entries as can be, and then raise an error for the others."""
    problems = []
    for path in paths:
        try:
            with cache.writing(path):
                cache.discard(path, is_damaged=is_damaged)
        except OSError as error:
            problems.append(str(cache.unwritable(path, error)))
    if problems:
        raise WeightsError("\n".join(problems))

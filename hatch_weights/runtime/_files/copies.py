"""Give a model's files real paths, by copying them where the installed ones will not do.

That is so in an archive, and behind the links that onnxruntime refuses.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from functools import cache as once
from pathlib import Path

from .._shared import cache
from .._shared.disk import below, flush
from .._shared.errors import WeightsError
from .installed import InstalledModel
from .store import Archive, Span

COPIES = "copies"
FILES = "model"  # The folder of an entry that holds the model's files.


def path_of(model: InstalledModel, name: str) -> Path:
    """A path that any program can open. A graph has its data and the other files beside it."""
    is_graph = name in model.graphs
    path = model.where(name)
    if isinstance(model.store, Archive):
        return below(copy_to_cache(model, model.files if is_graph else [name]), name)
    model.confirm(model.weights if is_graph else [name])
    folder = model.real_folder(model.weights) if is_graph else None
    return below(folder, name) if folder else path


def span_of(model: InstalledModel, name: str) -> Span:
    return model.span(name) or Span(path_of(model, name), 0, model.files[name]["size"])


def copy_to_cache(model: InstalledModel, names: Iterable[str]) -> Path:
    """A folder that has these files. It stays for as long as this process lives."""
    entry = cache.trusted_area(COPIES) / model.fingerprint

    def lacking() -> list[str]:
        paths = {name: below(entry / FILES, name) for name in names}
        sizes = {name: path.stat().st_size for name, path in paths.items() if path.is_file()}
        return [name for name in paths if sizes.get(name) != model.files[name]["size"]]

    try:
        with suppress(FileNotFoundError):
            cache.lease_for_life(entry)
        if lacking():
            with cache.writing(entry):
                if not entry.exists():
                    cache.new_draft(entry).rename(entry)
                cache.lease_for_life(entry)
                for name in lacking():
                    _copy_whole(model, name, entry)
            _prune()
    except OSError as error:
        raise cache.unwritable(entry, error) from None
    cache.mark_used(entry)
    return entry / FILES


@once
def copy_to_temporary_folder(model: InstalledModel) -> Path:
    """For want of a cache. The process that makes this folder removes it when it exits."""
    import atexit
    import tempfile

    try:
        folder, maker = Path(tempfile.mkdtemp(prefix="hatch-weights-")), os.getpid()
        atexit.register(lambda: shutil.rmtree(folder, True) if os.getpid() == maker else None)
        for name in model.files:
            model.copy(name, below(folder, name))
    except OSError as error:
        raise WeightsError(
            f"Model {model.name!r} has to be copied to a folder, and neither the cache nor a "
            f"temporary one can be written: {error.strerror or error}. {cache.RELOCATE}"
        ) from None
    return folder


def _copy_whole(model: InstalledModel, name: str, entry: Path) -> None:
    draft, target = entry / "file.partial", below(entry / FILES, name)
    try:
        model.copy(name, draft)
        flush(draft)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _prune() -> None:
    for entry in cache.entries(COPIES):
        if entry.suffix or cache.is_unused(entry):
            with suppress(OSError), cache.writing(entry, wait=False):
                cache.discard(entry)

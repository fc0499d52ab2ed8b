"""Give a model's files real paths, by copying them where the installed ones will not do.

That is so in an archive, and behind the links that onnxruntime refuses.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path

from ._files import ModelFiles
from ._shared import cache
from ._shared.disk import below, flush, remove_folder
from ._shared.errors import WeightsError
from ._store import Archive, Span

COPIES = "copies"
FILES = "model"  # The folder of an entry that holds the model's files.

_temporary_folders: dict[str, Path] = {}  # By the model's fingerprint.


def path_of(model: ModelFiles, name: str) -> Path:
    """A path that any program can open. A graph has its data and the other files beside it."""
    is_graph = name in model.graphs
    path = model.where(name)
    if isinstance(model.store, Archive):
        return below(copy_to_cache(model, model.files if is_graph else [name]), name)
    model.confirm(model.weights if is_graph else [name])
    folder = model.real_folder(model.weights) if is_graph else None
    return below(folder, name) if folder else path


def span_of(model: ModelFiles, name: str) -> Span:
    """Where a file's bytes lie, after extracting it if it is compressed."""
    return model.span(name) or Span(path_of(model, name), 0, model.files[name])


def copy_to_cache(model: ModelFiles, names: Collection[str]) -> Path:
    """A folder that has these files. It stays for as long as this process lives."""
    entry = cache.trusted_area(COPIES) / model.fingerprint
    try:
        if not entry.exists():
            with cache.writing(entry):
                if not entry.exists():
                    cache.new_draft(entry).rename(entry)
        if add_copies(model, names, entry, entry / FILES):
            _prune()
    except OSError as error:
        raise cache.unwritable(entry, error) from None
    cache.mark_used(entry)
    return entry / FILES


def add_copies(model: ModelFiles, names: Collection[str], entry: Path, folder: Path) -> bool:
    """Copy the files that a folder of a cache entry lacks, and keep the entry for good.

    Returns whether anything was lacking.
    """

    def lacking() -> list[str]:
        paths = {name: below(folder, name) for name in names}
        sizes = {name: path.stat().st_size for name, path in paths.items() if path.is_file()}
        return [name for name in names if sizes.get(name) != model.files[name]]

    cache.lease_for_life(entry)
    if not lacking():
        return False
    with cache.writing(entry):
        for name in lacking():
            draft, target = entry / "file.partial", below(folder, name)
            try:
                model.copy(name, draft)
                flush(draft)
                target.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)
    return True


def copy_to_temporary_folder(model: ModelFiles) -> Path:
    """For want of a cache. The process that makes this folder removes it when it exits."""
    import atexit
    import tempfile

    if (folder := _temporary_folders.get(model.fingerprint)) and folder.is_dir():
        return folder
    maker = os.getpid()

    def remove() -> None:
        if os.getpid() == maker:
            remove_folder(made, ignore_errors=True)

    try:
        with ExitStack() as on_failure:
            made = Path(tempfile.mkdtemp(prefix="hatch-weights-"))
            on_failure.callback(remove)
            for name in model.files:
                model.copy(name, below(made, name))
            atexit.register(on_failure.pop_all().close)
    except OSError as error:
        raise WeightsError(
            f"Model {model.name!r} has to be copied to a folder, and neither the cache nor a "
            f"temporary one can be written: {error.strerror or error}. {cache.RELOCATE}"
        ) from None
    _temporary_folders[model.fingerprint] = made
    return made


def _prune() -> None:
    for entry in cache.entries(COPIES):
        if entry.suffix or cache.is_unused(entry):
            with suppress(OSError), cache.writing(entry, wait=False):
                cache.discard(entry)

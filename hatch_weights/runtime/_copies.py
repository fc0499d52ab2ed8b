"""Give a model's files real paths, by copying them where the installed ones will not do.

That is so in an archive, behind the links that onnxruntime refuses, and in an editable install
whose sources have other names than the files of a release.
"""

import atexit
import os
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

from . import _entry
from ._entry import Entry
from ._files import ModelFiles
from ._shared import cache
from ._shared.disk import below, flush, remove_folder
from ._shared.errors import CacheUnavailableError, WeightsError
from ._shared.manifest import FileEntry
from ._store import Archive, Span

_temporary_folders: dict[str, Path] = {}  # By the model's fingerprint.


def path_of(model: ModelFiles, name: str) -> Path:
    """A path that any program can open. A graph has its data and the other files beside it."""
    is_graph = name in model.graphs
    path = model.where(name)
    beside = list(model.files) if is_graph else [name]
    is_editable = not (model.is_built or model.path)
    if isinstance(model.store, Archive) or (is_editable and not model.real_folder(beside)):
        return below(copy_to_cache(model, beside), name)
    model.confirm(model.weights if is_graph else [name])
    folder = model.real_folder(model.weights) if is_graph else None
    return below(folder, name) if folder else path


def span_of(model: ModelFiles, name: str) -> Span:
    """Where a file's bytes lie, after extracting it if it is compressed."""
    return model.span(name) or Span(path_of(model, name), 0, model.files[name])


def copy_to_cache(model: ModelFiles, names: Collection[str]) -> Path:
    """A folder that has these files. It stays for as long as this process lives."""
    path, user = cache.path_for(model.fingerprint), model.user("copied", model.fingerprint)
    try:
        if not (entry := Entry.find(path)):
            with cache.writing(path):
                if not (entry := Entry.find(path)):  # Another process may have made it meanwhile.
                    with cache.drafting(path) as draft:
                        entry = _entry.publish(draft, path, "copied", {}, user)
        _entry.note_use(path, user)
        add_copies(model, names, entry)
    except OSError as error:
        raise cache.unwritable(path, error) from None
    return entry.folder


def add_copies(model: ModelFiles, names: Collection[str], entry: Entry) -> None:
    """Copy the files that an entry lacks into it, and keep it for as long as this process lives."""
    wanted = {name: FileEntry(size=model.files[name], sha256=model.hashes[name]) for name in names}
    if not wanted.items() <= entry.record["files"].items():
        with cache.writing(entry.path):
            record = _entry.read_record(entry.path)  # Another process may have added files.
            if not record or any(record["files"].get(n, f) != f for n, f in wanted.items()):
                raise CacheUnavailableError(f"{entry.path} changed meanwhile. Try again.")
            for name in wanted.keys() - record["files"].keys():
                _copy_in_one_step(model, name, entry)
            record["files"].update(wanted)
            _entry.write_record(entry.path, record)
    entry.keep_for_life()


def _copy_in_one_step(model: ModelFiles, name: str, entry: Entry) -> None:
    draft, target = entry.path / "file.partial", below(entry.folder, name)
    try:
        model.copy(name, draft)
        flush(draft)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def copy_to_temporary_folder(model: ModelFiles) -> Path:
    """For want of a cache. The process that makes this folder removes it when it exits."""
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

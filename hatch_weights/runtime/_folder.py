"""A folder with all of a model's files, for a library that opens the graphs by their paths."""

from pathlib import Path

from . import _entry
from ._copies import add_copies, copy_to_cache, copy_to_temporary_folder
from ._files import ModelFiles
from ._options import Options, accelerators
from ._prepared import Preparation, unprepared
from ._process import import_onnxruntime, loader_at_work, require_choice
from ._shared import cache
from ._shared.disk import below
from ._shared.errors import LOADER, CacheUnavailableError, MissingDependencyError, warn_once
from ._source import has_refused_links


def open_folder(model: ModelFiles, mode: str) -> tuple[Path, list[Path]]:
    """The folder, and the files that a prepared one has in the cache."""
    require_choice("mode", mode, "auto", "prepared", "plain")
    if mode == "prepared" or (mode == "auto" and model.data):
        try:
            return _prepared_folder(model, insists=mode == "prepared")
        except (CacheUnavailableError, MissingDependencyError) as error:
            if mode == "prepared":
                is_import = isinstance(error, ImportError)
                raise (error if is_import else unprepared(model, error)) from None
            warn_once(
                f"Model {model.name!r} is given as installed, so its weights will be mostly "
                f"private, because it cannot be prepared. {error}",
                topic=f"folder of {model.store.root / model.name}",
            )
    return _plain_folder(model), []


def _prepared_folder(model: ModelFiles, *, insists: bool) -> tuple[Path, list[Path]]:
    """onnxruntime refuses data outside a graph's folder, so the originals join the entry now."""
    ort = import_onnxruntime()
    if not insists and (others := accelerators(ort.get_available_providers())):
        raise CacheUnavailableError(
            f"A prepared graph suits only the CPU, and the library might choose {min(others)}. "
            f'If it runs on the CPU, call `{LOADER}.share()` first, or use folder("prepared").'
        )
    with loader_at_work(ort):
        preparation = Preparation(model, Options(ort), insists=insists)
        entry = preparation.folder()
        outcomes = entry.record["details"]["graphs"]
        prepared = [graph for graph in model.graphs if "reason" not in outcomes[graph]]
        try:
            add_copies(model, [name for name in model.files if name not in prepared], entry)
        except OSError as error:
            raise CacheUnavailableError(
                f"{cache.unwritable(entry.path, error)} For a read-only cache, run "
                f"`python -m {LOADER} path {model.name}` while it can still be written."
            ) from None
    _entry.note_use(entry.path, preparation.user)
    mapped = {*entry.record["details"]["made"], *model.data}
    return entry.folder, [below(entry.folder, name) for name in mapped]


def _plain_folder(model: ModelFiles) -> Path:
    """The installed folder if a stock InferenceSession can open it, and otherwise a copy."""
    model.confirm(model.files)
    folder = model.real_folder(list(model.files))
    if folder and not has_refused_links(model, folder, model.graphs):
        return folder
    try:
        return copy_to_cache(model, model.files)
    except CacheUnavailableError:
        return copy_to_temporary_folder(model)

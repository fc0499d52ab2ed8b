"""Make room for a prepared entry, have its graphs prepared, and publish it with its record."""

from pathlib import Path
from typing import Any

from .. import _entry
from .._files import ModelFiles, ReplacedError
from .._prepared import Preparation
from .._shared import cache, onnx
from .._shared.disk import free_space, is_in_memory, remove_folder
from .._shared.errors import LOADER, CacheUnavailableError, WeightsError
from .._shared.manifest import FileEntry, fingerprint
from .._tensors import tensor_index
from .steps import prepare_graphs

_ATTEMPT = "attempt"  # This file stays in the draft of a process that is killed.
_MOST_KILLED = 2
_MOST_PASSES = 3
_HOUR = 60 * 60


def build_entry(preparation: Preparation, *, for_folder: bool) -> None:
    """Prepare all the model's graphs. The lock of their entries is held."""
    model, path = preparation.model, cache.path_for(preparation.key)
    if is_in_memory(path.parent) and _bytes_stored_twice(model) > model.size // 8:
        preparation.refuse_cache_in_memory()
    _entry.prune_drafts(path)
    if not preparation.insists:
        _refuse_after_kills(path)
    _entry.prune(preparation.user, of_deleted_files=True)
    if free_space(path.parent) < 2 * model.size:
        _entry.prune(preparation.user, is_short_of_disk=True)
    with cache.drafting(path) as draft:
        (draft / _ATTEMPT).touch()
        files, details = _fill(preparation, draft / "files")
        (draft / _ATTEMPT).unlink()
        # What tells this entry apart from others for the same graphs.
        is_for_this_cpu = any(outcome["cpu"] for outcome in details["graphs"].values())
        variant = is_for_this_cpu and preparation.cpu, for_folder and model.fingerprint
        name = f"{path.name}-{fingerprint(variant)[:8]}"
        _entry.publish(draft, path.with_name(name), "prepared", files, preparation.user, details)


def _refuse_after_kills(path: Path) -> None:
    """A server that kills a slow worker would otherwise do so to each new one in its turn."""
    attempts = filter(Path.exists, (draft / _ATTEMPT for draft in cache.drafts_of(path)))
    if sum(cache.age(attempt) < _HOUR for attempt in attempts) >= _MOST_KILLED:
        raise CacheUnavailableError(
            f"{_MOST_KILLED} processes were killed while preparing it, perhaps by a server's "
            "timeout, so none tries again for an hour. Prepare it before the server starts, with "
            f"`python -m {LOADER} prepare` or by running the app's start-up code once."
        )


def _bytes_stored_twice(model: ModelFiles) -> int:
    """Inline weights are copied to the entry and float16 ones are widened, before packing."""
    places = {(p.file, p.offset): p for p in tensor_index(model).values()}.values()
    return sum(p.size for p in places if p.file in model.graphs or p.data_type == onnx.FLOAT16)


def _fill(preparation: Preparation, folder: Path) -> tuple[dict[str, FileEntry], dict[str, Any]]:
    """The files that were made, and the details for the entry's record."""
    model, options = preparation.model, preparation.options
    # The key in this name keeps it apart from the names of the model's own files.
    data_name = f"prepared-{preparation.key[-8:]}.data"
    for _ in range(_MOST_PASSES):
        before = model.confirm(model.weights)
        try:
            files, outcomes = prepare_graphs(preparation, folder, data_name)
        except Exception as error:
            model.confirm(model.weights)
            if isinstance(error, OSError | WeightsError | MemoryError):
                raise
            # No model may cost the app more than a fallback.
            problem = f"What onnxruntime saved is not usable: {error!r}."
            raise CacheUnavailableError(problem) from error
        if model.confirm(model.weights) == before:
            break
        # The files have their hashes, but were touched. uv does that when it links them into
        # another venv. Another version may also have been there in between, so start again.
        remove_folder(folder, ignore_errors=True)
    else:
        raise CacheUnavailableError(str(ReplacedError(model.name)))
    return files, {
        "settings": preparation.settings,
        "onnxruntime": options.ort.__version__,
        "made": sorted(files),  # `folder()` adds copies of the model's own files to these.
        "data_name": data_name,
        "graphs": outcomes,
    }

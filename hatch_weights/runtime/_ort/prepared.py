"""Optimize and prepack a model once for each machine, and map the result ever after."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from .._files.installed import InstalledModel, ReplacedError
from .._shared import cache
from .._shared.disk import below
from .._shared.errors import CacheUnavailableError, WeightsError
from .._shared.log import warn_once
from .._shared.manifest import fingerprint
from .._shared.memory import available_memory
from .._shared.units import format_size
from . import machine, worker
from .entry import PREPARED, Entry, Record, Refusal, is_intact
from .making import Making, widened_size
from .options import Options
from .source import is_at_least

if TYPE_CHECKING:
    from onnxruntime import InferenceSession  # type: ignore[import-untyped, unused-ignore]

_Result = TypeVar("_Result")
_RECIPE = 2  # Raise this when entries are made differently, and the old ones are not used again.
_DISK_FACTOR = 2.1  # What most entries stay under, as a multiple of the model's size.
_DISK_SLACK = 32 << 20


class _DamagedError(Exception):
    """An entry failed to load, and no longer has the bytes that were proven."""


class Preparation:
    """The entry for one model, one onnxruntime, one CPU and one set of options.

    With `retries`, a refusal that the cache remembers is put to the test again.
    """

    def __init__(self, model: InstalledModel, options: Options, *, retries: bool) -> None:
        ort = options.ort
        if not is_at_least(ort, 1, 21):
            raise CacheUnavailableError(
                f"onnxruntime {ort.__version__} cannot save prepacked weights. "
                "Upgrade to 1.21 or later."
            )
        if not options.is_transparent:
            raise CacheUnavailableError(
                "These SessionOptions add initializers or save the model, which a cached model "
                'cannot honour. Leave those out, or use mode="plain".'
            )
        self._model = model
        self._options = options
        self._retries = retries
        identity = worker.identify(ort)
        cpu = machine.cpu_features(), identity[-1]
        build = identity, ort.get_available_providers()
        self._generation = fingerprint(_RECIPE, model.fingerprint, build, cpu)
        places = str(model.store.root), str(ort.__file__)
        self._user = fingerprint(machine.host_name(), cpu, places, model.name)
        key = fingerprint(self._generation, options.shaping(), options.custom_operators)
        self.entry = Entry(cache.trusted_area(PREPARED) / key)

    def session(self, graph: str, providers: object) -> InferenceSession:
        return self._use([graph], lambda record: self._load(record, graph, providers))

    def folder(self) -> Path:
        def lease(record: Record) -> Path:
            cache.lease_for_life(self.entry.folder)
            return self.entry.files(record)

        return self._use(self._model.graphs, lease)

    def _use(self, graphs: list[str], use: Callable[[Record], _Result]) -> _Result:
        """Call `use` on an entry in which some of `graphs` are prepared, making it if need be."""
        try:
            record, lease = None, None
            with suppress(FileNotFoundError):
                lease = cache.lease(self.entry.folder)
                record = self.entry.record()
            is_damaged = record is None
            if record and not self._is_worth_retrying(record, graphs):
                with suppress(_DamagedError):
                    return self._use_record(record, graphs, use)
                is_damaged = True
            del lease
            with cache.writing(self.entry.folder):
                latest = self.entry.record()
                if latest is None or latest == record:  # Otherwise another process just made it.
                    latest = self._replace(None if is_damaged else latest)
                lease = cache.lease(self.entry.folder)  # noqa: F841 (held until this returns)
            return self._use_record(latest, graphs, use)
        except OSError as error:
            raise cache.unwritable(self.entry.folder.parent, error) from None
        except (_DamagedError, MemoryError) as error:
            cause = "Memory ran out" if isinstance(error, MemoryError) else "Its entry was removed"
            raise CacheUnavailableError(f"{cause} meanwhile. The next start tries again.") from None

    def _use_record(
        self, record: Record, graphs: list[str], use: Callable[[Record], _Result]
    ) -> _Result:
        refused = {
            graph: record["refused"][graph] for graph in graphs if graph in record["refused"]
        }
        if len(refused) == len(graphs):
            raise CacheUnavailableError(refused[graphs[0]]["reason"])
        result = use(record)
        self.entry.claim(self._user, self._generation)
        for graph in graphs:
            title = f"Model {self._model.name!r}: {graph}"
            if graph in refused:
                warn_once(f"{title} is left unprepared. {refused[graph]['reason']}")
            elif graph in record["unshared"]:
                warn_once(
                    f"{title} holds {format_size(record['unshared'][graph])} that processes cannot "
                    "share, since onnxruntime does not save the packed form of all its weights. "
                    "Quantized convolutions are the usual cause."
                )
        return result

    def _is_worth_retrying(self, record: Record, graphs: list[str]) -> bool:
        def may_pass_now(refusal: Refusal) -> bool:
            if refusal["memory"] and (available_memory() or 0) >= refusal["memory"]:
                return True
            return not record["files"] and cache.age(self.entry.folder) > cache.DAY

        refusals = [record["refused"][graph] for graph in graphs if graph in record["refused"]]
        return (self._retries and len(refusals) == len(graphs)) or any(map(may_pass_now, refusals))

    def _replace(self, sound: Record | None) -> Record:
        """Make the entry anew. `sound` is the present one, unless that is absent or damaged."""
        try:
            cache.discard(self.entry.folder, is_damaged=sound is None)
        except BlockingIOError:
            if sound is None:
                raise CacheUnavailableError(
                    f"{self.entry.folder} is damaged and in use. Restart the processes that use it."
                ) from None
            return sound
        for draft in cache.entries(PREPARED):  # What a killed process left needs to make room.
            if draft.name.startswith(self.entry.folder.name):
                cache.discard(draft)
        self._require_disk()
        draft = cache.new_draft(self.entry.folder)
        try:
            record = self._make(draft)
            Entry(draft).write(record)
            draft.rename(self.entry.folder)
        finally:
            with suppress(OSError):
                cache.discard(draft)
        return record

    def _make(self, draft: Path) -> Record:
        model = self._model
        before = model.confirm(model.weights)
        making = Making(model, self._options, draft)
        try:
            files = making.run()
        except (OSError, WeightsError, MemoryError):
            raise
        except Exception as error:  # No model may cost the app more than a fallback.
            raise CacheUnavailableError(
                f"What onnxruntime saved is not usable: {error!r}."
            ) from error
        # An equal hash afterwards is not enough: another version may have been there in between.
        if model.confirm(model.weights) != before:
            raise CacheUnavailableError(str(ReplacedError(model.name)))
        return Record(
            model=model.name,
            fingerprint=model.fingerprint,
            generation=self._generation,
            onnxruntime=self._options.ort.__version__,
            options=self._options.shaping(),
            folder=making.folder.name,
            files=files,
            refused=making.refused,
            unshared=making.unshared,
            peak_memory=making.peak_memory,
        )

    def _load(self, record: Record, graph: str, providers: object) -> InferenceSession:
        level = self._options.ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        attributes = {**self._options.memory_saving, "graph_optimization_level": level}
        folder = self.entry.files(record)
        try:
            session = self._options.create(str(below(folder, graph)), providers, {}, attributes)
        except Exception as error:  # onnxruntime's errors have no common base.
            if not is_intact(folder, record["files"]):
                raise _DamagedError from error
            # The entry has been proven, so the cause lies with this caller and is not remembered.
            cause = " ".join(str(error).split())[-300:]
            raise CacheUnavailableError(
                f"Its entry does not load in this process ({cause}). Check the options and limits."
            ) from error
        if sys.platform == "win32":  # Windows cannot remove a file that is mapped.
            session._weights_lease = cache.lease(self.entry.folder)
        return session

    def _require_disk(self) -> None:
        folder = self.entry.folder.parent
        needed = int(widened_size(self._model) * _DISK_FACTOR) + _DISK_SLACK
        if (free := shutil.disk_usage(folder).free) < needed:
            raise CacheUnavailableError(
                f"Preparing needs {format_size(needed)} of disk space, and {folder} has "
                f"{format_size(free)}. {cache.RELOCATE}"
            )

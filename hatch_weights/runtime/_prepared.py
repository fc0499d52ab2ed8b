"""Find a model's prepared entry or build it, and open a session on it."""

from __future__ import annotations

import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ._entry import (
    PREPARED,
    Entry,
    Record,
    Refusal,
    is_intact,
    mark_used_and_prune,
    prune,
    read_record,
    resource_limits,
    sample_of,
    write_record,
)
from ._files import ModelFiles, ReplacedError
from ._graph import file_of
from ._key import Key, key_for
from ._message import Message
from ._options import Constructor, Options
from ._prepare.runner import PATIENCE
from ._prepare.steps import EntryBuilder
from ._shared import cache, memory, onnx
from ._shared.disk import below, free_space, is_in_memory
from ._shared.errors import CacheUnavailableError, WeightsError, short_cause
from ._shared.log import warn_once
from ._shared.manifest import fingerprint
from ._source import Locator, is_at_least, with_real_locations

if TYPE_CHECKING:
    from onnxruntime import InferenceSession  # type: ignore[import-untyped, unused-ignore]

WORTH_PREPARING = 8 << 20  # A model with fewer bytes of weights has too little to share.
TOO_SMALL = "It has under 8 MiB of weights, which is too little to be worth preparing."


def is_worth_preparing(model: ModelFiles) -> bool:
    """Whether `mode="auto"` prepares this model."""
    return bool(model.data) or model.weight_bytes >= WORTH_PREPARING


def unprepared(model: ModelFiles, cause: Exception) -> WeightsError:
    """The error for a caller who asked for a prepared model and no other."""
    return WeightsError(f"Model {model.name!r} cannot be prepared. {cause}")


class PreparedSession(NamedTuple):
    """A session on an entry, with what `status` and `prefetch` need to know of it."""

    session: InferenceSession
    shared_bytes: int
    data: Path  # The entry's data file.


class Preparation:
    """The entry for one model, one onnxruntime, one CPU and one set of options.

    If the caller `insists`, a refusal that the cache remembers is put to the test again, and a
    cache in RAM is filled whatever that costs. Every method raises CacheUnavailableError where
    the model has to do without the cache.
    """

    def __init__(self, model: ModelFiles, options: Options, *, insists: bool) -> None:
        if not is_at_least(options.ort, 1, 21):
            raise CacheUnavailableError(
                f"onnxruntime {options.ort.__version__} cannot save prepacked weights. "
                "Upgrade to 1.21 or later."
            )
        if not options.is_cacheable:
            raise CacheUnavailableError(
                "These SessionOptions add initializers or providers, or save the model, which a "
                "cached model cannot honour. Leave those out to share the weights."
            )
        area = cache.trusted_area(PREPARED)
        self._model = model
        self._options = options
        self._insists = insists
        self.key: Key = key_for(model, options)
        self.path = area / self.key.name
        # The key in this name keeps it apart from the names of the model's own files.
        self._data_name = f"prepared-{self.key.name[:8]}.data"

    def session(
        self, graph: str, construct: Constructor, attributes: dict[str, object]
    ) -> PreparedSession:
        """Open a session on the entry. One that proves to be damaged is built again, once."""
        for _ in range(2):
            entry = self.entry([graph])
            if self._options.replaces_any(entry.record["prepared"][graph]["rewritten"]):
                raise CacheUnavailableError(
                    "These SessionOptions replace an initializer that the optimizer has merged "
                    "into another. Leave that out to share the weights."
                )
            try:
                load = partial(self._load, entry, graph, construct, attributes)
                opened = self._model.while_unchanged(self._model.weights, load)
            except WeightsError:
                raise
            except Exception as error:  # onnxruntime's errors have no common base.
                cause = short_cause(error)
            else:
                mark_used_and_prune(self.path, self.key)
                return opened
            entry.lease.release()
            if not self._remove_if_damaged(entry):
                break
        # The entry has been validated, so the cause lies with this caller and is not remembered.
        raise CacheUnavailableError(
            f"Its entry does not load in this process ({cause}). Check the options and limits."
        )

    def entry(self, graphs: list[str]) -> Entry:
        """An entry in which at least one of these graphs is prepared."""
        try:
            entry = Entry.find(self.path)
            if entry is None or self._is_worth_retrying(entry.record, graphs):
                # Drop the entry first, since its lease would keep it from being replaced.
                stale, entry = entry and entry.record, None
                entry = self._replace(stale)
        except OSError as error:
            raise cache.unwritable(self.path.parent, error) from None
        except MemoryError:
            raise CacheUnavailableError("Memory ran out. The next start tries again.") from None
        prepared, refused = entry.record["prepared"], entry.record["refused"]
        if prepared.keys().isdisjoint(graphs):
            raise CacheUnavailableError(refused[graphs[0]]["reason"])
        for graph in graphs:
            title = f"Model {self._model.name!r}: {graph}"
            if graph in refused:
                warn_once(f"{title} is left unprepared. {refused[graph]['reason']}")
            elif not prepared[graph]["is_shared"]:
                warn_once(
                    f"{title} mostly holds memory that processes cannot share, since onnxruntime "
                    "does not save the packed form of all its weights. Quantized convolutions are "
                    "the usual cause."
                )
        return entry

    def refuse_cache_in_memory(self) -> None:
        """For an entry that would hold weights twice, once as they are and once packed."""
        if not self._insists and is_in_memory(self.path.parent):
            raise CacheUnavailableError(
                f"The cache {cache.root()} is in RAM, where this model would take more memory than "
                f"it saves. Set {cache.VARIABLE} to a folder on a disk."
            )

    def _load(
        self, entry: Entry, graph: str, construct: Constructor, attributes: dict[str, object]
    ) -> PreparedSession:
        data = below(entry.folder, file_of(graph, self._data_name))
        parsed = Message.parse(below(entry.folder, graph).read_bytes())
        source = with_real_locations(parsed, Locator(self._model, graph, [data]).span)
        if sample_of(source.spans) != entry.record["prepared"][graph]["sample"]:
            self._model.check_hashes(self._model.data)
            raise ValueError("its weights are not those that were prepared")
        attributes = {**attributes, "graph_optimization_level": 0}
        session = self._options.create(source.model, construct, source.entries, attributes)
        if sys.platform == "win32":  # Windows cannot remove a file that is mapped.
            session._weights_lease = entry.lease
        return PreparedSession(session, sum(span.size for span in source.spans), data)

    def _remove_if_damaged(self, entry: Entry) -> bool:
        try:
            if is_intact(entry.folder, entry.record["files"]):
                return False
            with cache.writing(self.path):  # Another process may have built it again meanwhile.
                if not is_intact(entry.folder, entry.record["files"]):
                    cache.discard(self.path, is_damaged=True)
        except OSError as error:
            raise cache.unwritable(self.path, error) from None
        return True

    def _is_worth_retrying(self, record: Record, graphs: list[str]) -> bool:
        def may_pass_now(refusal: Refusal) -> bool:
            has_room = refusal["memory"] and (memory.available_memory() or 0) >= refusal["memory"]
            is_old = not record["files"] and cache.age(self.path) > cache.DAY
            return bool(has_room or is_old or refusal["limits"] != resource_limits())

        refusals = [record["refused"][graph] for graph in graphs if graph in record["refused"]]
        return (self._insists and len(refusals) == len(graphs)) or any(map(may_pass_now, refusals))

    def _replace(self, stale: Record | None) -> Entry:
        """Build the entry, unless another process does so first. `stale` is the present one."""
        if is_in_memory(self.path.parent) and self._bytes_stored_twice() > self._model.size // 8:
            self.refuse_cache_in_memory()
        started = time.monotonic()
        with cache.writing(self.path):
            latest = read_record(self.path)
            if latest is None and time.monotonic() > started + PATIENCE:
                # Otherwise each waiting worker would sit through the same timeout in its turn.
                raise CacheUnavailableError("Another process has just failed to prepare it.")
            if latest is None or latest == stale:
                with suppress(BlockingIOError):  # A process still uses the present entry.
                    cache.discard(self.path, is_damaged=latest is None)
                    self._build()
            if entry := Entry.find(self.path):
                return entry
        raise CacheUnavailableError(f"{self.path} is damaged and in use. Restart its processes.")

    def _bytes_stored_twice(self) -> int:
        """Inline weights are copied to the entry and float16 ones are widened, before packing."""
        graphs = len(self._model.graphs)
        tensors = {t[3:]: t for t in self._model.tensor_index()}.values()
        return sum(t.size for t in tensors if t.file < graphs or t.data_type == onnx.FLOAT16)

    def _build(self) -> None:
        for draft in cache.entries(PREPARED):  # What a killed process left needs to make room.
            if draft.name.startswith(self.key.name):
                cache.discard(draft)
        prune(self.key, is_building=True)
        if free_space(self.path.parent) < 2 * self._model.size:
            prune(self.key, is_short_of_disk=True)
        draft = cache.new_draft(self.path)
        try:
            write_record(draft, self._fill(draft), self.key)
            draft.rename(self.path)
        finally:
            with suppress(OSError):
                cache.discard(draft)

    def _fill(self, draft: Path) -> Record:
        model = self._model
        before = model.confirm(model.weights)
        builder = EntryBuilder(model, self._options, draft / "files", self._data_name)
        try:
            builder.build()
        except Exception as error:
            model.confirm(model.weights)
            if isinstance(error, OSError | WeightsError | MemoryError):
                raise
            # No model may cost the app more than a fallback.
            raise CacheUnavailableError(
                f"What onnxruntime saved is not usable: {error!r}."
            ) from error
        # An equal hash afterwards is not enough: another version may have been there in between.
        if model.confirm(model.weights) != before:
            raise CacheUnavailableError(str(ReplacedError(model.name)))
        folder = fingerprint(builder.files)[:8]
        if builder.files:
            (draft / "files").rename(draft / folder)
        return Record(
            model=model.name,
            fingerprint=model.fingerprint,
            generation=self.key.generation,
            onnxruntime=self._options.ort.__version__,
            options=self._options.graph_settings(),
            folder=folder,
            files=builder.files,
            prepared=builder.prepared,
            refused=builder.refused,
        )

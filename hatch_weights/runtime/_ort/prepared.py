"""Optimize and prepack a model once for each machine, and map the result ever after."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from .._files.shipped import Shipped
from .._shared import cache
from .._shared.errors import CacheUnavailableError, WeightsError
from .._shared.log import LOADER
from .._shared.manifest import fingerprint, fingerprint_of
from .._shared.onnx import FLOAT16
from .._shared.units import format_size
from . import machine
from .entry import GRAPH, PREPARED, Entry, Record
from .options import CPU, NO_PREPACKING, Options, lacks_operator
from .realign import realign
from .source import is_at_least, source_of

if TYPE_CHECKING:
    from onnxruntime import InferenceSession  # type: ignore[import-untyped, unused-ignore]

_RECIPE = 1  # Raise this when entries are made differently, and the old ones are not used again.
# What preparing takes, as multiples of the model's size. docs/performance.md has the measurements.
_MEMORY_FACTOR = 2.2
_DISK_FACTOR = 2.1
_SLACK = 32 << 20


class Preparation:
    def __init__(self, shipped: Shipped, options: Options) -> None:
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
        self._shipped = shipped
        self._options = options
        self._fingerprint = fingerprint_of(shipped.entry, shipped.model_files)
        cpu = machine.cpu_features()
        build = ort.__version__, ort.get_build_info(), ort.get_available_providers()
        self._generation = fingerprint(_RECIPE, self._fingerprint, build, cpu)
        places = str(shipped.store.root), str(ort.__file__)
        self._user = fingerprint(machine.host_name(), cpu, places, shipped.name)
        key = fingerprint(self._generation, options.shaping())
        self.entry = Entry(cache.trusted_area(PREPARED) / key)

    def session(self, providers: object, *, insist: bool) -> InferenceSession:
        """Load the entry, making it first if need be. `insist` retries one that was refused."""
        seen = self.entry.record()
        try:
            session = self._load_if_whole(seen, providers, insist) or self._fill(seen, providers)
        except OSError as error:
            raise cache.unwritable(self.entry.folder.parent, error) from None
        self.entry.claim(self._user, self._generation)
        return session

    def _load_if_whole(
        self, record: Record | None, providers: object, insist: bool
    ) -> InferenceSession | None:
        if record is None:
            return None
        if record["refused"]:
            if insist or cache.age(self.entry.folder) > cache.DAY:
                return None
            raise CacheUnavailableError(record["refused"])
        try:
            return self._load(providers)
        except Exception as error:  # onnxruntime's errors have no common base.
            if self.entry.record() == record and self.entry.holds(record["files"]):
                raise self._failed(error) from error
            return None  # It is damaged, or was removed just now.

    def _fill(self, seen: Record | None, providers: object) -> InferenceSession:
        with cache.writing(self.entry.folder):
            record = self.entry.record()
            if record is None or record == seen:  # Otherwise another process has just made it.
                cache.discard(self.entry.folder)
                return self._make(providers)
        return self.session(providers, insist=False)

    def _make(self, providers: object) -> InferenceSession:
        self._require_room()
        # The key has the manifest's hashes, so damage would outlive a reinstall and spread to
        # other venvs.
        self._shipped.check_hashes(self._shipped.model_files)
        draft = Entry(self.entry.folder.with_suffix(".partial"))
        draft.folder.mkdir()
        try:
            names = self._save(draft.folder)
            self._publish(draft, names, refused=None)
            return self._load(providers)
        except (OSError, WeightsError):
            raise
        except Exception as error:
            failure = self._failed(error)
            _require_writable(draft.folder)
            if not _is_circumstantial(error):
                # It would fail the same way at every start, so the verdict is kept for a day.
                cache.discard(self.entry.folder)
                draft.folder.mkdir()
                self._publish(draft, [], refused=str(failure))
            raise failure from error
        finally:
            shutil.rmtree(draft.folder, ignore_errors=True)

    def _publish(self, draft: Entry, names: list[str], refused: str | None) -> None:
        record = Record(
            model=self._shipped.name,
            fingerprint=self._fingerprint,
            generation=self._generation,
            onnxruntime=self._options.ort.__version__,
            options=self._options.shaping(),
            files=draft.describe_files(names),
            refused=refused,
        )
        draft.write(record)
        draft.folder.rename(self.entry.folder)

    def _save(self, folder: Path) -> list[str]:
        # No two makings share a name, so a reader cannot pair one's graph with another's data.
        graph, data = folder / GRAPH, folder / f"{os.urandom(8).hex()}.data"
        model, entries = source_of(self._shipped, self._options.ort)
        entries["session.optimized_model_external_initializers_file_name"] = data.name
        if self._options.entries.get(NO_PREPACKING) != "1":
            entries["session.save_external_prepacked_constant_initializers"] = "1"
        attributes = {
            "optimized_model_filepath": str(graph),
            "intra_op_num_threads": 1,
            "log_severity_level": 4,  # It warns that the result suits only this machine.
        }
        self._options.create(model, [CPU], entries, attributes, shaping_only=True)
        machine.release_free_memory()
        data.touch()
        graph.write_bytes(realign(graph.read_bytes(), data))
        return [graph.name, data.name]

    def _load(self, providers: object) -> InferenceSession:
        level = self._options.ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        graph = str(self.entry.folder / GRAPH)
        attributes = {**self._options.frugal, "graph_optimization_level": level}
        return self._options.create(graph, providers, {}, attributes)

    def _require_room(self) -> None:
        folder = self.entry.folder.parent
        # On a CPU, onnxruntime widens most half-precision weights.
        widened = sum(t.size for t in self._shipped.tensor_index() if t.data_type == FLOAT16)
        size = self._shipped.size + widened
        disk, free = int(size * _DISK_FACTOR) + _SLACK, shutil.disk_usage(folder).free
        if free < disk:
            raise CacheUnavailableError(
                f"Preparing needs {format_size(disk)} of disk space, and {folder} has "
                f"{format_size(free)}. {cache.RELOCATE}"
            )
        memory, available = int(size * _MEMORY_FACTOR) + _SLACK, machine.available_memory()
        if available is not None and available < memory:
            raise CacheUnavailableError(
                f"Preparing needs {format_size(memory)} of memory, and {format_size(available)} "
                f"is available. Run `python -m {LOADER} prepare` once with more."
            )

    def _failed(self, error: Exception) -> CacheUnavailableError:
        cause = " ".join(str(error).split())[-300:]
        return CacheUnavailableError(
            f"onnxruntime {self._options.ort.__version__} cannot save it and load it back "
            f'({cause}). Try a later onnxruntime, or use mode="mapped".'
        )


def _require_writable(folder: Path) -> None:
    """Raise the OSError behind a failed save, if there is one. onnxruntime does not pass it on."""
    for path in folder.glob("*"):
        with path.open("ab") as file:
            file.write(bytes(1 << 20))


def _is_circumstantial(error: Exception) -> bool:
    """Whether more memory, or another caller's custom operators, might have avoided it."""
    return isinstance(error, MemoryError) or "alloc" in str(error) or lacks_operator(error)

"""The files of one model, wherever they are. Members of an archive are extracted on demand."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from pathlib import Path

from .. import _editable
from .._shared import cache, manifest
from .._shared.errors import WeightsError, unknown_name
from .._shared.log import LOADER
from .._shared.manifest import ModelEntry, TensorEntry, fingerprint_of, sha256_of
from .store import REINSTALL, Archive, Span, Store, own_store, unreadable

EXTRACTED = "extracted"


def models_in(store: Store) -> dict[str, ModelEntry]:
    where = store.root / manifest.NAME
    if store.size(manifest.NAME) is None:
        raise WeightsError(
            f"{where} is missing. {REINSTALL} With PyInstaller, pass `--collect-data {LOADER}`."
        )
    with store.open(manifest.NAME) as stream:
        return manifest.decode(stream.read(), str(where), REINSTALL)["models"]


def find(name: str) -> Shipped:
    store = own_store()
    _editable.require_fresh(store.root)
    models = models_in(store)
    if name not in models:
        raise unknown_name("model", name, models, str(LOADER))
    entry = models[name]
    entry["tensors"] = []  # Most programs never ask for the index, so it is read again if they do.
    shipped = Shipped(store, name, entry)
    shipped.check_sizes()
    return shipped


class Shipped:
    def __init__(self, store: Store, name: str, entry: ModelEntry) -> None:
        self.store = store
        self.name = name
        self.entry = entry
        self.model_files = [entry["graphs"][0], *entry["data"]]

    @property
    def size(self) -> int:
        """Graph plus data."""
        return sum(self.entry["files"][name]["size"] for name in self.model_files)

    def tensor_index(self) -> list[TensorEntry]:
        now = models_in(self.store).get(self.name)
        if now is None or now["files"] != self.entry["files"]:
            raise WeightsError(f"Model {self.name!r} was replaced while in use. Load it again.")
        return [TensorEntry(*row) for row in now["tensors"]]

    def check_sizes(self) -> None:
        for name, expected in self.entry["files"].items():
            where = self.store.root / self.name / name
            try:
                size = self.store.size(f"{self.name}/{name}")
            except OSError as error:
                raise unreadable(where, error) from None
            if size is None:
                raise WeightsError(f"{where} is missing. {REINSTALL}")
            if size != expected["size"]:
                raise WeightsError(
                    f"{where} has {size:,} bytes instead of {expected['size']:,}, so it is cut "
                    f"short or damaged. {REINSTALL}"
                )

    def check_hashes(self, names: Iterable[str]) -> None:
        for name in names:
            with self.store.open(f"{self.name}/{name}") as stream:
                self._require_hash(name, sha256_of(stream))

    def read(self, name: str) -> bytes:
        with self.store.open(f"{self.name}/{name}") as stream:
            return stream.read()

    def span(self, name: str) -> Span:
        size = self._size_of(name)
        return self.store.span(f"{self.name}/{name}", size) or Span(self.path(name), 0, size)

    def path(self, name: str) -> Path:
        self._size_of(name)
        is_graph = name == self.entry["graphs"][0]
        if isinstance(self.store, Archive):
            # Whoever has the graph's path will look beside it.
            return self._extract(self.entry["files"] if is_graph else [name]) / name
        path = self.store.root / self.name / name
        # onnxruntime refuses data that is a link out of the graph's folder, as uv's symlink mode
        # leaves it. Where the links lead, the files are real and side by side.
        if is_graph and path.is_symlink():
            target = path.resolve()
            if all(target.parent.joinpath(file).exists() for file in self.model_files):
                return target
        return path

    def extracted_entry(self) -> str:
        return fingerprint_of(self.entry, self.entry["files"])

    def _size_of(self, name: str) -> int:
        if name not in self.entry["files"]:
            raise unknown_name("file", name, self.entry["files"], f"Model {self.name!r}")
        return self.entry["files"][name]["size"]

    def _require_hash(self, name: str, actual: str) -> None:
        expected = self.entry["files"][name]["sha256"]
        if actual != expected:
            raise WeightsError(
                f"{self.store.root / self.name / name} is damaged: its SHA-256 is {actual} "
                f"instead of {expected}. {REINSTALL}"
            )

    def _extract(self, names: Iterable[str]) -> Path:
        folder = cache.trusted_area(EXTRACTED) / self.extracted_entry()

        def lacking() -> list[str]:
            return [
                name
                for name in names
                if not (folder / name).is_file()
                or (folder / name).stat().st_size != self._size_of(name)
            ]

        try:
            if lacking():
                with cache.writing(folder):
                    for name in lacking():
                        self._extract_one(name, folder)
                # Only by age: a path that was handed out may be opened at any later time.
                for other in cache.entries(EXTRACTED):
                    if other != folder and (other.suffix or cache.is_unused(other)):
                        cache.evict(other)
        except OSError as error:
            raise cache.unwritable(folder, error) from None
        cache.mark_used(folder)
        return folder

    def _extract_one(self, name: str, folder: Path) -> None:
        work = folder.with_suffix(".partial")
        work.mkdir(exist_ok=True)
        try:
            with self.store.open(f"{self.name}/{name}") as stream, (work / "file").open("wb") as to:
                self._require_hash(name, sha256_of(stream, to))
            cache.flush(work / "file")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (work / "file").replace(folder / name)
        finally:
            shutil.rmtree(work, ignore_errors=True)

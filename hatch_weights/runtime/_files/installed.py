"""One version of a model's files. Whatever reads them here gets that version or an error."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath
from typing import IO, TypeVar

from .._shared.disk import BLOCK, below, sha256_of
from .._shared.errors import WeightsError, unknown_name
from .._shared.manifest import ModelEntry, TensorEntry, fingerprint, member_of
from .store import REINSTALL, Archive, Span, Status, Store

_Result = TypeVar("_Result")


class ReplacedError(WeightsError):
    def __init__(self, model: str, path: object = "its files") -> None:
        super().__init__(
            f"Model {model!r} was replaced while in use: {path} changed or went missing. "
            "Load it again, or restart the app."
        )


class InstalledModel:
    def __init__(self, store: Store, name: str, entry: ModelEntry, index: str) -> None:
        self.store = store
        self.name = name
        self.entry = entry
        self.graphs = entry["graphs"]
        self.files = entry["files"]
        self.weights = [*entry["graphs"], *entry["data"]]
        self.fingerprint = fingerprint({name: file["sha256"] for name, file in self.files.items()})
        self._index = index
        self._statuses = {name: self.require_size(name) for name in self.files}

    @property
    def size(self) -> int:
        """Graphs plus data."""
        return sum(self.files[name]["size"] for name in self.weights)

    def tensor_index(self) -> list[TensorEntry]:
        return [TensorEntry(*row) for row in json.loads(self._index)]

    def choose_graph(self, name: str | None) -> str:
        if name is None and len(self.graphs) > 1:
            raise WeightsError(
                f"Model {self.name!r} has several graphs: {', '.join(map(repr, self.graphs))}. "
                "Name one, as in session(graph=...) or files[...], or use folder()."
            )
        if name is not None and name not in self.graphs:
            raise unknown_name("graph", name, self.graphs, f"Model {self.name!r}")
        return name or self.graphs[0]

    def where(self, name: str) -> Path:
        """The file's installed path, which may lead into an archive."""
        return below(self.store.root, self._member(name))

    def status(self, name: str) -> Status | None:
        return self.store.status(self._member(name))

    def open(self, name: str) -> AbstractContextManager[IO[bytes]]:
        return self.store.open(self._member(name))

    def read(self, name: str) -> bytes:
        def read() -> bytes:
            with self.open(name) as stream:
                return stream.read()

        return self.while_unchanged([name], read)

    def span(self, name: str) -> Span | None:
        """Where the file's bytes lie flat, unless it is compressed."""
        return self.store.span(self._member(name), self.files[name]["size"])

    def real_folder(self, names: list[str]) -> Path | None:
        """The folder in which these are regular files under their own names, if there is one.

        onnxruntime refuses data that is a link out of the graph's folder, as uv's symlink mode
        leaves it. Where those links lead, the files are real and side by side.
        """
        if isinstance(self.store, Archive):
            return None
        depth = len(PurePosixPath(names[0]).parts)
        first = self.where(names[0])
        for path in (first, first.resolve()):
            folder = path.parents[min(depth, len(path.parents)) - 1]
            real = folder.resolve()
            if all(self.where(name).resolve() == below(real, name) for name in names):
                return folder
        return None

    def confirm(self, names: Iterable[str]) -> list[Status]:
        """Require the files to be those that were loaded. An equal copy will do."""
        statuses = []
        for name in names:
            status = self.status(name)
            if status is None or (status != self._statuses[name] and not self._is_equal(name)):
                raise ReplacedError(self.name, self.where(name))
            self._statuses[name] = status
            statuses.append(status)
        return statuses

    def while_unchanged(self, names: list[str], action: Callable[[], _Result]) -> _Result:
        """Do something that reads these files, and again if they were touched meanwhile."""
        for _ in range(3):
            before = self.confirm(names)
            try:
                result = action()
            except Exception:
                if self.confirm(names) == before:
                    raise
            else:
                if self.confirm(names) == before:
                    return result
        raise ReplacedError(self.name)

    def require_size(self, name: str) -> Status:
        status, expected = self.status(name), self.files[name]["size"]
        if status is None:
            raise WeightsError(f"{self.where(name)} is missing. {REINSTALL}")
        if status.size != expected:
            raise WeightsError(
                f"{self.where(name)} has {status.size:,} bytes instead of {expected:,}, so it is "
                f"cut short or damaged. {REINSTALL}"
            )
        return status

    def hashing(self, names: Iterable[str]) -> Iterator[None]:
        """Check files by SHA-256, a block at each step, so that other work can go on between."""
        for name in names:
            hasher = hashlib.sha256()
            with self.open(name) as stream:
                while block := stream.read(BLOCK):
                    hasher.update(block)
                    yield
            self._require_hash(name, hasher.hexdigest())

    def copy(self, name: str, target: Path) -> None:
        """Write a checked copy of a file. It is never a link, so upgrades cannot reach it."""
        target.parent.mkdir(parents=True, exist_ok=True)
        with self.open(name) as stream, target.open("wb") as copy:
            self._require_hash(name, sha256_of(stream, copy))

    def _member(self, name: str) -> str:
        if name not in self.files:
            raise unknown_name("file", name, self.files, f"Model {self.name!r}")
        return member_of(self.name, self.entry, name)

    def _is_equal(self, name: str) -> bool:
        with self.open(name) as stream:
            return sha256_of(stream) == self.files[name]["sha256"]

    def _require_hash(self, name: str, actual: str) -> None:
        expected = self.files[name]["sha256"]
        if actual != expected:
            is_touched = self.status(name) != self._statuses[name]
            fault = "is damaged or was replaced while in use" if is_touched else "is damaged"
            raise WeightsError(
                f"{self.where(name)} {fault}: its SHA-256 is {actual} instead of {expected}. "
                f"{REINSTALL}"
            )

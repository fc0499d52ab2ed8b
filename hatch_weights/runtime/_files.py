"""One version of a model's files. Whatever reads them here gets that version or an error."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, TypedDict, TypeVar

from ._entry import User
from ._shared.disk import below, sha256_of
from ._shared.errors import LOADER, WeightsError, unknown_name
from ._shared.manifest import fingerprint
from ._store import Archive, Span, Status, Store
from ._temporary import opened_paths

_Result = TypeVar("_Result")
_FICLONE = 0x40049409


class ReplacedError(WeightsError):
    """A model's files changed after it was loaded, as they do in an upgrade."""

    def __init__(self, model: str, path: object = "its files") -> None:
        super().__init__(
            f"Model {model!r} was replaced while in use: {path} changed or went missing. "
            "Load it again, or restart the app."
        )


class Listing(TypedDict):
    """What a model consists of, according to a manifest or to its graphs."""

    graphs: list[str]
    data: list[str]
    members: dict[str, str]  # Where each file lies: from the store's root, or as an absolute path.
    sizes: dict[str, int]
    free_dimensions: list[tuple[str, str]]  # The name and denotation of each open dimension.
    weight_bytes: int  # The size of the tensors, with those that share their bytes counted once.


class ModelFiles:
    """The files of a model, each by its name in the model's folder.

    Args:
        hashes: The SHA-256 of each file, or for files that no build has hashed, how to get them.
        remedy: What to do about a missing or damaged file.
        path: The file or folder that was opened, unless the model was loaded by its name.
    """

    def __init__(
        self,
        name: str,
        store: Store,
        listing: Listing,
        hashes: dict[str, str] | Callable[[ModelFiles], dict[str, str]],
        remedy: str,
        path: Path | None = None,
    ) -> None:
        self.name, self.store, self.listing = name, store, listing
        self.remedy, self.path = remedy, path
        self.graphs, self.data, self.files = listing["graphs"], listing["data"], listing["sizes"]
        self.weights = [*self.graphs, *self.data]
        self.is_built = not callable(hashes)
        self._hashes = hashes
        self.statuses = {name: self.require_size(name) for name in self.files}

    @property
    def hashes(self) -> dict[str, str]:
        if callable(self._hashes):
            self._hashes = self._hashes(self)
        return self._hashes

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.hashes)

    @property
    def size(self) -> int:
        """Graphs plus data."""
        return sum(self.files[name] for name in self.weights)

    def user(self, purpose: object, version: object) -> User:
        """This model as a user of the cache. Each purpose has entries and versions of its own."""
        if self.path:
            opened_paths.add(self.path)
        name = fingerprint(purpose, LOADER, str(self.path or Path(__file__).parent), self.name)
        return User(name, fingerprint(version), str(self.path) if self.path else None)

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
        return self.store.span(self._member(name), self.files[name])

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
            if status is None or (status != self.statuses[name] and not self._is_equal(name)):
                raise ReplacedError(self.name, self.where(name))
            self.statuses[name] = status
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
        status, expected = self.status(name), self.files[name]
        if status is None:
            raise WeightsError(f"{self.where(name)} is missing. {self.remedy}")
        if status.size != expected:
            raise WeightsError(
                f"{self.where(name)} has {status.size:,} bytes instead of {expected:,}, so it is "
                f"cut short or damaged. {self.remedy}"
            )
        return status

    def check_hashes(self, names: Iterable[str]) -> None:
        for name in names:
            self._require_hash(name, self.hash(name))

    def copy(self, name: str, target: Path) -> None:
        """Write a checked copy of a file. It is never a hard link, so upgrades cannot reach it."""
        target.parent.mkdir(parents=True, exist_ok=True)
        with self.open(name) as stream, target.open("wb") as copy:
            is_cloned = not isinstance(self.store, Archive) and _reflink(stream, copy)
            self._require_hash(name, sha256_of(stream, None if is_cloned else copy))

    def _member(self, name: str) -> str:
        if name not in self.files:
            raise unknown_name("file", name, self.files, f"Model {self.name!r}")
        return self.listing["members"][name]

    def hash(self, name: str) -> str:
        with self.open(name) as stream:
            return sha256_of(stream)

    def _is_equal(self, name: str) -> bool:
        return not callable(self._hashes) and self.hash(name) == self._hashes[name]

    def _require_hash(self, name: str, actual: str) -> None:
        if actual != self.hashes[name]:
            is_touched = self.status(name) != self.statuses[name]
            fault = "is damaged or was replaced while in use" if is_touched else "is damaged"
            raise WeightsError(
                f"{self.where(name)} {fault}: its SHA-256 is {actual} instead of "
                f"{self.hashes[name]}. {self.remedy}"
            )


def _reflink(source: IO[bytes], target: IO[bytes]) -> bool:
    """Have a file system such as Btrfs or XFS share the blocks of two separate files."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.ioctl(target, _FICLONE, source.fileno())
            return True
    return False

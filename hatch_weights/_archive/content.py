"""The bytes of a file that is yet to be written, described as pieces of other files."""

from __future__ import annotations

import bisect
import hashlib
import io
import itertools
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

from ..runtime._shared.disk import BLOCK as BLOCK
from ..runtime._shared.errors import WeightsError


class Blob(Protocol):
    """Something to read from: a file, an archive member or memory."""

    @property
    def name(self) -> str: ...
    @property
    def size(self) -> int: ...
    def open(self) -> IO[bytes]: ...


def read_all(blob: Blob) -> bytes:
    """All the bytes of a small blob."""
    with blob.open() as stream:
        return stream.read()


def digest_of(chunks: Iterable[bytes], algorithm: str = "sha256") -> bytes:
    """The hash of bytes that arrive in chunks."""
    hasher = hashlib.new(algorithm, usedforsecurity=False)
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.digest()


def identity_of(path: Path) -> object:
    """A key that is equal for every hard or symbolic link to one file."""
    with suppress(OSError):
        status = path.stat()
        if status.st_ino:  # Some network file systems give every file 0.
            return status.st_dev, status.st_ino
    return os.path.realpath(path)


@dataclass(frozen=True)
class SourceFile:
    """A file on disk. Reading it fails if it has changed since the plan was made."""

    path: Path
    name: str  # What messages call it.
    size: int
    modified: int
    identity: object

    @classmethod
    def at(cls, path: Path, name: str | None = None) -> SourceFile:
        name = name or str(path)
        try:
            status = path.stat()
        except FileNotFoundError:
            kind = "is a link to a file that does not exist" if path.is_symlink() else None
            raise WeightsError(
                f"{name} {kind or 'does not exist'}. Check the path, or put the file there."
            ) from None
        except (OSError, ValueError) as error:
            raise _unreadable(name, error) from None
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or device"
            raise WeightsError(f"{name} is {kind}, not a regular file. Name the file itself.")
        return cls(path, name, status.st_size, status.st_mtime_ns, identity_of(path))

    def open_as_it_is_now(self) -> IO[bytes]:
        try:
            return self.path.open("rb")
        except OSError as error:
            raise _unreadable(self.name, error) from None

    def open(self) -> IO[bytes]:
        stream = self.open_as_it_is_now()
        try:
            _require_unchanged(self, stream)
        except WeightsError:
            stream.close()
            raise
        return stream

    def sha256(self) -> str:
        return Content.of(self).sha256()


@dataclass(frozen=True, eq=False)
class MemoryBlob:
    """A blob whose bytes are in memory."""

    name: str
    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def open(self) -> IO[bytes]:
        return io.BytesIO(self.data)


@dataclass(frozen=True, slots=True)
class Extent:
    """A range of a blob."""

    blob: Blob
    offset: int
    size: int


@dataclass(frozen=True, slots=True)
class Zeros:
    """Padding of so many zero bytes."""

    size: int


class Computed(Protocol):
    """Bytes that are made from a blob, and can be read only from their start."""

    @property
    def blob(self) -> Blob: ...
    @property
    def size(self) -> int: ...
    def chunks(self, stream: IO[bytes]) -> Iterator[bytes]: ...


Piece = bytes | Extent | Zeros | Computed


def size_of(piece: Piece) -> int:
    """The number of bytes that a piece stands for."""
    return len(piece) if isinstance(piece, bytes) else piece.size


class PieceReader(AbstractContextManager["PieceReader"]):
    """Reads pieces with one file open at a time: a source may have a file for every tensor."""

    def __init__(self) -> None:
        self._current: tuple[Blob, IO[bytes]] | None = None

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close(check=kind is None)

    def _close(self, *, check: bool) -> None:
        if self._current:
            (blob, stream), self._current = self._current, None
            with stream:
                if check and isinstance(blob, SourceFile):
                    _require_unchanged(blob, stream)

    def _stream(self, blob: Blob) -> IO[bytes]:
        if not self._current or self._current[0] is not blob:
            self._close(check=True)
            self._current = blob, blob.open()
        return self._current[1]

    def chunks(self, piece: Piece, first: int = BLOCK) -> Iterator[bytes]:
        """Yield a piece's bytes: `first` bytes and then whole blocks, if the piece allows that."""
        if isinstance(piece, bytes):
            yield piece
        elif isinstance(piece, Zeros):
            yield from map(bytes, _steps(piece.size, first))
        else:
            stream = self._stream(piece.blob)
            try:
                if not isinstance(piece, Extent):
                    yield from piece.chunks(stream)
                    return
                stream.seek(piece.offset)
                for step in _steps(piece.size, first):
                    chunk = stream.read(step)
                    if len(chunk) != step:
                        raise _changed(piece.blob.name)
                    yield chunk
            except OSError as error:
                raise _unreadable(piece.blob.name, error) from None

    def peek(self, piece: Piece, size: int, offset: int = 0) -> bytes:
        """Up to `size` bytes at an offset, or from the start of a piece that cannot seek."""
        size = min(size, size_of(piece) - offset)
        if isinstance(piece, Extent):
            piece = Extent(piece.blob, piece.offset + offset, size)
        elif isinstance(piece, bytes):
            return piece[offset : offset + size]
        found = b""
        for chunk in self.chunks(piece, size):
            found += chunk[:size]
            if len(found) >= size:
                break
        return found[:size]


class Content:
    """A planned file, as a sequence of pieces. Nothing is read until its bytes are needed."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self.pieces = tuple(piece for piece in pieces if size_of(piece))
        self.size = sum(map(size_of, self.pieces))

    @classmethod
    def of(cls, blob: Blob) -> Content:
        return cls([Extent(blob, 0, blob.size)])

    @property
    def copied_blob(self) -> Blob | None:
        """The blob that this is an unchanged copy of, if it is one."""
        match self.pieces:
            case ():
                return MemoryBlob("an empty file", b"")
            case (Extent(blob=blob),) if self.size == blob.size:
                return blob
        return None

    def blocks(self) -> Iterator[bytes]:
        """Yield the bytes in blocks of one size, so that compressed output is repeatable."""
        parts: list[bytes] = []
        room = BLOCK
        with PieceReader() as reader:
            for piece in self.pieces:
                for chunk in reader.chunks(piece, room):
                    at = 0
                    while len(chunk) - at >= room:
                        parts.append(chunk[at : at + room])
                        yield b"".join(parts)
                        parts, at, room = [], at + room, BLOCK
                    if at < len(chunk):
                        parts.append(chunk[at:])
                        room -= len(chunk) - at
        if parts:
            yield b"".join(parts)

    def sha256(self) -> str:
        return self.hexdigest("sha256")

    def hexdigest(self, algorithm: str) -> str:
        return digest_of(self.blocks(), algorithm).hex()

    def sample(self, count: int, size: int) -> list[bytes]:
        """`count` evenly spread stretches of `size` bytes, or everything if that is less."""
        if self.size <= count * size:
            return list(self.blocks())
        starts = [0, *itertools.accumulate(map(size_of, self.pieces))]
        stretches = []
        with PieceReader() as reader:
            for step in range(count):
                position = (self.size - size) * (2 * step + 1) // (2 * count)
                stretch = b""
                while len(stretch) < size:
                    at = position + len(stretch)
                    index = bisect.bisect_right(starts, at) - 1
                    piece = self.pieces[index]
                    stretch += reader.peek(piece, size - len(stretch), at - starts[index])
                stretches.append(stretch)
        return stretches


def _steps(size: int, first: int) -> Iterator[int]:
    step = first
    while size:
        step = min(step, size)
        yield step
        size, step = size - step, BLOCK


def _require_unchanged(file: SourceFile, stream: IO[bytes]) -> None:
    status = os.fstat(stream.fileno())
    if (status.st_size, status.st_mtime_ns) != (file.size, file.modified):
        raise _changed(file.name)


def _changed(name: str) -> WeightsError:
    return WeightsError(f"{name} changed while it was being read. Let its writer finish and retry.")


def _unreadable(name: str, error: Exception) -> WeightsError:
    cause = getattr(error, "strerror", None) or error
    return WeightsError(f"{name} cannot be read: {cause}. Check its path and permissions.")

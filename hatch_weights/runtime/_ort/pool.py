"""The data file of a prepared entry, in which each distinct range of bytes is stored once."""

from __future__ import annotations

import hashlib
import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from .._shared.disk import BLOCK
from .._shared.manifest import FileEntry

# onnxruntime's kernels crash on a packed weight that is not aligned to 64 bytes, and it makes a
# private copy of one that is not on 256. Before 1.23 on Windows it maps only at multiples of
# 64 KiB, and crashes on a packed weight that lies anywhere else.
PAGE = 4096
WINDOWS_GRANULE = 1 << 16
_SAMPLE = 4096


class Pool:
    def __init__(self, path: Path, blob_alignment: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self.path = path
        self._blob_alignment = blob_alignment
        self._hasher = hashlib.sha256()
        self._hashing: threading.Thread | None = None
        self._offsets: dict[tuple[int, int], list[int]] = defaultdict(list)

    def add(self, source: IO[bytes], start: int, length: int, *, is_blob: bool = False) -> int:
        """The offset at which the pool has this range of `source`."""
        alignment = WINDOWS_GRANULE if length >= BLOCK else PAGE
        alignment = max(alignment, self._blob_alignment if is_blob else 0)
        source.seek(start + max(length - _SAMPLE, 0) // 2)
        similar = self._offsets[length, hash(source.read(min(length, _SAMPLE)))]
        with self.path.open("r+b") as file:
            for offset in similar[-8:]:  # More would take long on tensors that are mostly zeros.
                pairs = zip(_blocks(source, start, length), _blocks(file, offset, length))  # noqa: B905
                if offset % alignment == 0 and all(new == old for new, old in pairs):
                    return offset
            end = file.seek(0, os.SEEK_END)
            self._append(file, bytes(-end % alignment))
            similar.append(file.tell())
            for block in _blocks(source, start, length):
                self._append(file, block)
        return similar[-1]

    def describe(self) -> FileEntry:
        self._finish_hashing()
        return FileEntry(size=self.path.stat().st_size, sha256=self._hasher.hexdigest())

    def _append(self, file: IO[bytes], block: bytes) -> None:
        """A large block is hashed on another thread, while it is written and the next is read."""
        self._finish_hashing()
        if len(block) < BLOCK // 2:
            self._hasher.update(block)
        else:
            self._hashing = threading.Thread(target=self._hasher.update, args=(block,))
            self._hashing.start()
        file.write(block)

    def _finish_hashing(self) -> None:
        if self._hashing:
            self._hashing.join()
            self._hashing = None


def _blocks(file: IO[bytes], start: int, length: int) -> Iterator[bytes]:
    file.seek(start)
    for done in range(0, length, BLOCK):
        block = file.read(size := min(BLOCK, length - done))
        if len(block) != size:
            raise OSError("a data file is cut short, which is how a full disk shows")
        yield block

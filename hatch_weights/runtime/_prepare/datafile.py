"""An append-only file of aligned tensors, and a way to find bytes that are stored already."""

import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, zip_longest
from pathlib import Path
from typing import Generic, TypeVar

from .._shared.disk import BLOCK
from .._shared.manifest import FileEntry
from .._store import Span

# onnxruntime's kernels crash on a packed weight that is not aligned to 64 bytes, and it makes a
# private copy of one that is not on 256. Before 1.23 on Windows it maps only at multiples of
# 64 KiB, and crashes on a packed weight that lies anywhere else.
PAGE = 4096
WINDOWS_GRANULE = 1 << 16
_SAMPLE = 4096

_Value = TypeVar("_Value")


class ContentIndex(Generic[_Value]):
    """A mapping whose keys are ranges of files, which are equal if their bytes are."""

    def __init__(self) -> None:
        self._values: dict[Span, _Value] = {}
        self._similar: dict[tuple[int, int], list[Span]] = defaultdict(list)

    def add(self, span: Span, value: _Value) -> None:
        if span not in self._values:
            self._values[span] = value
            self._similar[_sample(span)].append(span)

    def find(self, span: Span) -> _Value | None:
        if span in self._values:
            return self._values[span]
        # More than a few comparisons would take long on tensors that are mostly zeros.
        for other in self._similar[_sample(span)][-8:]:
            if all(ours == theirs for ours, theirs in zip_longest(span.blocks(), other.blocks())):
                return self._values[other]
        return None


def _sample(span: Span) -> tuple[int, int]:
    size = min(span.size, _SAMPLE)
    middle = Span(span.path, span.offset + (span.size - size) // 2, size)
    return span.size, hash(b"".join(middle.blocks()))


class DataFile:
    """Stores each distinct range of bytes once."""

    def __init__(self, path: Path, alignment: int = PAGE) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")
        self.path = path
        self.size = 0
        self._alignment = alignment
        self._offsets = ContentIndex[int]()
        self._hasher = hashlib.sha256()

    def add(self, span: Span) -> int:
        """The offset at which this file has the same bytes as `span`."""
        offset = self._offsets.find(span)
        if offset is None:
            offset = self.append(span.blocks()).offset
            self._offsets.add(Span(self.path, offset, span.size), offset)
        return offset

    def append(self, blocks: Iterable[bytes]) -> Span:
        padding = bytes(-self.size % self._alignment)
        start = self.size + len(padding)
        with self.path.open("ab") as file:
            for block in chain([padding], blocks):
                self.size += file.write(block)
                self._hasher.update(block)
            if sys.platform == "linux" and self.size - start >= BLOCK:
                # This has the disk start writing, which shortens the wait for the final flush.
                os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)
        return Span(self.path, start, self.size - start)

    def describe(self) -> FileEntry:
        return FileEntry(size=self.size, sha256=self._hasher.hexdigest())

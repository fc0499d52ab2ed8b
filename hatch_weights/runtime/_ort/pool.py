"""The data file of a prepared entry, in which each distinct range of bytes is stored once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

from .._shared.disk import BLOCK

# onnxruntime's kernels crash on a packed weight that is not aligned to 64 bytes, and it makes a
# private copy of one that is not on 256. Before 1.23 on Windows it maps only at multiples of
# 64 KiB, and crashes on a packed weight that lies anywhere else.
PAGE = 4096
WINDOWS_GRANULE = 1 << 16
_SAMPLE = 4096
_CUT_SHORT = "a data file is cut short, which is how a full disk shows"


class Range(NamedTuple):
    offset: int
    length: int

    @property
    def end(self) -> int:
        return self.offset + self.length


class Pool:
    def __init__(self, path: Path, blob_alignment: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self.path = path
        self._blob_alignment = blob_alignment
        self._size = 0
        self._offsets: dict[tuple[int, int], list[int]] = defaultdict(list)  # By length and sample.
        self._unmoved: dict[int, Range] = {}  # By offset: where bytes lie that are yet to go there.

    def add(self, source: IO[bytes], part: Range, *, is_blob: bool = False) -> int:
        """The offset at which the pool has this range of `source`."""
        with self.path.open("r+b") as file:
            offset = self._place(source, part, is_blob, file)
            if self._unmoved.pop(offset, None):
                _copy(source, part, file, offset)
                file.truncate(self._size)
        return offset

    def absorb(self, data: Path, ranges: Mapping[Range, bool]) -> dict[Range, int]:
        """Add disjoint ranges, each marked if it is a packed weight, and use up their file."""
        if data.stat().st_size < max((part.end for part in ranges), default=0):
            raise OSError(_CUT_SHORT)
        if not self._size:
            return self._take_over(data, ranges)
        offsets = {}
        with data.open("r+b") as file:
            for part in sorted(ranges, reverse=True):
                offsets[part] = self.add(file, part, is_blob=ranges[part])
                file.truncate(part.offset)  # So that the disk never holds both copies.
        return offsets

    def _take_over(self, data: Path, ranges: Mapping[Range, bool]) -> dict[Range, int]:
        """Arranging a file in place takes a fraction of the time that filling a new one does."""
        self.path.unlink()  # ext4 would write the file out before it let it replace another.
        with data.rename(self.path).open("r+b") as file:
            offsets = {part: self._place(file, part, ranges[part], file) for part in sorted(ranges)}
            # The ranges keep their order. So none is overwritten before its turn, if those that
            # move down go first to last, and those that move up go last to first.
            moves, self._unmoved = list(self._unmoved.items()), {}
            down = [(offset, part) for offset, part in moves if offset < part.offset]
            up = [(offset, part) for offset, part in reversed(moves) if offset > part.offset]
            for offset, part in down + up:
                _copy(file, part, file, offset)
            file.truncate(self._size)
        return offsets

    def _place(self, source: IO[bytes], part: Range, is_blob: bool, file: IO[bytes]) -> int:
        """The offset of the same bytes, if the pool has them, and otherwise a new one."""
        alignment = WINDOWS_GRANULE if part.length >= BLOCK else PAGE
        alignment = max(alignment, self._blob_alignment if is_blob else 0)
        source.seek(part.offset + max(part.length - _SAMPLE, 0) // 2)
        similar = self._offsets[part.length, hash(source.read(min(part.length, _SAMPLE)))]
        for offset in similar[-8:]:  # More would take long on tensors that are mostly zeros.
            other = self._unmoved.get(offset, Range(offset, part.length))
            pairs = zip(_blocks(source, part), _blocks(file, other), strict=True)
            if offset % alignment == 0 and all(new == old for new, old in pairs):
                return offset
        similar.append(offset := self._size + -self._size % alignment)
        self._unmoved[offset], self._size = part, offset + part.length
        return offset


def _blocks(file: IO[bytes], part: Range) -> Iterator[bytes]:
    return (_block(file, part, start) for start in range(0, part.length, BLOCK))


def _block(file: IO[bytes], part: Range, start: int) -> bytes:
    file.seek(part.offset + start)
    block = file.read(size := min(BLOCK, part.length - start))
    if len(block) != size:
        raise OSError(_CUT_SHORT)
    return block


def _copy(source: IO[bytes], part: Range, target: IO[bytes], offset: int) -> None:
    """The new place may overlap the old one in the same file."""
    starts = range(0, part.length, BLOCK)
    for start in reversed(starts) if source is target and offset > part.offset else starts:
        block = _block(source, part, start)
        target.seek(offset + start)
        target.write(block)

"""Give each external tensor its place in the data files."""

from __future__ import annotations

import hashlib
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from .._content import Piece, PieceReader, size_of
from ..runtime._shared.errors import WeightsError
from .structure import Reference

PAGE = 4096
# onnxruntime before 1.23 maps only at multiples of 64 KiB on Windows, and copies otherwise.
# Giving every tensor that alignment would add up to a third to a model; these few add little.
LARGE_TENSOR = 1 << 20
LARGE_ALIGNMENT = 1 << 16
ALIGNMENTS = [1 << power for power in range(6, 31)]


@dataclass(frozen=True)
class Settings:
    min_tensor_size: int = 1024
    alignment: int = PAGE
    shard_size: int | None = None

    def __post_init__(self) -> None:
        if _integer(self.min_tensor_size) < 0:
            raise _bad("min_tensor_size", self.min_tensor_size, "a number of bytes, 0 or more")
        if _integer(self.alignment) not in ALIGNMENTS:
            raise _bad("alignment", self.alignment, "a power of two from 64 to 2**30, such as 4096")
        if self.shard_size is not None and _integer(self.shard_size) < 1:
            raise _bad("shard_size", self.shard_size, "a number of bytes above 0, or None")


def shard_name(graph_name: str, index: int) -> str:
    return f"{graph_name}.data.{index}" if index else f"{graph_name}.data"


class Allocator:
    """Hands out places in the order asked, so that the weights are paged in sequentially."""

    def __init__(self, graph_name: str, settings: Settings) -> None:
        self._graph_name = graph_name
        self._settings = settings
        self._current = shard_name(graph_name, 0)
        self.sizes = {self._current: 0}
        self.padding = 0

    def place(self, size: int) -> tuple[Reference, int]:
        """The next place, and the padding that goes before it."""
        alignment = max(self._settings.alignment, LARGE_ALIGNMENT if size >= LARGE_TENSOR else 1)
        end = self.sizes[self._current]
        padding = -end % alignment
        limit = self._settings.shard_size
        if end and limit and end + padding + size > limit:
            self._current = shard_name(self._graph_name, len(self.sizes))
            end = padding = 0
        self.sizes[self._current] = end + padding + size
        self.padding += padding
        return Reference(self._current, end + padding), padding


def first_copies(pieces: Sequence[Piece]) -> list[int]:
    """For each piece, the index of the first one with the same bytes.

    Only pieces that agree in size and in their first bytes are read whole.
    """
    with PieceReader() as reader:

        def head(piece: Piece) -> int:
            return hash(reader.peek(piece, 4096))

        digests: dict[Piece, bytes] = {}  # Tensors may share one range of the source.

        def digest(piece: Piece) -> bytes:
            if piece not in digests:
                hasher = hashlib.sha256()
                for chunk in reader.chunks(piece):
                    hasher.update(chunk)
                digests[piece] = hasher.digest()
            return digests[piece]

        groups = [list(range(len(pieces)))]
        keys: tuple[Callable[[Piece], Hashable], ...] = (size_of, head, digest)
        for key in keys:
            split = defaultdict(list)
            for number, group in enumerate(groups):
                for index in group:
                    split[number, key(pieces[index])].append(index)
            groups = [group for group in split.values() if len(group) > 1]
    firsts = {index: group[0] for group in groups for index in group}
    return [firsts.get(index, index) for index in range(len(pieces))]


def _integer(value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        return -1


def _bad(argument: str, value: object, wanted: str) -> WeightsError:
    return WeightsError(f"{argument} is {value!r}. Give {wanted}.")

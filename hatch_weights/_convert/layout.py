"""Give each external tensor its place in the data files."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from .._config.alignment import LARGE_ALIGNMENT, LARGE_TENSOR, LayoutSettings
from .._content import Piece, PieceReader, size_of
from .structure import Reference


def shard_name(graph_name: str, index: int) -> str:
    """The name of one of a graph's data files, counted from 0."""
    return f"{graph_name}.data.{index}" if index else f"{graph_name}.data"


class Allocator:
    """Hands out places in the order asked, so that the weights are paged in sequentially."""

    def __init__(self, graph_name: str, settings: LayoutSettings) -> None:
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


def first_occurrences(pieces: Sequence[Piece]) -> list[int]:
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

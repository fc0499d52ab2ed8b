"""Repair the model that onnxruntime saves, so that it can be mapped and run safely.

onnxruntime 1.21 to 1.31 packs blobs of up to 1 MiB back to back, and its kernels then crash on
the ones that are not aligned. It also saves what it cannot load: shape inputs in the data file
and, in 1.28 and earlier at least, each initializer of a subgraph twice.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import IO

from .._shared.onnx import INT64
from .relocate import drop_repeated_initializers, relocate

# 64 would stop the crash, but 1.32 makes a private copy of a blob that is not on 256.
_ALIGNMENT = 4096
_LARGE = 1 << 20
_LARGE_ALIGNMENT = 1 << 16  # What Windows maps at.
_LONGEST_SHAPE_INPUT = 1 << 16
_BLOB = re.compile(r"(?<=\|)(\d+);(\d+)(?=;)")  # prepacked_N is OpType+hash|offset;length;0|...


def realign(graph: bytes, data: Path) -> bytes:
    """Align the ranges of the data file in place, and return the graph that fits it.

    Raises ValueError if either is cut short, which is how a full disk shows.
    """
    with data.open("r+b") as file:
        lengths: dict[int, int] = {}

        def note(offset: int, length: int) -> int:
            lengths[offset] = max(length, lengths.get(offset, 0))
            return offset

        graph = _move_ranges(drop_repeated_initializers(graph), file, note)
        if any(offset + length > data.stat().st_size for offset, length in lengths.items()):
            raise ValueError("onnxruntime's data file is cut short")
        offsets, shift = {}, 0
        for offset, length in sorted(lengths.items()):
            shift += -(offset + shift) % (_LARGE_ALIGNMENT if length >= _LARGE else _ALIGNMENT)
            offsets[offset] = offset + shift
        # Everything moves up, so working from the end overwrites nothing that is still needed.
        for old, new in reversed(offsets.items()):
            if old != new:
                _move_up(file, old, new, lengths[old])
        return _move_ranges(graph, file, lambda offset, _: offsets[offset])


def _move_ranges(graph: bytes, file: IO[bytes], move: Callable[[int, int], int]) -> bytes:
    def blob(match: re.Match[str]) -> str:
        return f"{move(int(match[1]), int(match[2]))};{match[2]}"

    def tensor(data_type: int, entries: dict[str, str]) -> dict[str, str] | bytes:
        if entries["location"] != Path(file.name).name:
            raise ValueError("onnxruntime left a tensor in the installed data file")
        offset, length = int(entries.get("offset", 0)), int(entries["length"])
        blobs = {k: _BLOB.sub(blob, v) for k, v in entries.items() if k.startswith("prepacked_")}
        if data_type == INT64 and length <= _LONGEST_SHAPE_INPUT and not blobs:
            file.seek(offset)
            if len(values := file.read(length)) == length:
                return values
        return {**entries, **blobs, "offset": str(move(offset, length))}

    return relocate(graph, tensor)


def _move_up(file: IO[bytes], old: int, new: int, length: int) -> None:
    for start in reversed(range(0, length, _LARGE)):
        file.seek(old + start)
        block = file.read(min(_LARGE, length - start))
        file.seek(new + start)
        file.write(block)

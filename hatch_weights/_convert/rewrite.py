"""Describe the new graph file: the source's bytes, with the storage of some tensors replaced."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from .._content import Blob, Content, Extent, Piece, size_of
from ..runtime._shared.onnx import RAW_DATA, external_fields
from ..runtime._shared.wire import header
from .structure import Frame, Reference, ScannedModel, Tensor


def reference_fields(reference: Reference, size: int) -> bytes:
    """The encoded fields that point a tensor at its place in a data file."""
    # onnxruntime refuses keys that it does not know, so there are only these three.
    values = reference.location, str(reference.offset), str(size)
    return external_fields(zip(("location", "offset", "length"), values, strict=True))


def rewrite(model: ScannedModel, places: Mapping[Tensor, Reference]) -> Content:
    """The new graph, in which the tensors in `places` are external and all others inline."""
    bodies: dict[Frame, list[Piece]] = {}
    for tensor in model.tensors:
        storage: list[Piece]
        if tensor in places:
            storage = [reference_fields(places[tensor], tensor.size)]
        elif tensor.reference and tensor.values is not None:
            storage = [header(RAW_DATA, tensor.size), tensor.values]
        else:
            continue
        for frame in tensor.frames:
            bodies[frame] = [
                Extent(model.file, start, end - start)
                for start, end in tensor.kept
                if frame.body <= start < frame.end
            ]
        bodies[tensor.frames[-1]] += storage
    return Content(_splice(model.file, _with_new_lengths(bodies)))


def _with_new_lengths(bodies: Mapping[Frame, list[Piece]]) -> list[tuple[int, int, list[Piece]]]:
    """The edits, as (start, end, replacement): new bodies, and the lengths that enclose them."""
    growth: dict[int, dict[Frame, int]] = defaultdict(lambda: defaultdict(int))
    edits = []
    for frame, body in bodies.items():
        growth[frame.depth][frame] = sum(map(size_of, body)) - (frame.end - frame.body)
    for depth in range(max(growth, default=0), 0, -1):
        for frame, grown in growth[depth].items():
            prefix = header(frame.tag, frame.end - frame.body + grown)
            end = frame.end if frame in bodies else frame.body
            edits.append((frame.start, end, [prefix, *bodies.get(frame, ())]))
            if frame.parent:
                growth[depth - 1][frame.parent] += grown + len(prefix) - (frame.body - frame.start)
    return sorted(edits, key=lambda edit: edit[0])


def _splice(file: Blob, edits: list[tuple[int, int, list[Piece]]]) -> Iterator[Piece]:
    position = 0
    for start, end, replacement in edits:
        yield Extent(file, position, start - position)
        yield from replacement
        position = end
    yield Extent(file, position, file.size - position)

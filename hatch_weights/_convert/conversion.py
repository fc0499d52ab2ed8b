"""Plan a conversion: every byte of the output is decided here, and none is written."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .._alignment import Settings
from .._content import Content, Piece, Zeros
from ..runtime._shared.errors import WeightsError
from .layout import Allocator, first_copies, shard_name
from .placement import Placement, inline_bytes, itemize
from .report import Report
from .rewrite import rewrite
from .structure import Reference, ScannedModel, Tensor

_LARGEST_GRAPH = (1 << 31) - 1  # Protobuf's limit for one message.


@dataclass(frozen=True)
class Conversion:
    files: Mapping[str, Content]  # The graph comes first.
    places: Mapping[Tensor, Reference]
    report: Report


def plan_conversion(model: ScannedModel, graph_name: str, settings: Settings) -> Conversion:
    placement = Placement(model, settings.min_tensor_size)
    inline: dict[Tensor, str] = {}
    moving: list[tuple[Tensor, Piece]] = []
    for tensor in model.tensors:
        if reason := placement.reason(tensor):
            inline[tensor] = reason
        elif tensor.values is not None:
            moving.append((tensor, tensor.values))

    allocator = Allocator(graph_name, settings)
    shards: dict[str, list[Piece]] = {shard_name(graph_name, 0): []}
    places: dict[Tensor, Reference] = {}
    duplicates = 0
    firsts = first_copies([values for _, values in moving])
    for index, (tensor, values) in enumerate(moving):
        if firsts[index] != index:
            places[tensor] = places[moving[firsts[index]][0]]
            duplicates += tensor.size
        else:
            places[tensor], padding = allocator.place(tensor.size)
            shards.setdefault(places[tensor].location, []).extend((Zeros(padding), values))

    graph = rewrite(model, places)
    why = itemize(inline_bytes(model, inline), graph.size)
    report = make_report(model.file.name, graph_name, allocator, duplicates, why)
    files = {graph_name: graph, **{name: Content(pieces) for name, pieces in shards.items()}}
    return Conversion(files, places, report)


def make_report(
    source: str, graph_name: str, allocator: Allocator, duplicates: int, inline: Mapping[str, int]
) -> Report:
    """Sum up a conversion, and refuse one whose graph no reader could open."""
    report = Report(
        files=(graph_name, *allocator.sizes),
        external_bytes=sum(allocator.sizes.values()) - allocator.padding,
        inline_bytes=sum(inline.values()),
        padding_bytes=allocator.padding,
        duplicate_bytes=duplicates,
        inline_reasons=inline,
    )
    if report.inline_bytes > _LARGEST_GRAPH:
        raise WeightsError(
            f"{source}: the graph would pass protobuf's limit of 2 GiB, most of it "
            f"{next(iter(inline))}. Lower min-tensor-size, or keep those values in initializers."
        )
    return report

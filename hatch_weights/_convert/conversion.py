"""Plan a conversion: every byte of the output is decided here, and none is written."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from .._config.alignment import LayoutSettings
from .._content import Content, Piece, Zeros
from ..runtime._shared.errors import WeightsError
from .layout import Allocator, first_occurrences, shard_name
from .placement import Placement, bytes_by_reason, inline_bytes
from .report import Report
from .rewrite import rewrite
from .structure import Reference, ScannedModel, Tensor

_LARGEST_GRAPH = (1 << 31) - 1  # Protobuf's limit for one message.


@dataclass(frozen=True)
class Conversion:
    """The planned graphs and data files, and the place of each tensor that moves."""

    graphs: Mapping[str, Content]
    data: Mapping[str, Content]
    places: Mapping[Tensor, Reference]
    report: Report

    @property
    def files(self) -> dict[str, Content]:
        return {**self.graphs, **self.data}


def plan_conversion(
    models: Mapping[str, ScannedModel],
    stem: str,
    settings: LayoutSettings,
    *,
    nested_inline: bool = False,
) -> Conversion:
    """Convert graphs that lie side by side, given by file name. They share `<stem>.data`."""
    inline: dict[str, dict[Tensor, str]] = {name: {} for name in models}
    moving: list[tuple[Tensor, Piece]] = []
    for name, model in models.items():
        placement = Placement(model, settings.min_tensor_size, nested_inline=nested_inline)
        for tensor in model.tensors:
            if reason := placement.reason(tensor):
                inline[name][tensor] = reason
            elif tensor.values is not None:
                moving.append((tensor, tensor.values))

    allocator = Allocator(stem, settings)
    shards: dict[str, list[Piece]] = {shard_name(stem, 0): []}
    places: dict[Tensor, Reference] = {}
    duplicates = 0
    firsts = first_occurrences([values for _, values in moving])
    for index, (tensor, values) in enumerate(moving):
        if firsts[index] != index:
            places[tensor] = places[moving[firsts[index]][0]]
            duplicates += tensor.size
        else:
            places[tensor], padding = allocator.place(tensor.size)
            shards.setdefault(places[tensor].location, []).extend((Zeros(padding), values))

    graphs = {name: rewrite(model, places) for name, model in models.items()}
    why = {
        n: bytes_by_reason(inline_bytes(model, inline[n]), graphs[n].size)
        for n, model in models.items()
    }
    report = make_report(why, allocator, duplicates)
    return Conversion(
        graphs, {name: Content(each) for name, each in shards.items()}, places, report
    )


def make_report(
    inline: Mapping[str, Mapping[str, int]], allocator: Allocator, duplicates: int
) -> Report:
    """Sum up a conversion, given each graph's bytes by reason. Refuses one that is too large."""
    reasons: Counter[str] = Counter()
    for graph, sizes in inline.items():
        if sum(sizes.values()) > _LARGEST_GRAPH:
            raise WeightsError(
                f"{graph}: the graph would pass protobuf's limit of 2 GiB, most of it "
                f"{next(iter(sizes))}. Lower min-tensor-size, or keep those values in initializers."
            )
        reasons.update(sizes)
    return Report(
        files=(*inline, *allocator.sizes),
        external_bytes=sum(allocator.sizes.values()) - allocator.padding,
        inline_bytes=reasons.total(),
        padding_bytes=allocator.padding,
        duplicate_bytes=duplicates,
        inline_reasons=dict(reasons.most_common()),
    )

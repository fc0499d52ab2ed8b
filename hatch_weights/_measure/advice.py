"""Work out from a model's figures the memory of several workers, and the mode to use."""

from __future__ import annotations

from typing import NamedTuple

from .._config.model import Policy
from .comparison import Figures
from .model import MODES, ModelReport

_MAX_PRIVATE_SHARE = 0.8  # A mode is recommended if it keeps less of the source's memory.
_MAX_SLOWDOWN = 1.15  # Of `mapped` mode, against the source.


class Recommendation(NamedTuple):
    """The mode to use, and a sentence that tells the user why."""

    mode: str  # Or "source", if no mode saves memory.
    sentence: str


def total_memory(found: ModelReport, workers: int) -> dict[str, int]:
    """The memory of several workers, by mode: private memory for each, and mapped files once."""
    totals = {}
    for mode in ("source", *MODES):
        if figures := _of_every_graph(found, mode):
            # The graphs of a folder map the same data, which is in memory only once.
            cached = found.preparing.cache_size if found.preparing and mode == "prepared" else 0
            shared = min(sum(each.mapped for each in figures), found.size + cached)
            totals[mode] = workers * _private(figures) + shared
    return totals


def recommend(found: ModelReport) -> Recommendation:
    """The mode to use. It is never one that keeps more private memory than the source."""
    source, plain, mapped, prepared = (_of_every_graph(found, mode) for mode in ("source", *MODES))

    def share(figures: list[Figures]) -> float:
        return _private(figures) / _private(source) if figures and _private(source) else 1

    setting = ""
    if found.size < Policy.threshold:
        setting = ", with `externalize: always` since it is under 100 MB"
    if share(prepared) < _MAX_PRIVATE_SHARE:
        return Recommendation(
            "prepared",
            f"Use the default, prepared{setting}: it keeps {share(prepared):.0%} of the source's "
            "private memory.",
        )
    if share(mapped) < _MAX_PRIVATE_SHARE and _latency(mapped) <= _MAX_SLOWDOWN * _latency(source):
        return Recommendation(
            "mapped",
            f'Use mode="mapped"{setting}: it keeps {share(mapped):.0%} of the source\'s private '
            "memory, and needs no cache.",
        )
    if share(plain) < 1:
        return Recommendation(
            "plain",
            f'Use mode="plain": it keeps {share(plain):.0%} of the source\'s private memory, and '
            "no other mode saves much at full speed.",
        )
    return Recommendation(
        "source", "Use the model as it is: no mode saves much private memory at full speed."
    )


def _of_every_graph(found: ModelReport, mode: str) -> list[Figures]:
    """The figures of one mode, or none if some graph lacks that mode."""
    figures = [modes[mode] for modes in found.rows.values() if mode in modes]
    return figures if len(figures) == len(found.rows) else []


def _private(figures: list[Figures]) -> int:
    return sum(each.private for each in figures)


def _latency(figures: list[Figures]) -> float:
    return sum(each.latency or 0 for each in figures)

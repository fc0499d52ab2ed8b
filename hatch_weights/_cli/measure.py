"""`hatch-weights measure`."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict

from .._config.model import Policy
from .._measure.bench import Figures
from .._measure.survey import MODES, Survey, survey
from ..runtime._shared.units import format_size
from .printing import Outcome, bar

_WORTHWHILE = 0.8  # A mode is recommended if it keeps less than this share of private memory.
_NOT_SLOWER = 1.15


def run(arguments: Namespace) -> Outcome:
    found = survey(arguments.model, arguments.inputs, lambda step: print(step, file=sys.stderr))
    totals = _totals(found, arguments.workers)
    mode, advice = _recommend(found)
    lines = [f"{arguments.model.name or arguments.model}: {format_size(found.size)}", *table(found)]
    if cost := found.preparing:
        peak = f", peak {_mib(cost.peak_memory)} of private memory" * bool(cost.peak_memory)
        lines.append(f"Cache:      {_mib(cost.cache_size)}")
        lines.append(f"Preparing:  {cost.seconds:.1f} s once{peak}")
    shown = ", ".join(f"{name} {_mib(size)}" for name, size in totals.items())
    lines += [f"{f'{arguments.workers} workers:':<11} {shown}", "", *found.notes, advice]
    rows = [
        {"graph": graph, "mode": name, **asdict(figures)}
        for graph, modes in found.rows.items()
        for name, figures in modes.items()
    ]
    facts: dict[str, object] = {
        "size": found.size,
        "rows": rows,
        "preparing": found.preparing and asdict(found.preparing),
        "workers": {"count": arguments.workers, "total": totals},
        "recommended": mode,
        "recommendation": advice,
        "notes": found.notes,
    }
    return Outcome(lines, facts)


def table(found: Survey) -> Iterator[str]:
    for graph, modes in found.rows.items():
        yield ""
        if len(found.rows) > 1:
            yield graph
        yield f"{'mode':<9} {'private memory':<30} {'start':>7} {'latency':>10}  outputs"
        most = max(figures.private for figures in modes.values()) or 1
        for mode, figures in modes.items():
            latency = "-" if figures.latency is None else f"{figures.latency * 1000:,.1f} ms"
            outputs = {True: "identical", False: "differ", None: "-"}[figures.identical]
            memory = f"{_mib(figures.private):>9} {bar(figures.private / most)}"
            yield f"{mode:<9} {memory} {figures.start:>5.2f} s {latency:>10}  {outputs}"
    yield ""


def _all_graphs(found: Survey, mode: str) -> list[Figures]:
    """The figures of every graph in one mode, or none if some graph lacks that mode."""
    figures = [modes[mode] for modes in found.rows.values() if mode in modes]
    return figures if len(figures) == len(found.rows) else []


def _totals(found: Survey, workers: int) -> dict[str, int]:
    """Each worker has its own private memory, and all of them share the mapped files."""
    limits = {"prepared": found.preparing.cache_size if found.preparing else 0}
    return {
        mode: workers * sum(each.private for each in figures)
        + min(sum(each.mapped for each in figures), limits.get(mode, found.size))
        for mode in ("source", *MODES)
        if (figures := _all_graphs(found, mode))
    }


def _recommend(found: Survey) -> tuple[str, str]:
    def total(mode: str, key: str) -> float:
        return sum(getattr(each, key) or 0 for each in _all_graphs(found, mode))

    def share(mode: str) -> float:
        return total(mode, "private") / max(total("source", "private"), 1)

    def saves(mode: str) -> bool:
        return bool(_all_graphs(found, mode)) and share(mode) < _WORTHWHILE

    small = ", with `externalize: always` since it is under 100 MB" * (
        found.size < Policy.threshold
    )
    is_mapped_fast = total("mapped", "latency") <= _NOT_SLOWER * total("source", "latency")
    if saves("prepared"):
        return "prepared", (
            f"Use the default, prepared{small}: it keeps {share('prepared'):.0%} of the source's "
            "private memory."
        )
    if saves("mapped") and is_mapped_fast:
        return "mapped", (
            f'Use mode="mapped"{small}: it keeps {share("mapped"):.0%} of the source\'s private '
            "memory, and needs no cache."
        )
    return "plain", 'Use mode="plain": no mode saves much of this model\'s memory at full speed.'


def _mib(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"

"""`hatch-weights measure`."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict

from .._measure.advice import recommend, total_memory
from .._measure.bench import format_memory
from .._measure.survey import Survey, survey
from ..runtime._shared.units import format_size
from .printing import Outcome, bar


def run(arguments: Namespace) -> Outcome:
    found = survey(arguments.model, arguments.inputs, lambda step: print(step, file=sys.stderr))
    totals = total_memory(found, arguments.workers)
    mode, advice = recommend(found)
    lines = [f"{arguments.model.name or arguments.model}: {format_size(found.size)}", *table(found)]
    if cost := found.preparing:
        peak = f", peak {format_memory(cost.peak_memory)} of private memory"
        lines.append(f"Cache:      {format_memory(cost.cache_size)}")
        lines.append(f"Preparing:  {cost.seconds:.1f} s once{peak if cost.peak_memory else ''}")
    shown = ", ".join(f"{name} {format_memory(size)}" for name, size in totals.items())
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
            memory = f"{format_memory(figures.private):>9} {bar(figures.private / most)}"
            yield f"{mode:<9} {memory} {figures.start:>5.2f} s {latency:>10}  {outputs}"
    yield ""

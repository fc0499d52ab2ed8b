"""`hatch-weights measure`, of a model or of a whole command."""

import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict

from .._measure.command import MODE_NAMES, CommandReport, measure_command
from .._measure.model import ModelReport, measure_model
from .._measure.processes import format_memory
from ..runtime._shared.errors import format_size
from .printing import Outcome, bar

_ROW_KEYS = "private", "peak", "mapped", "start", "latency", "identical", "problem"


def run(arguments: Namespace) -> Outcome:
    """Measure the command after `--` if there is one, and otherwise the model."""
    if arguments.command_line:
        return _report_on_command(arguments.command_line)
    return _report_on_model(arguments)


def _say(step: str) -> None:
    print(step, file=sys.stderr)


def _report_on_command(command: list[str]) -> Outcome:
    found = measure_command(command, _say)
    first, low = found.first_start, found.rows[-1]
    lines = [
        shlex.join(command),
        *_command_table(found),
        f"First start:  peak {format_memory(first.peak)}, {first.seconds:.1f} s, "
        f"with {MODE_NAMES['low']}",
        f"Cache:        {format_memory(found.cache_size)}",
        *(
            f"Not shared:   {each.path or 'a model given as bytes'}: {each.reason}"
            for each in low.sessions
            if each.reason
        ),
    ]
    return Outcome(lines, {"command": command, **asdict(found)})


def _command_table(found: CommandReport) -> Iterator[str]:
    yield ""
    yield f"{'':<20} {'peak private memory':<30} {'settled':>9} {'time':>8}"
    most = max(row.peak for row in found.rows) or 1
    for row in found.rows:
        peak = f"{format_memory(row.peak):>9} {bar(row.peak / most)}"
        settled = format_memory(row.private)
        yield f"{MODE_NAMES[row.mode]:<20} {peak} {settled:>9} {row.seconds:>6.1f} s"
    yield ""


def _report_on_model(arguments: Namespace) -> Outcome:
    found = measure_model(arguments.model, arguments.inputs, _say)
    workers = arguments.workers or 8
    totals = found.total_memory(workers)
    mode, advice = found.recommendation()
    lines = [f"{arguments.model.name or arguments.model}: {format_size(found.size)}"]
    lines += _model_table(found)
    if cost := found.preparing:
        peak = f", peak {format_memory(cost.total_peak_memory)} of private memory"
        lines.append(f"Cache:      {format_memory(cost.cache_size)}")
        lines.append(f"Preparing:  {cost.seconds:.1f} s once{peak if cost.peak_memory else ''}")
    shown = ", ".join(f"{name} {format_memory(size)}" for name, size in totals.items())
    lines += [f"{f'{workers} workers:':<11} {shown}", "", *found.notes, advice]
    rows = [
        {"graph": graph, "mode": name, **{key: getattr(figures, key) for key in _ROW_KEYS}}
        for graph, modes in found.rows.items()
        for name, figures in modes.items()
    ]
    facts: dict[str, object] = {
        "size": found.size,
        "rows": rows,
        "preparing": found.preparing and asdict(found.preparing),
        "workers": {"count": workers, "total": totals},
        "recommended": mode,
        "recommendation": advice,
        "notes": found.notes,
    }
    return Outcome(lines, facts)


def _model_table(found: ModelReport) -> Iterator[str]:
    for graph, modes in found.rows.items():
        yield ""
        if len(found.rows) > 1:
            yield graph
        memory = f"{'private memory':<30} {'run peak':>9}"
        yield f"{'mode':<9} {memory} {'start':>7} {'latency':>10}  outputs"
        most = max(figures.private for figures in modes.values()) or 1
        for mode, figures in modes.items():
            latency = "-" if figures.latency is None else f"{figures.latency * 1000:,.1f} ms"
            outputs = {True: "identical", False: "differ", None: "-"}[figures.identical]
            memory = f"{format_memory(figures.private):>9} {bar(figures.private / most)}"
            peak = f"{format_memory(figures.peak):>9}"
            yield f"{mode:<9} {memory} {peak} {figures.start:>5.2f} s {latency:>10}  {outputs}"
    yield ""

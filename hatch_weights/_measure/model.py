"""Measure a model that belongs to no project in every mode, and recommend one."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from .._config.alignment import LayoutSettings
from .._config.model import ModelTestConfig, Policy
from .._convert.structure import ScannedModel
from .._release.models import ModelPlan
from .._release.standalone import MODEL as MODEL
from .._release.standalone import plan_alone
from .._release.write import write_loader_folder
from ..runtime._shared.errors import WeightsError
from .arrays import Feed, difference, read_arrays
from .scratch import ScratchInstall, scratch_folder, size_on_disk
from .worker import Figures, Job, Worker, WorkerError, run_once

MODES = ("plain", "mapped", "prepared")
_MAX_PRIVATE_SHARE = 0.8  # A mode is recommended if it keeps less of the source's memory.
_MAX_SLOWDOWN = 1.15  # Of `mapped` mode, against the source.


@dataclass(frozen=True)
class PreparingCost:
    """What the first start on a machine costs. Peaks are of private memory, in bytes."""

    seconds: float
    peak_memory: int  # Of the process that prepares.
    total_peak_memory: int  # Of that process and the app together.
    cache_size: int


@dataclass
class ModelReport:
    """All that `measure` found out about one model."""

    size: int
    rows: dict[str, dict[str, Figures]] = field(default_factory=dict)  # By graph, then by mode.
    preparing: PreparingCost | None = None
    notes: list[str] = field(default_factory=list)

    def total_memory(self, workers: int) -> dict[str, int]:
        """The memory of several workers, by mode: private memory for each, mapped files once."""
        totals = {}
        for mode in ("source", *MODES):
            if figures := self._of_every_graph(mode):
                # The graphs of a folder map the same data, which is in memory only once.
                cached = self.preparing.cache_size if self.preparing and mode == "prepared" else 0
                shared = min(sum(each.mapped for each in figures), self.size + cached)
                totals[mode] = workers * sum(each.private for each in figures) + shared
        return totals

    def recommendation(self) -> tuple[str, str]:
        """The mode to use, or "source" if none saves memory, and a sentence that says why."""
        plain, mapped, prepared = (self._ratio(mode, "private") for mode in MODES)
        keeps = "it keeps {:.0%} of the source's private memory".format
        setting = ""
        if self.size < Policy.threshold:
            setting = ", with `externalize: always` since it is under 100 MB"
        if prepared < _MAX_PRIVATE_SHARE:
            return "prepared", f"Use the default, prepared{setting}: {keeps(prepared)}."
        if mapped < _MAX_PRIVATE_SHARE and self._ratio("mapped", "latency") <= _MAX_SLOWDOWN:
            return "mapped", f'Use mode="mapped"{setting}: {keeps(mapped)}, and needs no cache.'
        if plain < 1:
            others = "no other mode saves much at full speed"
            return "plain", f'Use mode="plain": {keeps(plain)}, and {others}.'
        return "source", "Use the model as it is: no mode saves much private memory at full speed."

    def _ratio(self, mode: str, figure: str) -> float:
        """A mode's figure against the source's. It is 1, and so no gain, if the mode fails."""
        own, source = self._of_every_graph(mode), self._of_every_graph("source")
        whole = sum(getattr(each, figure) or 0 for each in source)
        if not own or not whole or any(each.problem for each in own):
            return 1
        return float(sum(getattr(each, figure) or 0 for each in own) / whole)

    def _of_every_graph(self, mode: str) -> list[Figures]:
        """The figures of one mode, or none if some graph lacks that mode."""
        figures = [modes[mode] for modes in self.rows.values() if mode in modes]
        return figures if len(figures) == len(self.rows) else []


@contextmanager
def install_alone(path: Path) -> Iterator[tuple[ScratchInstall, ModelPlan]]:
    """Install an app that has a file or a folder as its one model, externalized."""
    model = plan_alone(path, LayoutSettings(), graphs_only=True)
    with scratch_folder() as folder:
        scratch = ScratchInstall(folder)
        write_loader_folder(scratch.site / scratch.loader, model)
        yield scratch, model


def measure_model(
    path: Path, inputs: Path | None, say: Callable[[str], None], *, seconds: float = 2
) -> ModelReport:
    """Measure a model in every mode. Each mode's latency is timed for `seconds`."""
    given = read_arrays(inputs) if inputs else {}
    say(f"Converting {path}")
    with install_alone(path) as (scratch, model):
        graphs = model.resolved.graphs
        feeds = {name: _feed_from(given, graph) for name, graph in graphs.items() if inputs}
        if inputs and all(feed is None for feed in feeds.values()):
            wanted = "; ".join(", ".join(graph.graphs[0].inputs) for graph in graphs.values())
            raise WeightsError(
                f"{inputs} has {', '.join(given) or 'no arrays'}, and {path} takes {wanted}. "
                "Save one array for each input, under its name."
            )
        report = ModelReport(model.resolved.size)
        say("Preparing")
        try:
            first = run_once(scratch.packaged_job(MODEL, "prepared", dict.fromkeys(graphs)))
            peak = first.child_peak or first.start_peak  # If no child can start, the app prepares.
            cache_size = size_on_disk(scratch.cache)
            report.preparing = PreparingCost(first.start, peak, first.start_peak, cache_size)
        except WorkerError as error:
            report.notes.append(f"The prepared model {error}.")
        for name, graph in graphs.items():
            label = name if model.resolved.is_folder else path.name
            say(f"Measuring {label}")
            try:
                # The graphs divide the time, so that a folder takes little longer than one graph.
                rows, notes = _measure_graph(
                    scratch, name, graph, feeds.get(name), seconds / len(graphs)
                )
            except WorkerError as error:
                report.notes.append(f"{label} {error}.")
            else:
                report.rows[label] = rows
                report.notes += [f"{label}: {note}" for note in notes]
    if not report.rows:
        failures = report.notes[-len(graphs) :]
        raise WeightsError("\n".join([*failures, "Check it with onnxruntime itself."]))
    return report


def _feed_from(arrays: Feed, graph: ScannedModel) -> Feed | None:
    """A graph's inputs among the arrays, if all are there. One with an initializer may not be."""
    inputs = graph.graphs[0].inputs
    if set(inputs) <= {*arrays, *(tensor.name for tensor in graph.tensors)}:
        return {name: arrays[name] for name in inputs if name in arrays}
    return None


def _measure_graph(
    scratch: ScratchInstall, name: str, graph: ScannedModel, feed: Feed | None, seconds: float
) -> tuple[dict[str, Figures], list[str]]:
    """The figures of one graph by mode, and what the user should know about them."""
    path, notes = scratch.source_path(graph), []
    if feed is None:
        feed, advice = scratch.generate_inputs(path, "pass --inputs")
        notes += [advice] if advice else []
    with Worker(scratch.stock_job({name: path}, {name: feed})) as worker:
        comparison = Comparison(worker, seconds)
        source = comparison.reference
        if source.run_error:
            notes.append(f"it does not run on these inputs: {source.run_error}. Check --inputs.")
        elif source.latency is not None and source.identical is None:
            notes.append("two runs of the source differ, so outputs cannot be compared.")
        rows = {"source": source}
        for mode in MODES:
            try:
                rows[mode] = comparison.measure(scratch.packaged_job(MODEL, mode, {name: feed}))
            except WorkerError as error:
                notes.append(f"in {mode} mode it {error}.")
                continue
            if rows[mode].problem:
                notes.append(f"in {mode} mode it {rows[mode].problem}.")
            notes += rows[mode].log
    return rows, notes


class Comparison:
    """Measures jobs against a reference, which stays open so that the two can run alternately."""

    def __init__(self, worker: Worker, seconds: float) -> None:
        self._worker = worker
        self._seconds = seconds
        self.reference = found = worker.open()
        if not found.run_error and found.runs[0]:
            found.latency = statistics.median(self._time_alternately(worker)[0])
            found.identical = None if difference(found.runs[0], found.runs[1]) else True

    def measure(self, job: Job) -> Figures:
        """Start a job, and compare its latency and outputs with the reference's."""
        with Worker(job) as worker:
            found = worker.open()
            if self.reference.latency is None:
                return found
            if found.run_error:
                return replace(found, problem=f"does not run: {found.run_error}")
            # Take a ratio of alternate runs, so that other load on the machine affects both.
            pairs = zip(*self._time_alternately(self._worker, worker), strict=True)
            ratio = statistics.median(own / reference for reference, own in pairs)
        found.latency = self.reference.latency * ratio
        if self.reference.identical:
            outputs = found.runs[0], self.reference.runs[0]
            found.identical = not difference(*outputs)
            if gap := difference(*outputs, ModelTestConfig.tolerance):
                found.problem = f"has an output that {gap}"
        return replace(found, runs=[])  # Outputs can be large.

    def _time_alternately(self, *workers: Worker) -> list[list[float]]:
        times: list[list[float]] = [[] for _ in workers]
        deadline = time.monotonic() + self._seconds * len(workers) / 2
        while not times[0] or time.monotonic() < deadline:
            for worker, seconds in zip(workers, times, strict=True):
                seconds.append(worker.time_one_run())
        return times

"""Measure a model that belongs to no project in every mode, and recommend one."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._archive import metadata
from .._archive.reading import WheelFile
from .._archive.wheel import WheelWriter
from .._build.models import ModelPlan
from .._build.standalone import MODEL, plan_path
from .._build.wheel import build_wheel
from .._config.alignment import LayoutSettings
from .._config.model import Config, Policy
from .._convert.structure import ScannedModel
from .._progress import Progress
from ..runtime._shared.errors import WeightsError
from .arrays import difference, read_arrays
from .scratch import size_on_disk
from .scratch_install import ScratchInstall, scratch_install
from .worker import Job, Worker, WorkerError, WorkerReport, run_once

MODES = ("plain", "mapped", "prepared")
PACKAGE = "app"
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


@contextmanager
def install_alone(path: Path) -> Iterator[tuple[ScratchInstall, ModelPlan]]:
    """Build and unpack an app that has a file or a folder as its one model, externalized."""
    model = plan_path(path, LayoutSettings(), graphs_only=True)
    with scratch_install() as scratch:
        wheel = scratch.folder / "converted.whl"
        with wheel.open("wb") as output:
            writer = WheelWriter(output, Progress("", 0))
            writer.add_text(f"{PACKAGE}/__init__.py", b"")
            writer.add_text("app-0.dist-info/METADATA", metadata.compose(PACKAGE, "0"))
            writer.finish("app-0.dist-info/RECORD")
        with WheelFile.at(wheel) as base:
            build_wheel([model], Config((model.config,), model.policy, path.name), base, {}, wheel)
        with WheelFile.at(wheel) as built:
            scratch.install([built], f"{PACKAGE}/_weights")
        wheel.unlink()
        yield scratch, model


def measure_model(
    path: Path,
    inputs: Path | None,
    say: Callable[[str], None],
    *,
    starts: int = 1,
    seconds: float = 2,
) -> ModelReport:
    """Measure a model in every mode.

    Each figure is the median of `starts` processes, and latency is timed for `seconds`.
    """
    given = read_arrays(inputs) if inputs else {}
    say(f"Converting {path}")
    with install_alone(path) as (scratch, model):
        graphs = model.resolved.graphs
        with_given_inputs = [
            name for name, graph in graphs.items() if inputs and _has_inputs_for(graph, given)
        ]
        if inputs and not with_given_inputs:
            wanted = "; ".join(", ".join(graph.graphs[0].inputs) for graph in graphs.values())
            raise WeightsError(
                f"{inputs} has {', '.join(given) or 'no arrays'}, and {path} takes {wanted}. "
                "Save one array for each input, under its name."
            )
        result = ModelReport(model.resolved.size)
        say("Preparing")
        result.preparing = _prepare(scratch, result.notes)
        # The graphs divide the time for latency, so that a folder takes little longer than one.
        sampling = _Sampling(starts, seconds / len(graphs), say)
        for name, graph in graphs.items():
            label = name if model.resolved.is_folder else path.name
            feed = (
                _save_inputs(given, graph, scratch.folder / "given.npz")
                if name in with_given_inputs
                else None
            )
            try:
                result.rows[label] = _measure_graph(
                    scratch, name, label, graph, feed, sampling, result.notes
                )
            except WorkerError as error:
                result.notes.append(f"{label} {error}.")
    if not result.rows:
        failures = result.notes[-len(graphs) :]
        raise WeightsError("\n".join([*failures, "Check it with onnxruntime itself."]))
    return result


class _Sampling(NamedTuple):
    """How often and how long to measure each graph, and where to report progress."""

    starts: int
    seconds: float
    say: Callable[[str], None]


def _measure_graph(
    scratch: ScratchInstall,
    name: str,
    label: str,
    graph: ScannedModel,
    feed: Path | None,
    sampling: _Sampling,
    notes: list[str],
) -> dict[str, Figures]:
    source = scratch.source_path(graph)
    if feed is None:
        sampling.say(f"Generating inputs for {label}")
        generated = scratch.generate_inputs(source)
        if (feed := generated.path) is None:
            notes.append(f"{label}: {generated.advice('pass --inputs')}")
    sampling.say(f"Measuring {label}: source")
    reference = scratch.stock_job({name: source}, {name: feed})
    with Worker(reference) as worker:
        comparison = Comparison(worker, reference, starts=sampling.starts, seconds=sampling.seconds)
        rows = {"source": comparison.reference}
        for mode in MODES:
            sampling.say(f"Measuring {label}: {mode}")
            try:
                rows[mode] = comparison.measure(scratch.packaged_job(MODEL, mode, {name: feed}))
            except WorkerError as error:
                notes.append(f"{label} in {mode} mode {error}.")
    notes += _notes(label, rows)
    return rows


def _prepare(scratch: ScratchInstall, notes: list[str]) -> PreparingCost | None:
    try:
        opened = run_once(scratch.preparing_job(MODEL))
    except WorkerError as error:
        notes.append(f"The prepared model {error}.")
        return None
    peak = opened.child_peak or opened.start_peak  # Where no child can start, the app prepares.
    return PreparingCost(opened.start, peak, opened.start_peak, size_on_disk(scratch.cache))


def _has_inputs_for(graph: ScannedModel, arrays: Mapping[str, Any]) -> bool:
    """Whether the arrays cover the graph's inputs. One with an initializer needs none."""
    return set(graph.graphs[0].inputs) <= {*arrays, *(tensor.name for tensor in graph.tensors)}


def _save_inputs(arrays: Mapping[str, Any], graph: ScannedModel, path: Path) -> Path:
    np.savez(path, **{name: arrays[name] for name in graph.graphs[0].inputs if name in arrays})
    return path


def _notes(label: str, rows: Mapping[str, Figures]) -> Iterator[str]:
    source = rows["source"]
    if source.run_error:
        yield f"{label} does not run on these inputs: {source.run_error}. Check --inputs."
    elif source.latency is not None and source.identical is None:
        yield f"{label}: two runs of the source differ, so outputs cannot be compared."
    for mode, figures in rows.items():
        if figures.run_error and not source.run_error:
            yield f"{label} does not run in {mode} mode: {figures.run_error}."
        yield from figures.log


@dataclass(frozen=True)
class Figures:
    """One model in one mode. The fields are medians of `WorkerReport` over several starts."""

    private: int
    private_once: int
    peak: int  # During a run.
    mapped: int
    start: float
    latency: float | None
    identical: bool | None  # None if it could not run, or if the reference's own runs differ.
    log: list[str]
    run_error: str | None


class Comparison:
    """Measures jobs against a reference, which stays open so that the two can run alternately."""

    def __init__(self, reference: Worker, job: Job, *, starts: int, seconds: float) -> None:
        self._reference = reference
        self._starts = starts
        self._seconds = seconds
        earlier = [run_once(job) for _ in range(starts - 1)]
        self._opened = reference.open()
        runs = self._opened.runs
        self._can_run = len(runs) == 2 and bool(runs[0])
        self._is_repeatable = self._can_run and not difference(*runs)  # type: ignore[arg-type, unused-ignore]
        latency = statistics.median(self._time_alternately(reference)[0]) if self._can_run else None
        self.reference = self._figures([*earlier, self._opened], latency)

    def measure(self, job: Job) -> Figures:
        """Start a job several times, and compare its latency and outputs with the reference."""
        starts = [run_once(job) for _ in range(self._starts - 1)]
        with Worker(job) as worker:
            starts.append(worker.open())
            if self.reference.latency is None or starts[-1].run_error:
                return self._figures(starts, None)
            # Take a ratio of alternate runs, so that other load on the machine affects both.
            pairs = zip(*self._time_alternately(self._reference, worker), strict=True)
            ratio = statistics.median(own / reference for reference, own in pairs)
        return self._figures(starts, self.reference.latency * ratio)

    def _time_alternately(self, *workers: Worker) -> list[list[float]]:
        times: list[list[float]] = [[] for _ in workers]
        deadline = time.monotonic() + self._seconds * len(workers) / 2
        while not times[0] or time.monotonic() < deadline:
            for worker, seconds in zip(workers, times, strict=True):
                seconds.append(worker.time_one_run())
        return times

    def _figures(self, starts: list[WorkerReport], latency: float | None) -> Figures:
        last = starts[-1]
        figures = Figures(
            private=int(statistics.median(start.private for start in starts)),
            private_once=int(statistics.median(start.private_once for start in starts)),
            peak=int(statistics.median(start.run_peak for start in starts)),
            mapped=last.mapped,
            start=statistics.median(start.start for start in starts),
            latency=latency,
            identical=None,
            log=last.log,
            run_error=last.run_error,
        )
        if self._is_repeatable and last.runs:
            return replace(figures, identical=not difference(last.runs[0], self._opened.runs[0]))
        return figures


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

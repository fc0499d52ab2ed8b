"""Measure a model that belongs to no project, through a real build and the real loader."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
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
from .._config.model import Config
from .._convert.structure import ScannedModel
from .._progress import Progress
from ..runtime._shared.errors import WeightsError
from .bench import Bench, Comparison, Figures, once, size_on_disk, temporary_bench
from .inputs import read_arrays
from .worker import Worker, WorkerError

MODES = ("plain", "mapped", "prepared")
PACKAGE = "app"


@dataclass(frozen=True)
class Preparing:
    """What the first start on a machine costs. Peaks are of private memory, in bytes."""

    seconds: float
    peak_memory: int  # Of the process that prepares.
    total_peak_memory: int  # Of that process and the app together.
    cache_size: int


@dataclass
class Survey:
    """All that `measure` found out about one model."""

    size: int
    rows: dict[str, dict[str, Figures]] = field(default_factory=dict)  # By graph, then by mode.
    preparing: Preparing | None = None
    notes: list[str] = field(default_factory=list)


@contextmanager
def installed(path: Path) -> Iterator[tuple[Bench, ModelPlan]]:
    """Build and unpack an app that has a file or a folder as its one model, externalized."""
    model = plan_path(path, LayoutSettings(), graphs_only=True)
    with temporary_bench() as bench:
        wheel = bench.folder / "converted.whl"
        with wheel.open("wb") as output:
            writer = WheelWriter(output, Progress("", 0))
            writer.add_text(f"{PACKAGE}/__init__.py", b"")
            writer.add_text("app-0.dist-info/METADATA", metadata.compose(PACKAGE, "0"))
            writer.finish("app-0.dist-info/RECORD")
        with WheelFile.at(wheel) as base:
            build_wheel([model], Config((model.config,), model.policy, path.name), base, {}, wheel)
        with WheelFile.at(wheel) as built:
            bench.install([built], f"{PACKAGE}/_weights")
        wheel.unlink()
        yield bench, model


def survey(
    path: Path,
    inputs: Path | None,
    say: Callable[[str], None],
    *,
    starts: int = 1,
    seconds: float = 2,
) -> Survey:
    """Each figure is the median of `starts` processes, and latency is timed for `seconds`."""
    given = read_arrays(inputs) if inputs else {}
    say(f"Converting {path}")
    with installed(path) as (bench, model):
        graphs = model.resolved.graphs
        fitting = [name for name, graph in graphs.items() if inputs and _takes(graph, given)]
        if inputs and not fitting:
            wanted = "; ".join(", ".join(graph.graphs[0].inputs) for graph in graphs.values())
            raise WeightsError(
                f"{inputs} has {', '.join(given) or 'no arrays'}, and {path} takes {wanted}. "
                "Save one array for each input, under its name."
            )
        result = Survey(model.resolved.size)
        say("Preparing")
        result.preparing = _prepare(bench, result.notes)
        # The time for latency is shared, so that a folder takes little longer than one graph.
        effort = _Effort(starts, seconds / len(graphs), say)
        for name, graph in graphs.items():
            label = name if model.resolved.is_folder else path.name
            feed = _saved(given, graph, bench.folder / "given.npz") if name in fitting else None
            try:
                result.rows[label] = _measure(bench, name, label, graph, feed, effort, result.notes)
            except WorkerError as error:
                result.notes.append(f"{label} {error}.")
    if not result.rows:
        failures = result.notes[-len(graphs) :]
        raise WeightsError("\n".join([*failures, "Check it with onnxruntime itself."]))
    return result


class _Effort(NamedTuple):
    starts: int
    seconds: float
    say: Callable[[str], None]


def _measure(
    bench: Bench,
    name: str,
    label: str,
    graph: ScannedModel,
    feed: Path | None,
    effort: _Effort,
    notes: list[str],
) -> dict[str, Figures]:
    source = bench.source_path(graph)
    if feed is None:
        effort.say(f"Making up inputs for {label}")
        made_up = bench.make_up_inputs(source)
        if (feed := made_up.path) is None:
            notes.append(f"{label}: {made_up.advice('pass --inputs')}")
    effort.say(f"Measuring {label}: source")
    reference = bench.stock({name: source}, {name: feed})
    with Worker(reference) as worker:
        comparison = Comparison(worker, reference, starts=effort.starts, seconds=effort.seconds)
        rows = {"source": comparison.reference}
        for mode in MODES:
            effort.say(f"Measuring {label}: {mode}")
            try:
                rows[mode] = comparison.measure(bench.packaged(MODEL, mode, {name: feed}))
            except WorkerError as error:
                notes.append(f"{label} in {mode} mode {error}.")
    notes += _notes(label, rows)
    return rows


def _prepare(bench: Bench, notes: list[str]) -> Preparing | None:
    try:
        opened = once(bench.preparing(MODEL))
    except WorkerError as error:
        notes.append(f"The prepared model {error}.")
        return None
    peak = opened.child_peak or opened.start_peak  # Where no child can start, the app prepares.
    return Preparing(opened.start, peak, opened.start_peak, size_on_disk(bench.cache))


def _takes(graph: ScannedModel, arrays: Mapping[str, Any]) -> bool:
    """Whether the arrays cover the graph's inputs. One with an initializer needs none."""
    return set(graph.graphs[0].inputs) <= {*arrays, *(tensor.name for tensor in graph.tensors)}


def _saved(arrays: Mapping[str, Any], graph: ScannedModel, path: Path) -> Path:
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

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
from .comparison import Comparison, Figures
from .inputs import read_arrays
from .scratch import size_on_disk
from .scratch_install import ScratchInstall, scratch_install
from .worker import Worker, WorkerError, run_once

MODES = ("plain", "mapped", "prepared")
PACKAGE = "app"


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

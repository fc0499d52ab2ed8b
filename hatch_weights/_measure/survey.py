"""Measure a model that belongs to no project, through a real build and the real loader."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from .._archive import metadata
from .._archive.reading import WheelFile
from .._archive.wheel import WheelWriter
from .._build.models import ModelPlan
from .._build.project import Project
from .._build.wheel import build_wheel, plan_project
from .._config.model import Config, ModelConfig, Policy, Source, Where
from .._paths import ProjectFolder
from .._progress import Progress
from ..runtime._shared.errors import WeightsError
from .bench import Bench, Comparison, Figures, once, temporary_bench
from .inputs import read_arrays
from .worker import Worker, WorkerError

MODES = ("plain", "mapped", "prepared")
PACKAGE, MODEL = "app", "model"


@dataclass(frozen=True)
class Preparing:
    seconds: float
    peak_memory: int
    cache_size: int


@dataclass
class Survey:
    size: int
    rows: dict[str, dict[str, Figures]] = field(default_factory=dict)  # By graph, then by mode.
    preparing: Preparing | None = None
    notes: list[str] = field(default_factory=list)


@contextmanager
def installed(path: Path, include: tuple[str, ...] = ()) -> Iterator[tuple[Bench, ModelPlan]]:
    """Build and unpack an app that has a file or a folder as its one model, externalized."""
    where = Where(str(path), 0)
    source = Source("path", Path(os.path.abspath(path)).as_posix(), where)
    model = ModelConfig(MODEL, where, source, externalize="always", include=include)
    # Nothing is released, so the policy has nothing to refuse.
    policy = Policy(threshold=1 << 62, compression="store")
    with temporary_bench() as bench:
        project = Project(ProjectFolder(bench.folder), Config.made_up([model], policy, ""), PACKAGE)
        models = plan_project(project)
        wheel = bench.folder / "app-0-py3-none-any.whl"
        with wheel.open("wb") as output:
            writer = WheelWriter(output, Progress("", 0))
            writer.add_text(f"{PACKAGE}/__init__.py", b"")
            writer.add_text("app-0.dist-info/METADATA", metadata.compose(PACKAGE, "0"))
            writer.finish("app-0.dist-info/RECORD")
        with WheelFile.at(wheel) as base:
            build_wheel(project, models, base, {}, wheel)
        with WheelFile.at(wheel) as built:
            bench.install([built], f"{PACKAGE}/_weights")
        wheel.unlink()
        yield bench, models[0]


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
    has_graphs = path.is_dir() and any(path.rglob("*.onnx"))
    with installed(path, ("*.onnx",) * has_graphs) as (bench, model):
        result = Survey(model.resolved.size)
        say("Preparing")
        result.preparing = prepare(bench, result.notes)
        is_given_used = False
        for graph, scanned in model.resolved.graphs.items():
            label = graph if model.resolved.is_folder else path.name
            source, feed = bench.source_path(scanned), None
            constants = {tensor.name for tensor in scanned.tensors}
            names = set(scanned.graphs[0].inputs)
            try:
                if (
                    inputs
                    and names - constants <= given.keys()
                    and (given.keys() <= names or has_graphs)
                ):
                    feed, is_given_used = _only(given, names, bench.folder / "given.npz"), True
                elif inputs and len(model.graphs) == 1:
                    break
                else:
                    say(f"Making up inputs for {label}")
                    made_up = bench.make_up_inputs(source)
                    if (feed := made_up.path) is None:
                        result.notes.append(f"{label}: {made_up.advice('pass --inputs')}")
                rows = result.rows[label] = {}
                reference = bench.stock({graph: source}, {graph: feed})
                say(f"Measuring {label}: source")
                with Worker(reference) as worker:
                    comparison = Comparison(worker, reference, starts=starts, seconds=seconds)
                    rows["source"] = comparison.reference
                    for mode in MODES:
                        say(f"Measuring {label}: {mode}")
                        try:
                            rows[mode] = comparison.measure(
                                bench.packaged(MODEL, mode, {graph: feed})
                            )
                        except WorkerError as error:
                            result.notes.append(f"{label} in {mode} mode {error}.")
                result.notes += _notes(label, rows)
            except WorkerError as error:
                result.rows.pop(label, None)
                result.notes.append(f"{label} {error}.")
        if inputs and not is_given_used:
            wanted = "; ".join(
                ", ".join(g.graphs[0].inputs) for g in model.resolved.graphs.values()
            )
            raise WeightsError(
                f"{inputs} has {', '.join(given) or 'no arrays'}, and {path} takes {wanted}. "
                "Save one array for each input, under its name."
            )
    if not result.rows:
        raise WeightsError(
            "\n".join([*result.notes[-len(model.graphs) :], "Check it with onnxruntime itself."])
        )
    return result


def prepare(bench: Bench, notes: list[str]) -> Preparing | None:
    try:
        opened = once(bench.preparing(MODEL))
    except WorkerError as error:
        notes.append(f"The prepared model {error}.")
        return None
    record = opened.runs[0]
    size = sum(file["size"] for file in record["files"].values())
    return Preparing(opened.start, record["peak_memory"], size)


def _only(arrays: Mapping[str, object], names: set[str], path: Path) -> Path:
    import numpy as np

    np.savez(path, **{name: array for name, array in arrays.items() if name in names})  # type: ignore[arg-type]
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

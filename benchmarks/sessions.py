"""Memory and latency of sessions."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from hatch_weights._measure.model import MODEL, MODES, install_alone, measure_model
from hatch_weights._measure.worker import Job, Worker, run_once
from hatch_weights._measure.workloads import Outputs, Start, import_loader

from . import models
from .processes import MIB, proportional_memory, table, target

_MEMORY_TARGETS = {"minilm": 10, "cori": 30, "kokoro": 10, "transformer": 5}  # In percent.
_WORKERS = 8


def reading_tensors(site: str, loader: str) -> Start:
    """A workload for a worker."""

    def start() -> Callable[[], Outputs]:
        arrays = list(import_loader(site, loader).load(MODEL).tensors.values())
        return lambda: {"sum": sum(float(array.max()) for array in arrays if array.size)}

    return start


def _report(name: str, path: Path, inputs: Path, seconds: float) -> None:
    found = measure_model(path, inputs, lambda _: None, seconds=seconds)
    (modes,) = found.rows.values()
    source, prepared = modes["source"], modes["prepared"]
    ratios = {mode: (each.latency or 0) / (source.latency or 1) for mode, each in modes.items()}
    rows = [
        [
            mode,
            f"{each.private / MIB:.0f} MiB ({each.private / source.private:.1%})",
            f"{ratios[mode]:.2f}x",
            "identical" if each.identical else "differ",
        ]
        for mode, each in modes.items()
    ]
    table([name, "private memory", "latency", "outputs"], rows)
    target(
        "% private memory", 100 * prepared.private / source.private, at_most=_MEMORY_TARGETS[name]
    )
    target("latency ratio", ratios["prepared"], at_most=1.05)
    target("outputs that differ", not prepared.identical, at_most=0)


def _report_workers(path: Path) -> None:
    with install_alone(path) as (scratch, model):
        feed = {model.graphs[0]: models.inputs("transformer")}
        jobs = {"source": scratch.stock_job({model.graphs[0]: path}, feed)}
        jobs.update((mode, scratch.packaged_job(MODEL, mode, feed)) for mode in MODES)
        run_once(jobs["prepared"])  # Fills the cache.
        totals = {}
        for mode, job in jobs.items():
            with ExitStack() as stack:
                workers = [stack.enter_context(Worker(job)) for _ in range(_WORKERS)]
                for worker in workers:
                    worker.open()
                totals[mode] = sum(proportional_memory(worker.pid) for worker in workers) / MIB
    table([f"{_WORKERS} workers", "total PSS"], [[m, f"{v:,.0f} MiB"] for m, v in totals.items()])
    target("PSS ratio", totals["prepared"] / totals["source"], at_most=0.2)


def _report_tensors(path: Path) -> None:
    with install_alone(path) as (scratch, _):
        arguments = {"site": str(scratch.site), "loader": scratch.loader}
        added = run_once(Job("benchmarks.sessions:reading_tensors", arguments)).private
    target("MiB added by reading every tensor", added / MIB, at_most=8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(_MEMORY_TARGETS))
    parser.add_argument("--seconds", type=float, default=4, help="to time each mode for")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        inputs = Path(folder, "inputs.npz")
        for name in arguments.models:
            is_made = name == "transformer"
            path = models.transformer(Path(folder, "t.onnx")) if is_made else models.real(name)
            np.savez(inputs, **models.inputs(name))
            _report(name, path, inputs, arguments.seconds)
            if name == "kokoro":
                _report_tensors(path)
            if is_made:
                _report_workers(path)


if __name__ == "__main__":
    main()

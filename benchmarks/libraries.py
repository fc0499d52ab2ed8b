"""Stock libraries on `folder()`, against the same libraries on the source folder."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from hatch_weights._measure.model import Comparison
from hatch_weights._measure.scratch import ScratchInstall, size_on_disk
from hatch_weights._measure.worker import Worker, run_once

from .apps import build
from .processes import MIB, proportional_memory, table, target
from .recipes import RECIPES

# The most private memory that `folder()` may keep, by library.
_SHARES = {"optimum": 1 / 6, "fastembed": 1 / 6, "piper-tts": 1 / 4, "sentence-transformers": 1 / 3}


def main() -> None:
    rows = []
    for title, recipe in RECIPES.items():
        if not all(word in title for word in sys.argv[1:]):
            continue
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            source, site = recipe.install(folder)
            on_source = recipe.job(folder / "cache", source=source)
            on_folder = recipe.job(folder / "cache", site=site)
            run_once(on_folder)  # Fills the cache.
            with Worker(on_source) as worker:
                comparison = Comparison(worker, seconds=5)
                before, after = comparison.reference, comparison.measure(on_folder)
            assert before.latency
            assert after.latency
            share, latency = (
                after.private_once / before.private_once,
                after.latency / before.latency,
            )
            installed, cache = size_on_disk(site) / MIB, size_on_disk(folder / "cache") / MIB
            sizes = (f"{each.private_once / MIB:.0f}" for each in (before, after))
            outputs = "identical" if after.identical else "differ"
            rows.append(
                [
                    title,
                    *sizes,
                    f"{share:.0%}",
                    f"{after.private / before.private:.0%}",
                    f"{latency:.2f}",
                    outputs,
                    f"{installed:.0f}",
                    f"{cache:.0f}",
                ]
            )
            # What Whisper keeps is nearly all activations, which `folder()` does not change.
            if "whisper" not in title and (limit := _SHARES.get(title.split(",")[0])):
                target(f"share of private memory, {title}", share, at_most=round(limit, 3))
            target(f"latency ratio, {title}", latency, at_most=1.05)
            if "three graphs" in title:
                target("MiB installed", installed, at_most=240)
                target("MiB of cache", cache, at_most=550)
                target("MiB of PSS with all three run", _pss_of_graphs(folder), at_most=290)
                target(
                    "peak MiB of its build",
                    build(folder / "app", "wheel", folder).peak_mib,
                    at_most=96,
                )
    columns = [
        "source, MiB",
        "folder(), MiB",
        "share",
        "after two runs",
        "latency",
        "outputs",
        "installed, MiB",
        "cache, MiB",
    ]
    table(["library and model", *columns], rows)


def _pss_of_graphs(folder: Path) -> float:
    """What one process gains by running every graph, less what a process with none has."""
    scratch = ScratchInstall(folder, "my_app/_weights")
    graphs = sorted((scratch.site / scratch.loader / "t5").glob("*.onnx"))
    inputs = {graph.name: scratch.generate_inputs(graph, "")[0] for graph in graphs}
    sizes = []
    for chosen in ({}, inputs):
        with Worker(scratch.packaged_job("t5", "auto", chosen)) as worker:
            worker.open()
            sizes.append(proportional_memory(worker.pid))
    return (sizes[1] - sizes[0]) / MIB


if __name__ == "__main__":
    main()

"""What the first start and a warm start cost, beside stock onnxruntime on the source model."""

from __future__ import annotations

import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from hatch_weights._build.standalone import MODEL
from hatch_weights._measure.model import install_alone
from hatch_weights._measure.scratch import size_on_disk
from hatch_weights._measure.worker import run_once

from . import models
from .processes import MIB, table, target
from .recipes import export


def _merged_export(name: str, folder: Path) -> Path:
    """The encoder and the merged decoder of an optimum export."""
    for graph in ("encoder_model.onnx", "decoder_model_merged.onnx"):
        shutil.copyfile(export(name) / graph, folder / graph)
    return folder


# How to get each model into a folder, and the largest cache that it may have, by its own size.
_MODELS: dict[str, tuple[Callable[[Path], Path], float]] = {
    "MiniLM": (lambda _: models.real("minilm"), 1.05),
    "Piper cori": (lambda _: models.real("cori"), 0.2),
    "Kokoro": (lambda _: models.real("kokoro"), 0.4),
    "whisper-tiny": (lambda folder: _merged_export("whisper", folder), 1.05),
    "t5-small": (lambda folder: _merged_export("t5", folder), 1.05),
    "100 MatMuls": (lambda folder: models.matmuls(folder / "matmuls.onnx", 100), 1.05),
}
_COLUMNS = [
    "model",
    "MiB",
    "largest tensor",
    "peak of preparing",
    "with the app",
    "peak of stock",
    "cache, MiB",
    "first start, s",
    "warm start, s",
    "stock start, s",
]


def _measure(title: str, path: Path, cache_limit: float) -> list[str]:
    with install_alone(path) as (scratch, model):
        graphs = model.resolved.graphs
        no_inputs = dict.fromkeys(graphs)
        sources = {name: scratch.source_path(graph) for name, graph in graphs.items()}
        first = run_once(scratch.preparing_job(MODEL))
        cache = size_on_disk(scratch.cache)
        jobs = scratch.stock_job(sources, no_inputs), scratch.packaged_job(MODEL, "auto", no_inputs)
        pairs = [[run_once(job) for job in jobs] for _ in range(3)]
        size = sum(model.files[name].size for name in (*model.graphs, *model.data))
        largest = max(tensor.size for graph in graphs.values() for tensor in graph.tensors)
    stock, warm = (statistics.median(o.start for o in each) for each in zip(*pairs, strict=True))
    peak_limit = round(128 + 2 * largest / MIB)
    target(f"peak MiB of preparing, {title}", first.child_peak / MIB, at_most=peak_limit)
    target(f"cache / model, {title}", cache / size, at_most=cache_limit)
    target(f"warm start / stock, {title}", warm / stock, at_most=0.4)
    sizes = size, largest, first.child_peak, first.start_peak, pairs[0][0].start_peak
    return [
        title,
        *(f"{each / MIB:,.0f}" for each in sizes),
        f"{cache / MIB:,.0f} ({cache / size:.2f})",
        f"{first.start:.2f}",
        f"{warm:.2f} ({warm / stock:.2f})",
        f"{stock:.2f}",
    ]


def main() -> None:
    rows = []
    for title, (get, cache_limit) in _MODELS.items():
        if not sys.argv[1:] or any(word in title for word in sys.argv[1:]):
            with tempfile.TemporaryDirectory() as folder:
                rows.append(_measure(title, get(Path(folder)), cache_limit))
    table(_COLUMNS, rows)


if __name__ == "__main__":
    main()

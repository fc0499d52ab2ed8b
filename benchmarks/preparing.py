"""What a first start costs, beside stock onnxruntime on the same installed files."""

from __future__ import annotations

import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hatch_weights._measure.model import MODEL, install_alone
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


def _many_nodes(folder: Path, layers: int = 3000, first: int = 1536, width: int = 32) -> Path:
    """One weight of 9 MiB, and then thousands of tiny ones that are each transposed."""
    random = np.random.default_rng(0)
    shapes = {
        "w": (first, first),
        **{f"b{i}": (width, width if i else first) for i in range(layers)},
    }
    nodes = [helper.make_node("MatMul", ["x", "w"], ["v0"])]
    for i in range(layers):
        nodes.append(helper.make_node("Transpose", [f"b{i}"], [f"t{i}"]))
        nodes.append(helper.make_node("MatMul", [f"v{i}", f"t{i}"], [f"v{i + 1}"]))
    model = models.empty([*nodes, helper.make_node("Identity", [f"v{layers}"], ["y"])])
    for name, shape in shapes.items():
        model.graph.initializer.append(numpy_helper.from_array(random.random(shape, "f"), name))
    onnx.save_model(model, folder / "nodes.onnx")
    return folder / "nodes.onnx"


# How to get each model into a folder, and the largest cache that it may have, by its own size.
_MODELS: dict[str, tuple[Callable[[Path], Path], float]] = {
    "MiniLM": (lambda _: models.real("minilm"), 1.05),
    "Piper cori": (lambda _: models.real("cori"), 0.2),
    "Kokoro": (lambda _: models.real("kokoro"), 0.4),
    "BERT-base": (lambda _: models.real("bert"), 1.05),
    "whisper-tiny": (lambda folder: _merged_export("whisper", folder), 1.05),
    "t5-small": (lambda folder: _merged_export("t5", folder), 1.05),
    "100 MatMuls": (lambda folder: models.matmuls(folder / "matmuls.onnx", 100), 1.05),
    "6,000 nodes": (_many_nodes, 1.7),
}
_LONGEST_FIRST_START = {"BERT-base": 4, "6,000 nodes": 10}  # As a multiple of stock's start.
_COLUMNS = [
    "model",
    "MiB",
    "largest tensor",
    "peak of preparing",
    "with the app",
    "peak of stock",
    "cache, MiB",
    "first start, s",
    "stock start, s",
]


def _measure(title: str, path: Path, cache_limit: float) -> list[str]:
    with install_alone(path) as (scratch, model):
        installed = {name: scratch.site / scratch.loader / MODEL / name for name in model.graphs}
        firsts, stocks = [], []
        for _ in range(3):
            shutil.rmtree(scratch.cache, ignore_errors=True)
            os.sync()  # So that no start pays for the writes of the one before.
            stocks.append(run_once(scratch.stock_job(installed, dict.fromkeys(installed))))
            firsts.append(
                run_once(scratch.packaged_job(MODEL, "prepared", dict.fromkeys(installed)))
            )
        cache = size_on_disk(scratch.cache)
        size = sum(model.files[name].size for name in (*model.graphs, *model.data))
        largest = max(t.size for graph in model.resolved.graphs.values() for t in graph.tensors)
    first, stock = (statistics.median(run.start for run in runs) for runs in (firsts, stocks))
    peak = max(run.child_peak for run in firsts)
    target(f"peak MiB of preparing, {title}", peak / MIB, at_most=round(128 + 2 * largest / MIB))
    target(f"cache / model, {title}", cache / size, at_most=cache_limit)
    if title in _LONGEST_FIRST_START:
        target(f"first start / stock, {title}", first / stock, at_most=_LONGEST_FIRST_START[title])
    sizes = size, largest, peak, max(run.start_peak for run in firsts), stocks[0].start_peak
    return [
        title,
        *(f"{each / MIB:,.0f}" for each in sizes),
        f"{cache / MIB:,.0f} ({cache / size:.2f})",
        f"{first:.2f} ({first / stock:.1f})",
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

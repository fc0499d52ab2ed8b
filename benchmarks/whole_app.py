"""One process with piper-tts, onnx-asr and rapidocr, as `hatch-weights measure -- COMMAND` sees it.

With --chart, this also draws the README's picture.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from hatch_weights._measure.command import CommandReport, measure_command
from hatch_weights._measure.worker import Job, run_once
from hatch_weights._measure.workloads import Outputs, Start, import_loader

from .processes import MIB, table, target
from .recipes import RECIPES, Recipe

_TITLES = {"source": "stock onnxruntime", "shared": "share()", "low": 'share(memory="low")'}
_VOICE = "en_GB-cori-high.onnx"


def measure_app(folder: Path, pages: int) -> tuple[CommandReport, bool]:
    """Ship the app's two models, and measure it. Also tells whether all runs gave one output."""
    voice = _shipped(RECIPES["piper-tts, cori"], folder / "cori") / _VOICE
    whisper = _shipped(RECIPES["optimum, whisper-tiny"], folder / "whisper")
    digests = folder / "digests"
    program = Path(__file__).with_name("reading_app.py")
    command = [sys.executable, program, voice, whisper, digests, pages]
    found = measure_command(list(map(str, command)), lambda step: print(step, file=sys.stderr))
    return found, len(set(digests.read_text().split())) == 1


def _shipped(recipe: Recipe, folder: Path) -> Path:
    """The folder of a recipe's one model, in an installed wheel."""
    _, site = recipe.install(folder)
    return site / "my_app/_weights" / folder.name


def speaking(site: str, source: str | None) -> Start:
    """A workload for a worker: Piper's graph on one long sentence, from `source` if it is given."""
    import onnxruntime

    ids = np.random.default_rng(0).integers(20, 100, (1, 400))
    feed = {"input": ids, "input_lengths": np.array([400]), "scales": np.array([0, 1, 0], "f")}

    def start() -> Callable[[], Outputs]:
        if source:
            session = onnxruntime.InferenceSession(source, None, ["CPUExecutionProvider"])
        else:
            session = import_loader(site, "my_app/_weights").load("cori").session(memory="low")
        return lambda: {"sum": session.run(None, feed)[0].sum()}

    return start


def _report_app(found: CommandReport, is_identical: bool) -> None:
    stock, shared, low = found.rows
    rows = [
        [
            _TITLES[row.mode],
            f"{row.peak / MIB:,.0f} ({row.peak / stock.peak:.2f})",
            f"{row.private / MIB:,.0f} ({row.private / stock.private:.2f})",
            f"{row.cpu_seconds:.1f} ({row.cpu_seconds / stock.cpu_seconds:.2f})",
        ]
        for row in found.rows
    ]
    table(["three libraries", "peak, MiB", "idle, MiB", "CPU time, s"], rows)
    target("peak ratio, low", low.peak / stock.peak, at_most=0.25)
    target("idle ratio, low", low.private / stock.private, at_most=0.15)
    target("CPU time ratio, low", low.cpu_seconds / stock.cpu_seconds, at_most=1.3)
    target("peak ratio, share()", shared.peak / stock.peak, at_most=0.65)
    target("CPU time ratio, share()", shared.cpu_seconds / stock.cpu_seconds, at_most=1.05)
    target("peak MiB of the first start", found.first_start.peak / MIB, at_most=400)
    target("MiB of cache", found.cache_size / MIB, at_most=280)
    target("outputs that differ", not is_identical, at_most=0)


def _report_piper(folder: Path) -> None:
    source, site = RECIPES["piper-tts, cori"].install(folder)
    environment = {"HATCH_WEIGHTS_CACHE_DIR": str(folder / "cache")}
    on_stock, on_low = (
        Job("benchmarks.whole_app:speaking", {"site": str(site), "source": path}, environment)
        for path in (str(source / _VOICE), None)
    )
    run_once(on_low)  # Fills the cache.
    opened = {"stock onnxruntime": run_once(on_stock), 'session(memory="low")': run_once(on_low)}
    rows = [[k, f"{v.peak / MIB:.0f}", f"{v.private / MIB:.0f}"] for k, v in opened.items()]
    table(["Piper alone, a long sentence", "peak added, MiB", "idle added, MiB"], rows)
    stock, low = opened.values()
    target("idle ratio", low.private / stock.private, at_most=round(1 / 6, 3))
    target("outputs that differ", low.runs != stock.runs, at_most=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, help="the SVG file to write")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        found, is_identical = measure_app(Path(folder), pages=4)
        _report_app(found, is_identical)
        _report_piper(Path(folder, "piper"))
    if arguments.chart:
        from .chart import draw

        draw({_TITLES[row.mode]: row.peak / MIB for row in found.rows}, arguments.chart)


if __name__ == "__main__":
    main()

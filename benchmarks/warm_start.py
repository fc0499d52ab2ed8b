"""What a start with a filled cache costs beside stock onnxruntime, and what a reboot adds."""

from __future__ import annotations

import argparse
import os
import pickle
import statistics
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from hatch_weights._measure.model import MODEL, install_alone

from . import models
from .processes import MIB, environment, table, target

_LIMITS = {"minilm": 0.5, "cori": 0.35, "kokoro": 0.35, "bert": 0.35}  # Of stock's time.
_STOCK = "session = onnxruntime.InferenceSession({!r}, None, ['CPUExecutionProvider'])"
_LOADER = f"from app._weights import load; session = load({MODEL!r}).session('prepared')"
# A worker has much of the standard library loaded already, which would hide the cost of the
# loader's imports. This process has only what onnxruntime imports.
_SCRIPT = """
import sys, time, onnxruntime
sys.path.insert(0, "site")

def bytes_read():
    return int(open("/proc/self/io").read().split("read_bytes:")[1].split()[0])

before, started = bytes_read(), time.perf_counter()
{opening}
seconds = time.perf_counter() - started
if {should_run}:
    import pickle
    session.run(None, pickle.load(open("inputs", "rb")))
print(seconds, bytes_read() - before)
"""


class _Start(NamedTuple):
    seconds: float  # Until the session exists.
    bytes_read: float  # From the disk.


def _start(opening: str, folder: Path, *, should_run: bool = False) -> _Start:
    command = [sys.executable, "-c", _SCRIPT.format(opening=opening, should_run=should_run)]
    printed = subprocess.check_output(command, cwd=folder, env=environment(folder))
    return _Start(*map(float, printed.split()))


def _drop_from_page_cache(paths: Iterable[Path]) -> None:
    os.sync()  # Only pages that have been written out can be dropped.
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _report_reboot(name: str, source: Path, installed: Path, folder: Path) -> None:
    """Start and run once, with the model and the cache on disk only."""
    (folder / "inputs").write_bytes(pickle.dumps(models.inputs(name)))
    openings = {
        "stock, on the source": _STOCK.format(str(source)),
        "stock, on the installed files": _STOCK.format(str(installed)),
        "session()": _LOADER,
    }
    starts = {}
    for title, opening in openings.items():
        _drop_from_page_cache([source, *installed.parent.iterdir(), *folder.glob("cache/**/*")])
        starts[title] = _start(opening, folder, should_run=True)
    stock = starts["stock, on the installed files"].bytes_read
    if not stock:
        sys.exit(f"Nothing was read from a disk. Does {folder} lie in RAM?")
    rows = [
        [title, f"{read / MIB:,.0f}", f"{read / stock:.2f}", f"{seconds:.2f}"]
        for title, (seconds, read) in starts.items()
    ]
    columns = "MiB read by the first result", "against stock on the installed files", "start, s"
    table([f"{name} after a reboot", *columns], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(_LIMITS))
    parser.add_argument("--starts", type=int, default=5, help="to take the median of")
    arguments = parser.parse_args()
    rows = []
    for name in arguments.models:
        source = models.real(name)
        with install_alone(source) as (scratch, model):
            openings = _STOCK.format(str(source)), _LOADER
            for opening in (*openings, _LOADER):  # These fill the cache and compile the bytecode.
                _start(opening, scratch.folder)
            os.sync()
            pairs = [
                [_start(opening, scratch.folder).seconds for opening in openings]
                for _ in range(arguments.starts)
            ]
            stock, warm = map(statistics.median, zip(*pairs, strict=True))
            rows.append([name, f"{stock:.3f}", f"{warm:.3f}", f"{warm / stock:.2f}"])
            target(f"warm start / stock, {name}", warm / stock, at_most=_LIMITS[name])
            if name == "bert":
                installed = scratch.site / scratch.loader / MODEL / model.graphs[0]
                _report_reboot(name, source, installed, scratch.folder)
    table(["model", "stock on the source, s", "warm start, s", "ratio"], rows)


if __name__ == "__main__":
    main()

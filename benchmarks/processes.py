"""Time a whole command, such as a build, and print results. Models are run by `_measure`."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hatch_weights.runtime._shared.memory import read_figures

MIB = 1 << 20
ROOT = Path(__file__).parent.parent
CACHE = Path.home() / ".cache/hatch-weights-benchmarks"  # For models that take long to make.

# ru_maxrss would include the parent's peak, so the child reports its own.
_REPORT_PEAK = (
    "import atexit; atexit.register(lambda: print("
    "open('/proc/self/status').read().split('VmHWM:')[1].split()[0]))\n"
)


class Cost(NamedTuple):
    seconds: float
    peak_mib: float


def environment(scratch: Path) -> dict[str, str]:
    return {
        **os.environ,
        "ORT_DISABLE_TELEMETRY": "1",
        "HATCH_WEIGHTS_CACHE_DIR": str(scratch / "cache"),
        "PYTHONPATH": str(ROOT),
        # Every contender gets compiled bytecode, as after `pip install`.
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(scratch / "bytecode"),
    }


def run(code: str, *arguments: object, scratch: Path, cwd: Path | None = None) -> Cost:
    os.sync()  # So that no run pays for the writes of the one before.
    command = [sys.executable, "-c", _REPORT_PEAK + code, *map(str, arguments)]
    started = time.perf_counter()
    done = subprocess.run(
        command, cwd=cwd, env=environment(scratch), capture_output=True, text=True
    )
    seconds = time.perf_counter() - started
    if done.returncode:
        raise RuntimeError(done.stderr)
    return Cost(seconds, int(done.stdout.split()[-1]) / 1024)


def proportional_memory(pid: int) -> int:
    """A process's PSS: its private bytes, and its share of those that it shares."""
    return read_figures(Path(f"/proc/{pid}/smaps_rollup"))["Pss"]


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def target(name: str, value: float, *, at_most: float | None = None, at_least: float = 0) -> None:
    is_met = value >= at_least and (at_most is None or value <= at_most)
    bound = f"at least {at_least:g}" if at_most is None else f"at most {at_most:g}"
    print(f"{'met   ' if is_met else 'MISSED'} {name}: {value:.3g} ({bound})", flush=True)

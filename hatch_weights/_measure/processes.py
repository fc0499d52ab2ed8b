"""Start a process, sample its private memory with its descendants', and stop them all."""

from __future__ import annotations

import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ..runtime._shared.http import seconds_from
from ..runtime._shared.memory import private_memory, read_figures

TIMEOUT_VARIABLE = "HATCH_WEIGHTS_RUN_TIMEOUT"
DEFAULT_TIMEOUT = 300.0
_INTERVAL = 0.004  # Seconds between samples, unless they are slow to take.
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/PID/stat.


def run_timeout() -> float:
    """The seconds that a model or a command may take before it counts as hung."""
    return seconds_from(TIMEOUT_VARIABLE, DEFAULT_TIMEOUT)


def format_memory(size: int) -> str:
    """A size in MiB."""
    decimals = 1 if size < 10 << 20 else 0
    return f"{size / 2**20:,.{decimals}f} MiB"


def start_tree(
    command: list[str], variables: Mapping[str, str], log: Path, **options: Any
) -> subprocess.Popen[bytes]:
    """Start a process in a group of its own, with more variables and with its output in a file."""
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", **variables}
    with log.open("wb") as output:
        options.update(stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        return subprocess.Popen(command, env=environment, start_new_session=True, **options)


def kill_tree(process: subprocess.Popen[bytes]) -> None:
    """Kill a process from `start_tree`, its descendants, and what is left of its group."""
    # Once a process has been waited for, its id may be another's.
    for descendant in _descendants(process.pid) if process.poll() is None else ():
        with suppress(psutil.Error):
            descendant.kill()
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


class MemorySampler:
    """Samples the private memory of a process tree, in bytes, for the length of a `with` block."""

    def __init__(self, root: int) -> None:
        self._root = root
        self._pids = {root}
        self._samples: list[tuple[float, int]] = []
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample_until_done, daemon=True)
        self.largest_descendant = 0  # The peak of any one process below the root.

    def __enter__(self) -> MemorySampler:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self._sample()

    @property
    def peak(self) -> int:
        return max((total for _, total in self._samples), default=0)

    @property
    def settled(self) -> int:
        """The median of the samples in the last quarter of the time."""
        if not self._samples:
            return 0
        first, last = self._samples[0][0], self._samples[-1][0]
        start = last - (last - first) / 4
        return statistics.median_high(total for at, total in self._samples if at >= start)

    def _sample_until_done(self) -> None:
        pause = next_search = 0.0
        while not self._done.wait(pause):
            started = time.thread_time()
            self._sample()
            sampled = time.thread_time()
            pause = max(_INTERVAL, 5 * (sampled - started))
            # A search reads every process of the machine, so it is done less often than sampling.
            if time.monotonic() >= next_search:
                self._pids.update(each.pid for each in _descendants(self._root))
                next_search = time.monotonic() + 20 * (time.thread_time() - sampled)

    def _sample(self) -> None:
        # A descendant goes on counting after its parent has ended.
        self._pids = set(filter(psutil.pid_exists, self._pids))
        sizes = _private_sizes(self._pids)
        if total := sum(sizes.values()):  # A process that has ended has no memory.
            self._samples.append((time.monotonic(), total))
        sizes.pop(self._root, None)
        self.largest_descendant = max([self.largest_descendant, *sizes.values()])


def _descendants(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def _private_sizes(pids: Collection[int]) -> dict[int, int]:
    """Private bytes by process. On Linux, pages that forked processes share count once."""
    forks = set(filter(_is_fork, pids))
    vforks = set(filter(_has_parents_memory, forks))
    counted = [pid for pid in pids if pid not in vforks]
    if forks == vforks:
        return {pid: private_memory(pid) for pid in counted}
    # The proportional size is slow to read. When a process exits meanwhile, its share passes to
    # those that are read after it, so each share is capped at the process's present size.
    shares = {pid: read_figures(Path(f"/proc/{pid}/smaps_rollup")) for pid in counted}
    return {p: min(private_memory(p), shares[p].get("Pss_Anon", sys.maxsize)) for p in counted}


def _is_fork(pid: int) -> bool:
    with suppress(OSError, IndexError):
        fields_after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(fields_after_name[6]) & _FORKED_WITHOUT_EXEC)
    return False


def _has_parents_memory(pid: int) -> bool:
    """Until it runs its program, a child of vfork shows its parent's memory as its own."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return process.memory_info() == psutil.Process(process.ppid()).memory_info()
    return False

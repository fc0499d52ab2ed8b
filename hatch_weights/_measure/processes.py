"""Follow a process and its descendants from outside: sample their private memory, and stop them."""

from __future__ import annotations

import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ..runtime._shared.memory import private_memory, read_figures

_INTERVAL = 0.004  # Seconds between samples, unless they are slow to take.


class MemorySampler:
    """Samples the private memory of a process tree, in bytes, for the length of a `with` block."""

    def __init__(self, root: int) -> None:
        self._root = root
        self._tree = _ProcessTree(root)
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
        pause = 0.0
        while not self._done.wait(pause):
            started = time.thread_time()
            self._sample()
            pause = max(_INTERVAL, 5 * (time.thread_time() - started))

    def _sample(self) -> None:
        sizes = self._tree.private_sizes()
        if total := sum(sizes.values()):  # A process that has ended has no memory.
            self._samples.append((time.monotonic(), total))
        sizes.pop(self._root, None)
        self.largest_descendant = max([self.largest_descendant, *sizes.values()])


def format_memory(size: int) -> str:
    """A size in MiB."""
    decimals = 1 if size < 10 << 20 else 0
    return f"{size / 2**20:,.{decimals}f} MiB"


def kill_tree(process: subprocess.Popen[bytes]) -> None:
    """Kill a process that was started with `start_new_session`, and what is left of its group."""
    if sys.platform == "win32":
        if process.poll() is None:  # Afterwards its id may be another process's.
            for pid in _ProcessTree(process.pid).private_sizes():
                with suppress(OSError):
                    os.kill(pid, signal.SIGTERM)
    else:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


class _ProcessTree:
    """A process and its descendants. A descendant still counts after its parent has ended."""

    def __init__(self, root: int) -> None:
        self._members = {root}
        self._parents: dict[int, int] = {}  # Of every process of the machine, as first seen.

    def private_sizes(self) -> dict[int, int]:
        """Private bytes by process id. A new process is skipped once, to let it start."""
        self._parents = _parent_ids(self._parents, self._members)
        counted = self._members & self._parents.keys()
        self._members = set(counted)
        while new := {p for p, q in self._parents.items() if q in self._members} - self._members:
            self._members |= new
        return _private_sizes(counted, self._parents)


if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    class _ProcessEntry(ctypes.Structure):  # PROCESSENTRY32
        _fields_ = (
            ("size", wintypes.DWORD),
            ("usage", wintypes.DWORD),
            ("pid", wintypes.DWORD),
            ("heap", ctypes.c_size_t),
            ("module", wintypes.DWORD),
            ("threads", wintypes.DWORD),
            ("parent", wintypes.DWORD),
            ("priority", wintypes.LONG),
            ("flags", wintypes.DWORD),
            ("file", ctypes.c_char * 260),
        )

    def _parent_ids(known: dict[int, int], members: Collection[int]) -> dict[int, int]:
        kernel = ctypes.WinDLL("kernel32")
        snapshot = kernel.CreateToolhelp32Snapshot(2, 0)  # TH32CS_SNAPPROCESS
        entry, parents = _ProcessEntry(ctypes.sizeof(_ProcessEntry)), {}
        has_entry = kernel.Process32First(snapshot, ctypes.byref(entry))
        while has_entry:
            parents[entry.pid] = entry.parent
            has_entry = kernel.Process32Next(snapshot, ctypes.byref(entry))
        kernel.CloseHandle(snapshot)
        return parents or known

elif sys.platform == "darwin":
    import ctypes

    def _parent_ids(known: dict[int, int], members: Collection[int]) -> dict[int, int]:
        """Only of the members and their children, which is what macOS lists cheaply."""
        parents = {pid: known.get(pid, 0) for pid in members}
        children = (ctypes.c_int * 4096)()
        for pid in members:
            # 6 is PROC_PPID_ONLY, and the result is a count of bytes.
            size = ctypes.CDLL(None).proc_listpids(6, pid, children, ctypes.sizeof(children))
            parents.update((child, pid) for child in children[: max(size, 0) // 4] if child)
        return parents

else:

    def _parent_ids(known: dict[int, int], members: Collection[int]) -> dict[int, int]:
        with suppress(OSError):
            pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
            return {pid: known[pid] if pid in known else _stat_field(pid, 4) for pid in pids}
        return {}


def _private_sizes(pids: Collection[int], parents: dict[int, int]) -> dict[int, int]:
    if sys.platform == "linux" and len(pids) > 1:
        forks = {pid for pid in pids if _stat_field(pid, 9) & 0x40}  # PF_FORKNOEXEC
        # Until it runs its program, a child of vfork shows its parent's memory as its own.
        borrowing = {pid for pid in forks if _read(pid, "statm") == _read(parents[pid], "statm")}
        pids = [pid for pid in pids if pid not in borrowing]
        if forks - borrowing:
            return _proportional_sizes(pids)
    return {pid: private_memory(pid) for pid in pids}


def _proportional_sizes(pids: Collection[int]) -> dict[int, int]:
    """Count once the pages that a fork shares with its parent. This is slower than RssAnon."""
    rollups = {pid: read_figures(Path(f"/proc/{pid}/smaps_rollup")) for pid in pids}
    # When a process exits meanwhile, its share passes to those that are read after it. Capping
    # each share at the process's present size keeps that share from counting twice.
    return {
        pid: min(private_memory(pid), rollup.get("Pss_Anon", sys.maxsize))
        for pid, rollup in rollups.items()
    }


def _stat_field(pid: int, number: int) -> int:
    """A field of /proc/PID/stat by its number in proc(5), or 0 if the process has ended."""
    fields = _read(pid, "stat").rpartition(b")")[2].split()  # The name may have spaces.
    return int(fields[number - 3]) if fields else 0


def _read(pid: int, name: str) -> bytes:
    with suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_bytes()
    return b""

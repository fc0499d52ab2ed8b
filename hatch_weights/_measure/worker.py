"""Start a fresh process that opens one workload and runs it, and take its time and memory."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..runtime._shared.errors import WeightsError
from . import workloads
from .processes import (
    DEFAULT_TIMEOUT,
    TIMEOUT_VARIABLE,
    MemorySampler,
    kill_tree,
    run_timeout,
    start_tree,
)
from .workloads import Outputs, one_line


@dataclass(frozen=True)
class Job:
    """What a worker is to open."""

    workload: str  # As `module:function`.
    arguments: Mapping[str, Any]
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Figures:
    """What a worker found as it loaded its workload and ran it twice."""

    start: float  # Seconds until it was ready.
    start_peak: int  # The most private bytes that it and its children had together until then.
    child_peak: int  # The most that one child had, such as the child that prepares a model.
    peak: int  # The most private bytes that were added at any moment of the runs.
    private: int  # Bytes added, after the runs if they worked.
    private_once: int  # After the first run. The second reserves more for activations.
    mapped: int  # Bytes of files that became resident, which all processes share.
    log: list[str]  # The loader's warnings.
    runs: list[Outputs]
    run_error: str | None
    # A comparison with a reference adds these, as far as both can run.
    latency: float | None = None
    identical: bool | None = None  # Stays None if the reference's own runs differ.
    problem: str | None = None  # How it fails, or errs beyond rounding, where the reference works.


class WorkerError(WeightsError):
    """The workload did not load, crashed or hung. The message continues "the model ..."."""


class Worker:
    """The process of one job. It lives until the end of its `with` block."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._timeout = run_timeout()
        self._temporary = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._folder = Path(self._temporary.name)
        self._connection, theirs = multiprocessing.Pipe()
        # multiprocessing.Process would import the caller's main module, and takes no environment.
        code = (
            f"from multiprocessing.connection import {type(theirs).__name__} as Connection\n"
            f"from {workloads.__name__} import serve\n"
            f"serve(Connection({theirs.fileno()}))"
        )
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            self._process = start_tree(
                [sys.executable, "-c", code],
                {"PYTHONPATH": path, **job.environment},
                self._folder / "log",
                cwd=self._folder,
                **_handing_over(theirs.fileno()),
            )

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        with self._temporary, self._connection:
            kill_tree(self._process)

    def open(self) -> Figures:
        """Load the workload and run it twice."""
        # The worker says its own id, since a venv's python.exe only launches the real one. The
        # user's timeout is for the model, and may be too short for Python to start.
        self.pid: int = self._receive(DEFAULT_TIMEOUT)
        with MemorySampler(self.pid) as starting:
            started = self._ask((self._job.workload, self._job.arguments))
        if "error" in started:
            raise WorkerError(f"does not load: {started['error']}")
        with MemorySampler(self.pid) as running:
            ran = self._ask("run twice")
        return Figures(
            start=started["seconds"],
            start_peak=starting.peak,
            child_peak=starting.largest_descendant,
            peak=max(running.peak - started["baseline"], ran["private_once"], ran["private"]),
            runs=[pickle.loads(path.read_bytes()) for path in sorted(self._folder.glob("run-*"))],
            **ran,
        )

    def time_one_run(self) -> float:
        """Run the workload once more, and return the seconds that it took."""
        seconds: float = self._ask("time one run")
        time.sleep(0.05)  # onnxruntime's threads spin after a run, and would slow the next worker.
        return seconds

    def _ask(self, request: object) -> Any:
        with suppress(OSError):  # If it has died, the missing reply shows that.
            self._connection.send(request)
        return self._receive(self._timeout)

    def _receive(self, timeout: float) -> Any:
        try:
            if self._connection.poll(timeout):
                return self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            said = one_line((self._folder / "log").read_text("utf-8", "replace"))
            raise WorkerError(f"crashed its process, with status {status}. {said}") from None
        raise WorkerError(
            f"timed out: it did not finish in {timeout:g} s. If it is only slow, raise "
            f"{TIMEOUT_VARIABLE} (seconds)"
        )


def run_once(job: Job) -> Figures:
    """Open and run a job in a process that ends afterwards."""
    with Worker(job) as worker:
        return worker.open()


def _handing_over(handle: int) -> dict[str, Any]:
    """The arguments with which Popen lets a child inherit one handle."""
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, True)
        return {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})}
    return {"pass_fds": [handle]}

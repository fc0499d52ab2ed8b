"""A fresh process that opens one workload, runs it, and reports its time and memory.

A workload is a function that does its imports and returns `start`. Calling `start()` loads the
model and returns `run`, and `run()` gives the outputs by name. Only those two are measured.
"""

from __future__ import annotations

import gc
import importlib
import json
import logging
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from .._config.values import seconds_from
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.memory import private_memory, read_figures
from .processes import MemorySampler, kill_tree
from .scratch import scratch_folder

TIMEOUT_VARIABLE = "HATCH_WEIGHTS_RUN_TIMEOUT"
_TIMEOUT = 300.0
_REPLY = b"hatch-weights reply: "  # Marks replies among whatever a library prints.

Outputs = dict[str, Any]
Start = Callable[[], Callable[[], Outputs]]


@dataclass(frozen=True)
class Job:
    """What a worker is to open."""

    workload: str  # As `module:function`.
    arguments: Mapping[str, Any]
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class WorkerReport:
    """What a worker found as it loaded its workload and ran it twice."""

    start: float  # Seconds until it was ready.
    start_peak: int  # The most private bytes that it and its children had together until then.
    child_peak: int  # The most that one child had, such as the child that prepares a model.
    run_peak: int  # The most private bytes that were added at any moment of the runs.
    private: int  # Bytes added, after the runs if they worked.
    private_once: int  # After the first run. The second reserves more for activations.
    mapped: int  # Bytes of files that became resident, which all processes share.
    log: list[str]  # The loader's warnings.
    runs: list[Outputs]
    run_error: str | None


class WorkerError(WeightsError):
    """The workload did not load, crashed or hung. The message continues "the model ..."."""


def run_timeout() -> float:
    """The seconds that a model or a command may take before it counts as hung."""
    return seconds_from(TIMEOUT_VARIABLE, _TIMEOUT)


class Worker:
    """The process of one job. It lives until the end of its `with` block."""

    def __init__(self, job: Job) -> None:
        self._timeout = run_timeout()
        self._closing = ExitStack()
        self._folder = self._closing.enter_context(scratch_folder())
        environment = {
            **os.environ,
            "ORT_DISABLE_TELEMETRY": "1",
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            **job.environment,
        }
        with (self._folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve()"],
                cwd=self._folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                start_new_session=True,  # So that its own children can be stopped with it.
            )
        self.pid = self._process.pid
        self._replies: queue.Queue[bytes | None] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()
        self._job = job

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        with self._closing:
            kill_tree(self._process)
            with suppress(OSError):
                self._input.close()

    def open(self) -> WorkerReport:
        """Load the workload and run it twice."""
        self.pid = self._ask("pid")  # On Windows a venv's python.exe only launches the real one.
        with MemorySampler(self.pid) as starting:
            started = self._ask([self._job.workload, self._job.arguments])
        if "error" in started:
            raise WorkerError(f"does not load: {started['error']}")
        with MemorySampler(self.pid) as running:
            ran = self._ask("run twice")
        return WorkerReport(
            start=started["seconds"],
            start_peak=starting.peak,
            child_peak=starting.largest_descendant,
            run_peak=max(running.peak - started["baseline"], ran["private_once"], ran["private"]),
            runs=[pickle.loads(path.read_bytes()) for path in sorted(self._folder.glob("run-*"))],
            **ran,
        )

    def time_one_run(self) -> float:
        """Run the workload once more, and return the seconds that it took."""
        seconds: float = self._ask("time a run")
        time.sleep(0.05)  # onnxruntime's threads spin after a run, and would slow the next worker.
        return seconds

    def proportional_memory(self) -> int:
        """The PSS: its private bytes, and its share of those that it shares. Only on Linux."""
        return read_figures(Path(f"/proc/{self.pid}/smaps_rollup")).get("Pss", 0)

    @property
    def _input(self) -> IO[bytes]:
        assert self._process.stdin
        return self._process.stdin

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                if _REPLY in line:
                    self._replies.put(line.partition(_REPLY)[2])
        self._replies.put(None)

    def _ask(self, request: object) -> Any:
        with suppress(OSError):  # If it has died, the missing reply shows that.
            self._input.write(json.dumps(request).encode() + b"\n")
            self._input.flush()
        try:
            # The user's timeout is for the model, and may be too short for Python to start.
            reply = self._replies.get(timeout=_TIMEOUT if request == "pid" else self._timeout)
        except queue.Empty:
            raise WorkerError(
                f"timed out: it did not finish in {self._timeout:g} s. If it is only slow, raise "
                f"{TIMEOUT_VARIABLE} (seconds)"
            ) from None
        if reply is None:
            said = _one_line((self._folder / "log").read_text("utf-8", "replace")[-300:])
            raise WorkerError(f"crashed its process, with status {self._process.wait()}. {said}")
        return json.loads(reply)


def run_once(job: Job) -> WorkerReport:
    """Open and run a job in a process that ends afterwards."""
    with Worker(job) as worker:
        return worker.open()


def _one_line(error: object) -> str:
    return " ".join(str(error).split())[-400:].rstrip(".")


class _LoaderWarnings(logging.Handler):
    """Collects the warnings that the loader logs."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.endswith("_weights"):
            self.messages.append(record.getMessage())


def serve() -> None:
    """The worker's side: answer each line of input."""
    workload = _Workload()
    answers = {"pid": os.getpid, "run twice": workload.run_twice, "time a run": workload.time_a_run}
    for request in map(json.loads, sys.stdin.buffer):
        reply = answers[request]() if isinstance(request, str) else workload.start(*request)
        os.write(1, b"\n" + _REPLY + json.dumps(reply).encode() + b"\n")


class _Workload:
    """The workload in the worker's own process."""

    def start(self, workload: str, arguments: dict[str, Any]) -> dict[str, Any]:
        module, _, function = workload.partition(":")
        try:
            start: Start = getattr(importlib.import_module(module), function)(**arguments)
            self._warnings = _LoaderWarnings()
            logging.getLogger().addHandler(self._warnings)
            self._baseline, started = _own_memory(), time.perf_counter()
            self._run = start()
        except Exception as error:  # onnxruntime's errors have no common base.
            return {"error": _one_line(error) or repr(error)}
        return {"seconds": time.perf_counter() - started, "baseline": self._baseline.private}

    def run_twice(self) -> dict[str, Any]:
        sizes, run_error = [_own_memory()], None
        try:
            for number in range(2):
                outputs = self._run()
                with open(f"run-{number}", "wb") as file:
                    pickle.dump(outputs, file, protocol=5)  # This protocol copies no array.
                del outputs
                sizes.append(_own_memory())
        except Exception as error:
            run_error = _one_line(error)
        after_one, last = sizes[:2][-1], sizes[-1]
        return {
            "private": max(last.private - self._baseline.private, 0),
            "private_once": max(after_one.private - self._baseline.private, 0),
            "mapped": max(last.mapped - self._baseline.mapped, 0),
            "log": self._warnings.messages,
            "run_error": run_error,
        }

    def time_a_run(self) -> float:
        started = time.perf_counter()
        self._run()
        return time.perf_counter() - started


class _Memory(NamedTuple):
    """A process's private bytes, and the resident bytes of the files that it maps."""

    private: int
    mapped: int


def _own_memory() -> _Memory:
    gc.collect()
    figures = read_figures(Path("/proc/self/status"))
    mapped = figures.get("RssFile", 0) + figures.get("RssShmem", 0)
    return _Memory(private_memory(os.getpid()), mapped)

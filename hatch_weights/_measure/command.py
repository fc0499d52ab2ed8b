"""Measure a whole Python command as it is, with `share()`, and with `share(memory="low")`."""

import json
import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..runtime._shared import cache
from ..runtime._shared.errors import WeightsError
from . import command_hook
from .processes import TIMEOUT_VARIABLE, MemorySampler, kill_tree, run_timeout, start_tree
from .scratch import scratch_folder, size_on_disk, write_loader

MODE_NAMES = {"source": "as it is", "shared": "share()", "low": 'share(memory="low")'}
_SHOWN_OUTPUT = 2000  # Bytes from the end of a failed command's output.


@dataclass(frozen=True)
class SessionStatus:
    """What the loader's `status()` said of one of the command's sessions."""

    path: str | None  # None for a model that was given as bytes.
    mode: str
    reason: str | None
    shared_bytes: int


@dataclass(frozen=True)
class CommandRun:
    """One run. Memory is the private bytes of all the command's processes together."""

    mode: str
    peak: int
    private: int  # The median over the last quarter of the run.
    seconds: float
    cpu_seconds: float  # 0 on Windows, which does not report a child's CPU time.
    sessions: list[SessionStatus]


@dataclass(frozen=True)
class CommandReport:
    """All that `measure` found out about one command."""

    rows: list[CommandRun]  # One for each mode, with a filled cache.
    first_start: CommandRun  # In `low` mode, with an empty cache.
    cache_size: int


def measure_command(command: Sequence[str], say: Callable[[str], None]) -> CommandReport:
    """Run a command in each mode. Raises WeightsError if it fails, hangs or makes no session."""
    with scratch_folder() as scratch:
        (scratch / "site").mkdir()
        shutil.copyfile(command_hook.__file__, scratch / "site/sitecustomize.py")
        # The command's Python may lack hatch-weights, so `share` and `status` come from a copy.
        write_loader(scratch.joinpath("site", *command_hook.LOADER.split(".")))
        cache_folder = scratch / "cache"

        def run(mode: str, purpose: str = "") -> CommandRun:
            say(f"Running the command {_how(mode)}{purpose}")
            return _run(command, mode, scratch)

        def run_with_filled_cache(mode: str) -> CommandRun:
            before, found = size_on_disk(cache_folder), run(mode)
            # A run that filled the cache was a first start, so it is measured again.
            return found if size_on_disk(cache_folder) - before < 1 << 16 else run(mode, " again")

        source = run_with_filled_cache("source")
        shutil.rmtree(cache_folder, ignore_errors=True)
        first_start = run("low", ", on an empty cache")
        cache_size = size_on_disk(cache_folder)
        rows = [source, run_with_filled_cache("shared"), run_with_filled_cache("low")]
        return CommandReport(rows, first_start, cache_size)


def _how(mode: str) -> str:
    return MODE_NAMES[mode] if mode == "source" else f"with {MODE_NAMES[mode]}"


def _run(command: Sequence[str], mode: str, scratch: Path) -> CommandRun:
    report, log = scratch / "report", scratch / "log"
    report.write_bytes(b"")
    paths = [str(scratch / "site"), os.environ.get("PYTHONPATH")]
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        cache.VARIABLE: str(scratch / "cache"),
        command_hook.MODE_VARIABLE: mode,
        command_hook.REPORT_VARIABLE: str(report),
    }
    shown, timeout = f"`{shlex.join(command)}`", run_timeout()
    started, cpu_before = time.perf_counter(), _cpu_of_children()
    try:
        # Windows would look beside this Python first, and not on PATH as a shell does.
        process = start_tree([shutil.which(command[0]) or command[0], *command[1:]], variables, log)
    except OSError as error:
        raise WeightsError(
            f"{command[0]} cannot be started: {error.strerror}. Give the command as you would "
            "type it, such as `hatch-weights measure -- python app.py`."
        ) from None
    try:
        with MemorySampler(process.pid) as memory:
            status = process.wait(timeout)
        seconds = time.perf_counter() - started
    except subprocess.TimeoutExpired:
        raise WeightsError(
            f"{shown} did not end within {timeout:g} s when run {_how(mode)}. Measure a command "
            f"that does some work and exits. If it is only slow, raise {TIMEOUT_VARIABLE} "
            "(seconds)."
        ) from None
    finally:
        kill_tree(process)
    if status:
        ending = f"was killed by signal {-status}" if status < 0 else f"failed with status {status}"
        raise WeightsError(
            f"{shown} {ending} when run {_how(mode)}, so it cannot be measured. {_end_of(log)}"
        )
    sessions = _sessions(report, shown)
    cpu_seconds = _cpu_of_children() - cpu_before
    return CommandRun(mode, memory.peak, memory.settled, seconds, cpu_seconds, sessions)


def _sessions(report: Path, shown: str) -> list[SessionStatus]:
    events = [json.loads(line) for line in report.read_bytes().splitlines()]
    if not events:
        raise WeightsError(
            f"{shown} made no onnxruntime session that can be measured: it started no Python, or "
            "one that ignores PYTHONPATH. Give a Python command, without -I, -E or -S."
        )
    if not any(event == "session" for event, _ in events):
        raise WeightsError(
            f"{shown} made no onnxruntime session, so there is nothing to share. Give a command "
            "that opens its models with onnxruntime.InferenceSession and runs them. Sessions that "
            "a library makes in C++, as sherpa-onnx does, cannot be seen."
        )
    return list(dict.fromkeys(SessionStatus(*row) for _, rows in events for row in rows))


def _end_of(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _SHOWN_OUTPUT, 0))
        text = file.read().decode(errors="replace").strip()
    return f"Its output ends with:\n{text}" if text else "It printed nothing."


def _cpu_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system

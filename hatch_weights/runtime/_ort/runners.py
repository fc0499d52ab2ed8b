"""Where onnxruntime does the heavy work of preparing: in a child process, or failing that here."""

from __future__ import annotations

import json
import marshal
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from .._shared.errors import CacheUnavailableError
from .._shared.fork import forks_allowed
from .._shared.log import LOADER
from .._shared.memory import available_memory, private_memory, read_figures
from .._shared.units import format_size
from . import worker
from .options import CPU, Options

Interface = dict[str, list[list[Any]]]
Request = dict[str, Any]

_POLL = 0.004  # Seconds between looks at the child.
_RESERVE = 24 << 20  # Left for the app. The child takes less than this between two looks.
_BOOTSTRAP = (
    "import marshal, sys; size = int(sys.stdin.buffer.readline()); "
    "sys.path[:], code = marshal.loads(sys.stdin.buffer.read(size)); exec(code)"
)


class OrtError(Exception):
    """onnxruntime refused a request."""


class OutOfMemoryError(Exception):
    def __init__(self, needed: int) -> None:
        super().__init__(
            f"Preparing needs {format_size(needed)} of memory or more, which is not available. "
            f"Run `python -m {LOADER} prepare` once with more."
        )
        self.needed = needed  # No attempt with less than this available can succeed.


class LocalRunner:
    """Works in this process. Nothing can stop it once begun, so it starts only with ample room."""

    def __init__(self, options: Options, needed: int) -> None:
        self._options = options
        self._needed = needed + _RESERVE
        self._session: object = None
        self.pid = os.getpid()
        self.peak = 0  # Not known here.

    def open(self, request: Request, meanwhile: Iterator[None]) -> Interface:
        for _ in meanwhile:
            pass
        if "optimized_model_filepath" in request["attributes"]:
            _require_memory(self._needed, within_rlimits=True)
        settings = request["entries"], request["attributes"]
        try:
            model = worker.model_of(request)
            self._session = self._options.create(model, [CPU], *settings, shaping_only=True)
        except Exception as error:  # onnxruntime's errors have no common base.
            raise OrtError(f"{type(error).__name__}: {error}") from None
        worker.release_free_memory()
        return worker.describe(self._session)

    def close_session(self) -> None:
        self._session = None
        worker.release_free_memory()

    stop = close_session


def _require_memory(needed: int, *, within_rlimits: bool) -> None:
    rooms = [available_memory()]
    if within_rlimits and sys.platform != "win32":
        import resource

        used = read_figures(Path("/proc/self/status"))
        for kind, key in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                rooms.append(limit - used.get(key, 0))
    if any(room is not None and room < needed for room in rooms):
        raise CacheUnavailableError(str(OutOfMemoryError(needed)))


class ChildRunner:
    """Works in a child process, and stops it before it takes the memory that the app needs."""

    def __init__(self, options: Options, scratch: Path) -> None:
        import subprocess

        self._options = options
        self._scratch = scratch
        self._room = available_memory()
        _require_memory(2 * _RESERVE, within_rlimits=False)  # The child's rlimits are its own.
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1"},
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        self.pid = self._process.pid
        self.peak = 0
        start = marshal.dumps(([p for p in sys.path if type(p) is str], worker.CODE))
        self._send(b"%d\n%s" % (len(start), start))

    @classmethod
    def start(
        cls, options: Options, scratch: Path, meanwhile: Iterator[None]
    ) -> ChildRunner | None:
        """A child that has the same onnxruntime and sees the same CPU, if there can be one."""
        # In a frozen app or an embedded Python, sys.executable would start the app itself again.
        is_frozen = getattr(sys, "frozen", False) or "__compiled__" in globals()
        is_python = re.match(r"(?i)(platform-)?python|pypy", os.path.basename(sys.executable or ""))
        if is_frozen or not is_python or not worker.CODE:
            return None
        try:
            child = cls(options, scratch)
        except OSError:
            return None
        try:
            greeting = child._ask({}, meanwhile)
        except BaseException as error:
            has_failed_to_start = (child._process.poll() or 0) > 0
            child.stop()
            if has_failed_to_start and isinstance(error, CacheUnavailableError):
                return None
            raise
        child.pid = greeting["pid"]  # On Windows a venv's python.exe only launches the real one.
        if greeting["identity"] == worker.identify(options.ort):
            return child
        child.stop()
        return None

    def open(self, request: Request, meanwhile: Iterator[None]) -> Interface:
        reply = self._ask({**request, "shaping": self._options.shaping()}, meanwhile)
        if "error" in reply:
            raise OrtError(reply["error"])
        interface: Interface = reply["interface"]
        return interface

    def close_session(self) -> None:
        self._ask({}, iter(()))

    def stop(self) -> None:
        if self._process.poll() is None:
            with suppress(OSError):
                os.kill(self.pid, 9)
            self._process.kill()
        with suppress(OSError):
            self._input.close()
        self._process.wait()

    @property
    def _input(self) -> IO[bytes]:
        assert self._process.stdin
        return self._process.stdin

    def _send(self, message: bytes) -> None:
        with suppress(OSError):  # If the child has died, the wait for its reply finds that out.
            self._input.write(message)
            self._input.flush()

    def _ask(self, request: Request, meanwhile: Iterator[None]) -> dict[str, Any]:
        path = self._scratch / f"{os.urandom(8).hex()}.json"
        self._send(json.dumps({**request, "reply": str(path)}).encode() + b"\n")
        with forks_allowed():
            while not (path.exists() and (line := path.read_bytes()).endswith(b"\n")):
                self._watch()
                next_look = time.monotonic() + _POLL
                for _ in meanwhile:
                    if time.monotonic() > next_look:
                        break
                time.sleep(max(next_look - time.monotonic(), 0))
        reply: dict[str, Any] = json.loads(line)
        return reply

    def _watch(self) -> None:
        if (status := self._process.poll()) is not None:
            ending = f"signal {-status}" if status < 0 else f"status {status}"
            raise CacheUnavailableError(
                f"The process that was preparing it ended with {ending}: onnxruntime crashed, or "
                "memory ran out. Try more memory or a later onnxruntime."
            )
        used = private_memory(self.pid)
        self.peak = max(self.peak, used)
        if self._room is not None:
            left = min(self._room - used, available_memory() or 0)
            if left < _RESERVE:
                self.stop()
                raise OutOfMemoryError(used + 2 * _RESERVE)

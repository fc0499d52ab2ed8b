"""Where onnxruntime does the heavy work of preparing: in a child process, or failing that here."""

from __future__ import annotations

import marshal
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from .. import _child as child
from .._options import CPU, Options, Source, borrowed
from .._shared import memory
from .._shared.disk import remove_folder
from .._shared.errors import LOADER, CacheUnavailableError, format_size, warn_once
from .._shared.fork import forks_allowed

Interface = dict[str, list[list[Any]]]  # The names and types of a session's inputs and outputs.

PATIENCE = 90  # Seconds for which a child may show no progress.
RESERVE = 24 << 20  # Left for the app. The child takes less than this between two looks.
_QUIET = {"intra_op_num_threads": 1, "log_severity_level": 4, "enable_cpu_mem_arena": False}
_CHILD_VARIABLES = {
    child.PREPARING_VARIABLE: "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
# Another version of Python would crash on the code that it is handed.
_BOOTSTRAP = f"""import marshal, sys
if sys.hexversion >> 16 != {sys.hexversion >> 16}: sys.exit("I am Python " + sys.version)
with open(sys.argv[1], "rb") as file: sys.path[:], codes, name, arguments = marshal.load(file)
memory, child = modules = [type(sys)("hatch_weights_preparing") for code in codes]
for code, module in zip(codes, modules): exec(code, vars(module))
getattr(child, name)(memory, *arguments)"""


class OrtError(Exception):
    """onnxruntime refused to open a graph."""


class OutOfMemoryError(Exception):
    """Preparing was stopped, or not begun, for lack of memory."""

    def __init__(self, needed: int) -> None:
        super().__init__(
            f"Preparing needs {format_size(needed)} of memory or more, which is not available. "
            f"Prepare it once with more, for example with `python -m {LOADER} prepare`."
        )
        self.needed = needed  # No attempt with less than this available can succeed.


class _ChildError(CacheUnavailableError):
    """The child process died or hung."""


def require_memory(needed: int, *, in_this_process: bool = True) -> None:
    """Raise CacheUnavailableError unless this many bytes are free, with a reserve for the app."""
    rooms = memory.available_memory(), memory.room_under_rlimits() if in_this_process else None
    if any(room is not None and room < needed + RESERVE for room in rooms):
        raise CacheUnavailableError(str(OutOfMemoryError(needed + RESERVE)))


class Runner:
    """Opens graphs one after another. The child is started at once, and imports meanwhile."""

    def __init__(self, options: Options, scratch: Path) -> None:
        self._options = options
        self.scratch = scratch
        # In a frozen app or an embedded Python, sys.executable would start the app itself again.
        is_frozen = getattr(sys, "frozen", False) or "__compiled__" in globals()
        is_python = re.match(r"(?i)(platform-)?python|pypy", os.path.basename(sys.executable or ""))
        # Custom operators are registered in the caller's options, which cannot leave this process.
        self._may_have_child = (
            is_python and child.CODE and not (is_frozen or options.custom_operators)
        )
        self._child: _Child | None = None
        self._start_child()

    def open(
        self,
        source: Source,
        needed: int,
        entries: Mapping[str, str] = {},
        attributes: Mapping[str, object] = {},
        meanwhile: Callable[[], None] | None = None,
    ) -> dict[str, Any]:
        """Open a graph and close it. `needed` is the most memory that this is expected to take.

        `meanwhile` is called while the child works. The result is that of `open_and_describe`.
        """
        assert isinstance(source.model, bytes)
        request = {
            "settings": self._options.graph_settings(),
            "entries": {**source.entries, **entries},
            "attributes": {**_QUIET, **attributes},
        }
        if meanwhile and sys.platform == "win32":
            meanwhile()  # There onnxruntime cannot read a file that is being appended to.
        if process := self._ready_child():
            process.ask(source.model, request)
        if meanwhile and sys.platform != "win32":
            meanwhile()
        if process:
            try:
                reply = process.reply()
            except OutOfMemoryError:
                self.close()
                raise
        else:  # Nothing can stop this once it has begun, so it begins only with ample room.
            require_memory(needed)
            reply = child.open_and_describe(memory, partial(self._open_here, source.model, request))
            memory.release_free_memory()
        if "error" in reply:
            raise OrtError(reply["error"])
        return reply

    def close(self) -> None:
        if self._child:
            self._child.stop()
            self._child = None

    def _open_here(self, graph: bytes, request: dict[str, Any]) -> Any:
        ort, given = self._options.ort, self._options.given
        if self._options.custom_operators:
            with borrowed(given, request["entries"], request["attributes"]):
                return ort.InferenceSession(graph, given, [CPU])
        if not getattr(given, "use_per_session_threads", True):  # The app has a global pool.
            request["attributes"]["use_per_session_threads"] = False
        return child.create_session(ort, graph, request)

    def _start_child(self) -> None:
        if self._may_have_child and not self._child:
            require_memory(RESERVE, in_this_process=False)  # The child's rlimits are its own.
            try:
                self._child = _Child(self.scratch)
            except Exception as error:  # gevent, for one, raises TypeError on a native thread.
                self._do_without_child(f"{sys.executable} cannot be started ({error!r}).", True)

    def _ready_child(self) -> _Child | None:
        """The child, provided that it has the same onnxruntime and sees the same CPU."""
        self._start_child()
        try:
            if self._child and self._child.identity() != child.identify(self._options.ort):
                self._do_without_child(f"{sys.executable} has another onnxruntime or CPU.", True)
        except _ChildError as error:
            self._do_without_child(str(error), False)
        return self._child

    def _do_without_child(self, cause: str, is_minor: bool) -> None:
        self.close()
        self._may_have_child = False
        warn_once(f"Models are prepared in the app's own process. {cause}", is_minor=is_minor)


class _Child:
    """A process that serves requests, and a second one that keeps it within the free memory."""

    def __init__(self, scratch: Path) -> None:
        self._folder = scratch / os.urandom(4).hex()
        self._folder.mkdir()
        self._identity: object = None
        self._asked = 0
        with ExitStack() as stack:
            # The reading end stays open here too. Otherwise, writing to a child that has died
            # would raise SIGPIPE, which ends an app that has restored that signal's default.
            reading, self._writing = os.pipe()
            stack.callback(os.close, reading)
            stack.callback(os.close, self._writing)
            self._process = self._spawn("serve", reading)
            self._pid = self._process.pid
            stack.callback(_kill, self._process)
            if (room := memory.available_memory()) is not None:
                stack.callback(_kill, self._spawn("watch", reading, room, RESERVE, PATIENCE))
            self._stack = stack.pop_all()

    def identity(self) -> object:
        if not self._identity:
            greeting = self.reply()
            # On Windows a venv's python.exe only launches the real one, which has another id.
            self._identity, self._pid = greeting["identity"], greeting["pid"]
        return self._identity

    def ask(self, graph: bytes, request: Mapping[str, object]) -> None:
        self._asked += 1
        (self._folder / "graph").write_bytes(graph)
        child.write_message(str(self._folder), f"{self._asked}.request", request)
        os.write(self._writing, b"\n")

    def stop(self) -> None:
        if self._pid != self._process.pid and self._process.poll() is None:
            with suppress(OSError):
                os.kill(self._pid, 9)
        self._stack.close()
        # Windows closes a killed process's files a moment later, and until then keeps their folder.
        deadline = time.monotonic() + 5
        while sys.platform == "win32" and self._folder.exists() and time.monotonic() < deadline:
            remove_folder(self._folder, ignore_errors=True)
            time.sleep(child.POLL)

    def _spawn(self, function: str, stdin: int, *arguments: int) -> subprocess.Popen[bytes]:
        paths, codes = [p for p in sys.path if type(p) is str], (memory.CODE, child.CODE)
        start = marshal.dumps((paths, codes, function, (str(self._folder), *arguments)))
        (self._folder / function).write_bytes(start)
        flags = ["-S"] if function == "watch" else []  # It needs no installed package.
        with open(self._folder / "serve.log" if function == "serve" else os.devnull, "wb") as log:
            return subprocess.Popen(
                [sys.executable, *flags, "-c", _BOOTSTRAP, self._folder / function],
                stdin=stdin,
                stdout=log,
                stderr=log,
                env={**os.environ, **_CHILD_VARIABLES},
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )

    def reply(self) -> dict[str, Any]:
        progress, idle_seconds, checked = None, 0, time.monotonic()
        with forks_allowed():
            while not (reply := child.read_message(str(self._folder), f"{self._asked}.reply")):
                if self._process.poll() is not None or not self._folder.exists():
                    raise self._cause_of_death()
                if (now := time.monotonic()) > checked + 1:
                    checked, before, progress = now, progress, self._progress()
                    # Counting looks leaves out any time for which the whole app was suspended.
                    idle_seconds = idle_seconds + 1 if progress == before else 0
                    if idle_seconds > PATIENCE:
                        raise _ChildError(
                            f"The preparing process, {sys.executable}, did not answer and made no "
                            f"progress for {PATIENCE} s, so it was stopped."
                        )
                time.sleep(child.POLL)
        return reply

    def _progress(self) -> object:
        """What changes while the child works: its memory in MiB, and the files that it saves."""
        sizes = [path.stat().st_size for path in self._folder.parent.glob("saved.*")]
        return memory.private_memory(self._pid) >> 20, sizes

    def _cause_of_death(self) -> Exception:
        if stopped := child.read_message(str(self._folder), "stopped"):
            return OutOfMemoryError(stopped["used"] + 2 * RESERVE)
        said = (self._folder / "serve.log").read_text("utf-8", "replace").strip().splitlines()
        status = self._process.returncode
        ending = f"signal {-status}" if status < 0 else f"status {status}"
        guess = "It crashed, or memory ran out. Try more memory or a later onnxruntime."
        cause = f"It said: {said[-1][-300:]}" if said and status >= 0 else guess
        return _ChildError(f"The preparing process, {sys.executable}, ended with {ending}. {cause}")


def _kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with suppress(subprocess.TimeoutExpired):  # A process that waits for a dead disk cannot end.
        process.wait(5)

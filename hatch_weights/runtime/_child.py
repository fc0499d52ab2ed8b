"""What runs in the two processes that prepare a model: one opens graphs, and one watches it.

They are handed this module's code and never import the app, whose own start-up might make a
session. So nothing here may import from the rest of the loader, and `memory` is passed in.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

# Taken now, since an upgrade may replace this file before a child process needs the code.
CODE = sys._getframe().f_code if hasattr(sys, "_getframe") else None
PREPARING_VARIABLE = "HATCH_WEIGHTS_PREPARING"  # Is set in these processes.
SAVE_PACKED = "session.save_external_prepacked_constant_initializers"
POLL = 0.003  # Seconds between looks at another process.


def identify(ort: Any) -> list[Any]:
    """The onnxruntime that this process has, and the CPU as this process sees it.

    Under an emulator that is not the CPU of /proc/cpuinfo, nor always that of a child process.
    """
    import numpy

    features = {}
    with suppress(AttributeError):
        core = numpy._core if int(numpy.__version__.split(".")[0]) >= 2 else numpy.core  # type: ignore[attr-defined, unused-ignore]
        features = core._multiarray_umath.__cpu_features__  # type: ignore[union-attr, attr-defined, unused-ignore]
    return [ort.__version__, ort.get_build_info(), sorted(k for k, has in features.items() if has)]


def open_and_describe(memory: Any, create: Callable[[], Any], trims: bool = True) -> dict[str, Any]:
    """A new session's interface and the private memory that it holds, or else its error."""
    before = memory.private_memory(os.getpid())
    try:
        session = create()
    except Exception as error:  # onnxruntime's errors have no common base.
        return {"error": f"{type(error).__name__}: {error}"}
    if trims:
        memory.release_free_memory()
    overridable = session.get_overridable_initializers()
    interface = {  # The shapes of outputs are left out, since they are only inferred.
        "inputs": [[value.name, value.type, value.shape] for value in session.get_inputs()],
        "optional inputs": sorted([value.name, value.type] for value in overridable),
        "outputs": [[value.name, value.type] for value in session.get_outputs()],
    }
    return {"interface": interface, "private": memory.private_memory(os.getpid()) - before}


def create_session(ort: Any, graph: bytes, request: Mapping[str, Any]) -> Any:
    """Of the caller's options, this session has only what `Options.graph_settings` lists."""
    settings = request["settings"]
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel(settings["level"])
    options.use_deterministic_compute = settings["deterministic"]
    for key, value in settings["entries"].items():
        options.add_session_config_entry(key, value)
    for name, denotation, size in settings["dimensions"]:
        if name:
            options.add_free_dimension_override_by_name(name, size)
        else:
            options.add_free_dimension_override_by_denotation(denotation, size)
    configure(options, request["entries"], request["attributes"])
    return ort.InferenceSession(graph, options, ["CPUExecutionProvider"])


def configure(options: Any, entries: Mapping[str, str], attributes: Mapping[str, object]) -> None:
    """Set config entries and attributes on SessionOptions."""
    for key, value in entries.items():
        options.add_session_config_entry(key, native(value))
    for name, setting in attributes.items():
        if name == "graph_optimization_level":  # It comes as a number, and has to be an enum.
            setting = type(options.graph_optimization_level)(setting)
        setattr(options, name, native(setting))


def native(text: Any) -> Any:
    """A path as onnxruntime needs it. It encodes text as UTF-8, whatever the locale."""
    if sys.platform == "win32" or not isinstance(text, str):
        return text
    try:
        return os.fsencode(text).decode()
    except UnicodeError:
        return os.fsencode(text)


def serve(memory: Any, folder: str) -> None:
    """Answer request files in `folder`, one for each line of input. Reply 0 is a greeting."""
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # If memory runs out, the kernel ends this process and not the app.
    import onnxruntime  # type: ignore[import-untyped, unused-ignore]

    number = 0
    write_message(folder, "0.reply", {"pid": os.getpid(), "identity": identify(onnxruntime)})
    while sys.stdin.buffer.readline():
        number += 1
        request = read_message(folder, f"{number}.request") or {}
        # A batch is packed faster in the blocks that the last one freed. But the optimizer would
        # leave a free block beside each weight that it rewrites, which doubles the peak.
        is_batch = SAVE_PACKED in request["entries"]
        memory.reuse_freed_blocks(32 << 20 if is_batch else 1 << 20)
        if not is_batch:
            memory.release_free_memory()
        with open(os.path.join(folder, "graph"), "rb") as graph:
            create = partial(create_session, onnxruntime, graph.read(), request)
        reply = open_and_describe(memory, create, trims=not is_batch)
        write_message(folder, f"{number}.reply", reply)


def watch(memory: Any, folder: str, room: int, reserve: int, patience: float) -> None:
    """Kill the serving process before it leaves less than `reserve` of the `room` that there was.

    This takes a process of its own. A thread would have to wait for the interpreter's lock, which
    the app's threads hold in one process and onnxruntime in the other.
    """
    parent_id = int if sys.platform == "win32" else os.getppid  # On Windows it never changes.
    deadline, parent = time.monotonic() + patience, parent_id()
    while not (greeting := read_message(folder, "0.reply")) and time.monotonic() < deadline:
        time.sleep(POLL)
    while greeting and (used := memory.private_memory(greeting["pid"])):
        left = min(room - used, memory.available_memory() or 0)
        if left < reserve or parent_id() != parent:  # The second means that the app was killed.
            try:
                write_message(folder, "stopped", {"used": used})
            finally:
                os.kill(greeting["pid"], 9)
            return
        time.sleep(POLL * min(left / reserve, 30))  # It takes at most `reserve` in one POLL.


def write_message(folder: str, name: str, message: Mapping[str, Any]) -> None:
    """Messages go through files, since libraries may print anything to the standard streams."""
    # The line's end shows that it is whole. Windows cannot open a file that is being renamed.
    with open(os.path.join(folder, name), "wb") as file:
        file.write(json.dumps(message).encode() + b"\n")


def read_message(folder: str, name: str) -> dict[str, Any] | None:
    """A message that `write_message` has finished, or None if there is none yet."""
    with suppress(FileNotFoundError), open(os.path.join(folder, name), "rb") as file:
        if (line := file.read()).endswith(b"\n"):
            return dict(json.loads(line))
    return None

"""What runs in the child process that prepares a model: open what is asked, and describe it.

The child is handed this module's code and never imports the app, whose own start-up might make a
session. So nothing here may import from the rest of the loader.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

# Taken now, since by the time of need an upgrade may have replaced the file.
CODE = sys._getframe().f_code if hasattr(sys, "_getframe") else None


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


def describe(session: Any) -> dict[str, list[list[Any]]]:
    """A session's interface. The shapes of outputs are left out: they are only inferred."""
    overridable = session.get_overridable_initializers()
    return {
        "inputs": [[value.name, value.type, value.shape] for value in session.get_inputs()],
        "optional inputs": sorted([value.name, value.type] for value in overridable),
        "outputs": [[value.name, value.type] for value in session.get_outputs()],
    }


def make_options(ort: Any, shaping: dict[str, Any]) -> Any:
    """SessionOptions that have nothing but what `Options.shaping` lists."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel(shaping["level"])
    options.use_deterministic_compute = shaping["deterministic"]
    for key, value in shaping["entries"].items():
        options.add_session_config_entry(key, value)
    for name, denotation, size in shaping["dimensions"]:
        if name:
            options.add_free_dimension_override_by_name(name, size)
        else:
            options.add_free_dimension_override_by_denotation(denotation, size)
    return options


def configure(options: Any, entries: Mapping[str, str], attributes: Mapping[str, object]) -> None:
    for key, value in entries.items():
        options.add_session_config_entry(key, native(value))
    for name, setting in attributes.items():
        setattr(options, name, native(setting))


def native(text: Any) -> Any:
    """A path as onnxruntime needs it. It encodes text as UTF-8, whatever the locale."""
    if sys.platform == "win32" or not isinstance(text, str):
        return text
    try:
        return os.fsencode(text).decode()
    except UnicodeError:
        return os.fsencode(text)


class _BytesPath:
    """InferenceSession would take bare bytes for the model itself."""

    def __init__(self, path: bytes) -> None:
        self._path = path

    def __fspath__(self) -> bytes:
        return self._path


def open_session(ort: Any, model: str | bytes, options: Any, providers: Any) -> Any:
    path = native(model)
    is_bytes_path = isinstance(model, str) and isinstance(path, bytes)
    return ort.InferenceSession(_BytesPath(path) if is_bytes_path else path, options, providers)


def model_of(request: dict[str, Any]) -> str | bytes:
    if not request["as bytes"]:
        return str(request["path"])
    with open(request["path"], "rb") as file:
        return file.read()


def release_free_memory() -> None:
    """Return freed memory to the system. glibc keeps what onnxruntime used while loading."""
    if sys.platform == "linux":
        with suppress(ImportError, OSError, AttributeError):  # musl has no malloc_trim.
            import ctypes

            ctypes.CDLL(None).malloc_trim(0)


def _open(ort: Any, request: dict[str, Any]) -> Any:
    options = make_options(ort, request["shaping"])
    configure(options, request["entries"], request["attributes"])
    return open_session(ort, model_of(request), options, ["CPUExecutionProvider"])


def _serve() -> None:
    """Answer each line of input in a file. Libraries may print anything to the other streams."""
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # If memory runs out, the kernel ends this process and not the app.
    import onnxruntime  # type: ignore[import-untyped, unused-ignore]

    # A session stays open until the next request, so that the parent can see what it holds.
    sessions: list[Any] = []
    for line in sys.stdin.buffer:
        request = json.loads(line)
        sessions.clear()
        reply = {"pid": os.getpid(), "identity": identify(onnxruntime)}
        try:
            if "path" in request:
                sessions.append(_open(onnxruntime, request))
                reply["interface"] = describe(sessions[0])
        except Exception as error:  # onnxruntime's errors have no common base.
            reply["error"] = f"{type(error).__name__}: {error}"
        release_free_memory()
        # The line's end shows that it is whole. Windows cannot open a file that is being renamed.
        with open(request["reply"], "wb") as answer:
            answer.write(json.dumps(reply).encode() + b"\n")


if __name__ == "__main__":
    _serve()

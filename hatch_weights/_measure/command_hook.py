"""The `sitecustomize` of a command under `measure`: it calls `share()` and reports each session.

This file is copied beside a copy of the loader, and runs at the start of each Python process of
the command. That may be any Python, so it uses only the standard library and does little until the
command itself imports onnxruntime.
"""

import os
import sys

MODE_VARIABLE = "HATCH_WEIGHTS_MEASURE_MODE"
REPORT_VARIABLE = "HATCH_WEIGHTS_MEASURE_REPORT"
LOADER = "_hatch_weights_measure._weights"

TYPE_CHECKING = False  # Importing `typing` would add to the start of every process.
if TYPE_CHECKING:
    from typing import Any


class _OnnxruntimeImport:
    """An import hook that calls `_on_import` as soon as onnxruntime has been imported."""

    is_searching = False

    def find_spec(self, name: str, *_: object) -> "Any":
        if name != "onnxruntime" or self.is_searching:
            return None
        import importlib.util

        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec and spec.origin:
            execute = spec.loader.exec_module

            def exec_module(module: "Any") -> None:
                execute(module)
                if module.__name__ == name:  # One zip importer loads many modules.
                    _on_import(module)

            spec.loader.exec_module = exec_module
        return spec


def _on_import(onnxruntime: "Any") -> None:
    import functools
    import importlib

    loader = None
    if (mode := os.environ[MODE_VARIABLE]) != "source":
        loader = importlib.import_module(LOADER)
        loader.share(memory="low" if mode == "low" else "default")
    initialize = onnxruntime.InferenceSession.__init__
    reported: set[tuple[object, ...]] = set()

    @functools.wraps(initialize)
    def initialize_and_report(*arguments: object, **keywords: object) -> None:
        initialize(*arguments, **keywords)
        live = loader.status() if loader else ()
        rows = [(s.path and str(s.path), s.mode, s.reason, s.shared_bytes) for s in live]
        _report("session", [row for row in rows if row not in reported])
        reported.update(rows)

    onnxruntime.InferenceSession.__init__ = initialize_and_report


def _report(event: str, rows: "list[Any]") -> None:
    """Write a line now, since the process may end without running its exit handlers."""
    import json

    with open(os.environ[REPORT_VARIABLE], "ab", buffering=0) as report:
        report.write(json.dumps([event, rows]).encode() + b"\n")


def _run_shadowed_sitecustomize() -> None:
    """Run the interpreter's own `sitecustomize`, which this module shadows."""
    import importlib.machinery
    import importlib.util

    here = os.path.dirname(__file__)
    path = [folder for folder in sys.path if folder != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", path)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    try:
        _run_shadowed_sitecustomize()
    finally:
        # The loader's child, which prepares a model, makes sessions that are not the command's.
        if MODE_VARIABLE in os.environ and not os.environ.get("HATCH_WEIGHTS_PREPARING"):
            _report("python", [])
            if "onnxruntime" in sys.modules:
                _on_import(sys.modules["onnxruntime"])
            else:
                sys.meta_path.insert(0, _OnnxruntimeImport())

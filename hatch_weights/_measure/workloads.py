"""What runs inside a worker: the workloads, and the code that loads, runs and times one.

A workload is a function that does its imports and returns `start`. Calling `start()` loads the
model and returns `run`, and `run()` gives the outputs by name. Only those two are measured.
"""

from __future__ import annotations

import gc
import importlib.util
import logging.handlers
import os
import pickle
import pkgutil
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..runtime._shared.memory import private_memory, read_figures
from .arrays import Feed, guesses

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Outputs = dict[str, Any]
Start = Callable[[], Callable[[], Outputs]]
Feeds = Mapping[str, Feed | None]  # By graph. A graph with None is loaded and not run.
_CPU = ["CPUExecutionProvider"]


def stock(paths: Mapping[str, Path], feeds: Feeds) -> Start:
    """Graphs as any program would open them. Outputs are keyed by graph, and then by name."""
    import onnxruntime

    return _sessions(lambda graph: onnxruntime.InferenceSession(paths[graph], None, _CPU), feeds)


def packaged(site: str, loader: str, model: str, mode: str, feeds: Feeds) -> Start:
    """The graphs of an installed model, through the loader that came with it."""
    importlib.import_module("onnxruntime")  # As for `stock`, this import is not measured.

    def open_graph(graph: str) -> Any:
        loaded = import_loader(site, loader).load(model)
        # The loader in a wheel from hatch-weights 0.1 has no `graph`.
        return loaded.session(mode, **({"graph": graph} if hasattr(loaded, "graphs") else {}))

    return _sessions(open_graph, feeds)


def generating_inputs(path: Path) -> Start:
    """Try guesses on a graph. The output has the first that runs, or else what went wrong."""
    import onnxruntime

    def start() -> Callable[[], Outputs]:
        session = onnxruntime.InferenceSession(path, None, _CPU)
        inputs = {value.name: (value.type, value.shape) for value in session.get_inputs()}
        problem = None
        for feed in guesses(inputs):
            try:
                session.run(None, feed)
            except Exception as error:  # onnxruntime's errors have no common base.
                problem = problem or one_line(error)
            else:
                return lambda: {"feed": feed}
        needs = ", ".join(f"{name} {kind}{list(shape)}" for name, (kind, shape) in inputs.items())
        return lambda: {"feed": None, "problem": problem, "needs": needs}

    return start


def import_loader(site: str, loader: str) -> ModuleType:
    """Import a wheel's loader without the app around it, whose dependencies may be missing."""
    name = "packaged_weights"
    if name not in sys.modules:
        sys.path.insert(0, site)  # Model wheels are found there.
        path = os.path.join(site, loader, "__init__.py")
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec
        assert spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _sessions(open_graph: Callable[[str], Any], feeds: Feeds) -> Start:
    def start() -> Callable[[], Outputs]:
        sessions = {graph: open_graph(graph) for graph in feeds}
        names = {graph: [each.name for each in s.get_outputs()] for graph, s in sessions.items()}
        return lambda: {
            graph: dict(zip(names[graph], sessions[graph].run(None, feed), strict=True))
            for graph, feed in feeds.items()
            if feed is not None
        }

    return start


def one_line(error: object) -> str:
    """The end of a message, to be quoted within a sentence."""
    return " ".join(str(error).split())[-400:].rstrip(".")


def serve(connection: Connection[Any, Any]) -> None:
    """Take the steps of `Worker.open`, and then time a run whenever the parent asks for one."""
    connection.send(os.getpid())
    workload, arguments = connection.recv()
    log = logging.handlers.BufferingHandler(sys.maxsize)
    try:
        start: Start = pkgutil.resolve_name(workload)(**arguments)
        logging.getLogger().addHandler(log)
        baseline, started = _own_memory(), time.perf_counter()
        run = start()
        connection.send({"seconds": time.perf_counter() - started, "baseline": baseline[0]})
    except Exception as error:
        connection.send({"error": one_line(error) or repr(error)})
        return

    connection.recv()
    figures = _run_twice(run, *baseline)
    ours = (record for record in log.buffer if record.name.endswith("_weights"))
    warnings = [record.getMessage() for record in ours if record.levelno >= logging.WARNING]
    connection.send({**figures, "log": warnings})

    while connection.recv():
        started = time.perf_counter()
        run()
        connection.send(time.perf_counter() - started)


def _run_twice(run: Callable[[], Outputs], private: int, mapped: int) -> dict[str, Any]:
    """What two runs add to the given private and mapped bytes. Their outputs go to files."""
    sizes, run_error = [_own_memory()], None
    try:
        for number in range(2):
            outputs = run()
            # Sending the outputs would copy them, and the copy would count as the model's.
            with open(f"run-{number}", "wb") as file:
                pickle.dump(outputs, file, protocol=5)
            del outputs
            sizes.append(_own_memory())
    except Exception as error:
        run_error = one_line(error)
    (private_once, _), (private_now, mapped_now) = sizes[:2][-1], sizes[-1]
    return {
        "private": max(private_now - private, 0),
        "private_once": max(private_once - private, 0),
        "mapped": max(mapped_now - mapped, 0),
        "run_error": run_error,
    }


def _own_memory() -> tuple[int, int]:
    """This process's private bytes, and the resident bytes of the files that it maps."""
    gc.collect()
    figures = read_figures(Path("/proc/self/status"))
    return private_memory(os.getpid()), figures.get("RssFile", 0) + figures.get("RssShmem", 0)

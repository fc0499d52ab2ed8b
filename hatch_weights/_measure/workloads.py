"""What a worker can open: graphs through stock onnxruntime, or through a packaged loader."""

from __future__ import annotations

import importlib.util
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import onnxruntime

from .arrays import guesses, read_arrays
from .worker import Outputs, Start

_CPU = ["CPUExecutionProvider"]
_Inputs = Mapping[str, str | None]  # By graph: an .npz file, or None if there are no inputs.


def stock(paths: Mapping[str, str], inputs: _Inputs) -> Start:
    """Graphs as any program would open them. Outputs are keyed by graph, and then by name."""
    return _sessions(lambda graph: onnxruntime.InferenceSession(paths[graph], None, _CPU), inputs)


def packaged(site: str, loader: str, model: str, mode: str, inputs: _Inputs) -> Start:
    """The graphs of an installed model, through the loader that came with it."""

    def open_graph(graph: str) -> Any:
        loaded = import_loader(site, loader).load(model)
        # The loader of hatch-weights 0.1 has no `graph`.
        return loaded.session(mode, **({"graph": graph} if hasattr(loaded, "graphs") else {}))

    return _sessions(open_graph, inputs)


def preparing(site: str, loader: str, model: str) -> Start:
    """The first start on a machine: a prepared session for each graph, one after the other."""

    def start() -> Callable[[], Outputs]:
        loaded = import_loader(site, loader).load(model)
        for graph in loaded.graphs:
            loaded.session("prepared", graph=graph)
        return dict

    return start


def generating_inputs(path: str, to: str) -> Start:
    """Find inputs that a graph runs on, and save them. Its output lists the graph's inputs."""

    def start() -> Callable[[], Outputs]:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        session = onnxruntime.InferenceSession(path, options, _CPU)
        described = {value.name: (value.type, value.shape) for value in session.get_inputs()}
        problem = None
        for feed in guesses(described):
            try:
                session.run(None, feed)
            except Exception as error:  # onnxruntime's errors have no common base.
                problem = problem or " ".join(str(error).split())[-200:]
            else:
                Path(to).write_bytes(pickle.dumps(feed))
                break
        return lambda: {"inputs": described, "problem": problem}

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


def _sessions(open_graph: Callable[[str], Any], inputs: _Inputs) -> Start:
    feeds = {graph: _feed(Path(path)) for graph, path in inputs.items() if path}

    def start() -> Callable[[], Outputs]:
        sessions = {graph: open_graph(graph) for graph in inputs}
        names = {graph: [each.name for each in s.get_outputs()] for graph, s in sessions.items()}
        return lambda: {
            graph: dict(zip(names[graph], sessions[graph].run(None, feed), strict=True))
            for graph, feed in feeds.items()
        }

    return start


def _feed(path: Path) -> Any:
    # Generated inputs are pickled, since they can be sequences. A user's file is an .npz.
    return (
        pickle.loads(path.read_bytes()) if path.name.endswith(".generated") else read_arrays(path)
    )

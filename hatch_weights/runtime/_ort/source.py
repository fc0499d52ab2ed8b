"""Give onnxruntime the shipped model so that it maps the data where it lies."""

from __future__ import annotations

import os
import posixpath
import re
from types import ModuleType

from .._files.shipped import Shipped
from .._files.store import Folder
from .options import DATA_FOLDER
from .relocate import relocate


def is_at_least(ort: ModuleType, *version: int) -> bool:
    return tuple(map(int, re.findall(r"\d+", ort.__version__)[:2])) >= version


def source_of(shipped: Shipped, ort: ModuleType) -> tuple[str | bytes, dict[str, str]]:
    """The model argument of InferenceSession, and the config entries that it needs."""
    graph, data = shipped.entry["graphs"][0], shipped.entry["data"]
    if isinstance(shipped.store, Folder):
        path = shipped.path(graph)
        folder = path.parent.resolve()
        if all((folder / name).resolve().is_relative_to(folder) for name in data):
            return str(path), {}
    if not data:
        return shipped.read(graph), {}

    # The data is inside an archive, or behind links that onnxruntime would refuse to follow.
    # So the graph is changed to name the real files, and the places in them.
    spans = {name: shipped.span(name) for name in data}
    real = {name: span.path.resolve() for name, span in spans.items()}
    entries = {}
    if is_at_least(ort, 1, 21):
        entries[DATA_FOLDER] = os.path.commonpath([path.parent for path in real.values()])
        real = {name: path.relative_to(entries[DATA_FOLDER]) for name, path in real.items()}

    def in_place(_: int, old: dict[str, str]) -> dict[str, str]:
        name = posixpath.normpath(old["location"].replace("\\", "/"))
        offset = spans[name].offset + int(old.get("offset") or 0)
        return {**old, "location": real[name].as_posix(), "offset": str(offset)}

    return relocate(shipped.read(graph), in_place), entries

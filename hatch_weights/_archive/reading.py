"""Scan the models inside a wheel."""

from __future__ import annotations

import posixpath
import shutil
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from .._content import SourceFile
from .._convert.scan import scan
from .._convert.structure import ScannedModel
from ..runtime._shared.errors import WeightsError


@dataclass(frozen=True)
class _Member:
    wheel: zipfile.ZipFile
    name: str
    size: int

    def open(self) -> IO[bytes]:
        return self.wheel.open(self.name)


def scan_member(wheel: zipfile.ZipFile, name: str) -> ScannedModel:
    """The model's structure. Its tensors' values cannot be read afterwards."""

    def find(location: str) -> _Member:
        member = posixpath.join(posixpath.dirname(name), location)
        try:
            return _Member(wheel, member, wheel.getinfo(member).file_size)
        except KeyError:
            raise WeightsError(f"{member} is missing from the wheel. Ship it too.") from None

    # A scan seeks, and every seek backwards in a zip member reads it again from its start.
    with tempfile.TemporaryDirectory() as folder:
        graph = Path(folder, "graph")
        with wheel.open(name) as member, graph.open("wb") as copy:
            shutil.copyfileobj(member, copy)
        return scan(SourceFile.at(graph, name), find)

"""Put a graph and its data files in place: all of them, or none."""

from __future__ import annotations

import itertools
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .._content import Blob, SourceFile, identity_of
from ..runtime._shared.disk import flush
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.lock import locked
from .layout import shard_name


@contextmanager
def staged_output(destination: Path) -> Iterator[Path]:
    """Yield an empty folder. Its files replace the destination's unless the block raises."""
    if destination.is_dir():
        raise WeightsError(f"{destination} is a folder. Name the .onnx file to write.")
    work = destination.with_name(f".{destination.name}.partial")
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with locked(destination.with_name(f".{destination.name}.lock")):
            shutil.rmtree(work, ignore_errors=True)  # Left by a run that was killed.
            (work / "new").mkdir(parents=True)
            (work / "old").mkdir()
            try:
                yield work / "new"
                _swap(destination, work / "new", work / "old")
            finally:
                shutil.rmtree(work, ignore_errors=True)
    except OSError as error:
        raise WeightsError(
            f"{destination} cannot be written: {error.strerror or error}. Any earlier output is "
            "unchanged. Free some space, close any program that has it open, or choose another "
            "destination."
        ) from error


def refuse_overwriting(sources: Iterable[Blob], destination: Path, names: Iterable[str]) -> None:
    """Raise WeightsError if writing these names would replace a file of the source model."""
    by_identity = {file.identity: file for file in sources if isinstance(file, SourceFile)}
    for path in {*_existing_output(destination), *map(destination.with_name, names)}:
        if source := by_identity.get(identity_of(path)):
            raise WeightsError(
                f"Writing {path} would overwrite {source.name}, which is part of the source "
                "model. Choose another destination."
            )


def _existing_output(destination: Path) -> list[Path]:
    """The files of an earlier output, graph first."""
    later = (destination.with_name(shard_name(destination.name, i)) for i in itertools.count(1))
    first = [destination, destination.with_name(shard_name(destination.name, 0))]
    return [*filter(os.path.lexists, first), *itertools.takewhile(os.path.lexists, later)]


def _require_closed(paths: list[Path]) -> None:
    """Windows may let a file that is in use be moved aside, and then not let it be removed."""
    if sys.platform == "win32":
        import _winapi

        for path in filter(os.path.isfile, paths):  # Sharing mode 0 fails if anyone has it open.
            access = _winapi.GENERIC_READ | _winapi.GENERIC_WRITE
            _winapi.CloseHandle(
                _winapi.CreateFile(str(path), access, 0, 0, _winapi.OPEN_EXISTING, 0, 0)
            )


def _swap(destination: Path, new: Path, old: Path) -> None:
    fresh = sorted(new.iterdir(), key=lambda path: path.name == destination.name)
    for path in fresh:
        flush(path)
    earlier = _existing_output(destination)
    if folder := next((path for path in earlier if path.is_dir()), None):
        raise WeightsError(f"{folder} is a folder. Move it, or choose another destination.")
    _require_closed(earlier)
    # The old graph leaves first and the new one arrives last. A kill in between leaves no graph,
    # which every reader refuses, and never a graph beside another model's data.
    moves = [(path, old / path.name) for path in earlier]
    moves += [(path, destination.with_name(path.name)) for path in fresh]
    done = []
    try:
        for source, target in moves:
            os.replace(source, target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            os.replace(target, source)
        raise

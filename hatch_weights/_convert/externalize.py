"""Convert a model file, and put the output in place without destroying anything."""

from __future__ import annotations

import itertools
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from .._config.alignment import LayoutSettings
from .._content import Blob, Content, SourceFile, identity_of
from .._progress import Progress
from ..runtime._shared.disk import flush
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.lock import locked
from .conversion import Report, plan_conversion, shard_name
from .external import beside
from .scan import scan


def externalize(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    min_tensor_size: int = 1024,
    alignment: int = 4096,
    shard_size: int | None = None,
) -> Report:
    """Write `source` as `destination` and `<destination>.data`, with its weights aligned.

    Only the storage of tensors changes, and memory use does not grow with their size.

    Args:
        source: An ONNX model, with or without external data. It is never changed.
        destination: The graph file to write. The output appears whole or not at all.
        min_tensor_size: Tensors of fewer bytes stay in the graph.
        alignment: Every offset is a multiple of this, and of 64 KiB for tensors from 1 MiB.
        shard_size: The largest data file. A larger tensor gets a file to itself.

    Raises:
        WeightsError: The model is not valid, or the output cannot be written.
    """
    settings = LayoutSettings(min_tensor_size, alignment, shard_size)
    return convert(Path(source), Path(destination), settings, quiet=True)


def convert(source: Path, destination: Path, settings: LayoutSettings, *, quiet: bool) -> Report:
    """Do what `externalize` does, with a progress display unless it is `quiet`."""
    file = SourceFile.at(source)
    model = scan(file, beside(file))
    conversion = plan_conversion({destination.name: model}, destination.name, settings)
    with staged_output(destination) as folder:
        refuse_overwriting([file, *model.data_files.values()], destination, conversion.files)
        write_files(folder, conversion.files, destination.name, quiet=quiet)
    return conversion.report


def write_files(folder: Path, files: Mapping[str, Content], label: str, *, quiet: bool) -> None:
    """Write planned files below a folder. `label` names the progress display."""
    with Progress(label, sum(content.size for content in files.values()), quiet=quiet) as progress:
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as output:
                for block in content.blocks():
                    output.write(block)
                    progress.advance(len(block))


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

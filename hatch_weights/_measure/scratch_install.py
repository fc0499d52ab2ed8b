"""A scratch folder with wheels unpacked in it, and the jobs that open a model there."""

from __future__ import annotations

import importlib.util
import itertools
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .._archive.reading import WheelFile
from .._build.members import loader_files
from .._checks.gate import find_manifests
from .._content import SourceFile
from .._convert.structure import ScannedModel
from ..runtime._shared import cache
from ..runtime._shared.errors import WeightsError
from .arrays import InputTypes, describe
from .scratch import scratch_folder
from .worker import Job, run_once

_WORKLOADS = f"{__package__}.workloads"
Inputs = Mapping[str, Path | None]  # By graph.


@dataclass(frozen=True)
class GeneratedInputs:
    """Inputs that were guessed for a graph from its inputs' names, types and shapes."""

    path: Path | None  # None if the graph ran on none of the guesses.
    described: InputTypes
    problem: str | None

    def advice(self, how: str) -> str:
        """What to tell the user if no guess worked. `how` says where to put real inputs."""
        return (
            f"no generated inputs worked ({self.problem}). Save real ones with numpy.savez, and "
            f"{how}. It needs: {describe(self.described)}"
        )


def write_loader(folder: Path) -> None:
    """Put a copy of this version's loader in a folder."""
    for name, text in loader_files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text)


class ScratchInstall:
    """Installs wheels in a folder, with a cache of its own, and makes the jobs that run them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.site = folder / "site"
        self.cache = folder / "cache"
        self.loader = ""  # The folder of the app's loader, relative to `site`.
        self._own_loaders: dict[str, str] = {}  # By model, if only model wheels are installed.
        self._numbers = itertools.count()

    def install(self, wheels: Iterable[WheelFile], loader: str | None) -> None:
        """Unpack wheels. If the app's `loader` is not among them, add one to each model wheel."""
        self.loader = loader or ""
        for wheel in wheels:
            wheel.unpack(self.site)
            for package, listing in () if loader else find_manifests(wheel.members).items():
                write_loader(self.site / package)
                self._own_loaders.update(dict.fromkeys(listing["models"], package))

    def source_path(self, graph: ScannedModel) -> Path:
        """A path that onnxruntime can open. It refuses linked data, so such a model is copied."""
        assert isinstance(graph.file, SourceFile)
        path = graph.file.path.absolute()
        places = {
            path.parent.resolve() / location: blob for location, blob in graph.data_files.items()
        }
        if all(
            isinstance(blob, SourceFile) and blob.path.resolve() == at and at.stat().st_nlink < 2
            for at, blob in places.items()
        ):
            return path
        folder = self.folder / f"source-{next(self._numbers)}"
        for name, blob in {"source.onnx": graph.file, **graph.data_files}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with blob.open() as stream, (folder / name).open("wb") as copy:
                shutil.copyfileobj(stream, copy)
        return folder / "source.onnx"

    def generate_inputs(self, graph: Path) -> GeneratedInputs:
        """Guess inputs for a graph in a worker, and save the first guess that runs."""
        path = self.folder / f"{next(self._numbers)}.generated"
        found = run_once(self._job("generating_inputs", path=str(graph), to=str(path))).runs[0]
        return GeneratedInputs(path if path.exists() else None, found["inputs"], found["problem"])

    def stock_job(self, paths: Mapping[str, Path], inputs: Inputs) -> Job:
        """A job that opens these graphs with stock onnxruntime."""
        return self._job("stock", paths=_as_strings(paths), inputs=_as_strings(inputs))

    def packaged_job(self, model: str, mode: str, inputs: Inputs) -> Job:
        """A job that opens an installed model with its loader."""
        return self._loader_job("packaged", model, mode=mode, inputs=_as_strings(inputs))

    def preparing_job(self, model: str) -> Job:
        """A job that prepares every graph of an installed model."""
        return self._loader_job("preparing", model)

    def _loader_job(self, workload: str, model: str, **arguments: object) -> Job:
        loader = self._own_loaders.get(model, self.loader)
        return self._job(workload, site=str(self.site), loader=loader, model=model, **arguments)

    def _job(self, workload: str, **arguments: object) -> Job:
        # The loader gets compiled bytecode, as after `pip install`.
        environment = {cache.VARIABLE: str(self.cache), "PYTHONDONTWRITEBYTECODE": ""}
        return Job(f"{_WORKLOADS}:{workload}", arguments, environment)


@contextmanager
def scratch_install() -> Iterator[ScratchInstall]:
    """An empty `ScratchInstall` in a temporary folder."""
    if not importlib.util.find_spec("onnxruntime"):
        raise WeightsError("Running a model needs onnxruntime. Run `pip install onnxruntime`.")
    with scratch_folder() as folder:
        yield ScratchInstall(folder)


def _as_strings(paths: Mapping[str, Path | None]) -> dict[str, str | None]:
    return {name: os.path.abspath(path) if path else None for name, path in paths.items()}

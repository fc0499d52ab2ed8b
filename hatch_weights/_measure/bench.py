"""A scratch folder with wheels unpacked in it, and the jobs that open a model there."""

from __future__ import annotations

import importlib.util
import itertools
import os
import shutil
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from .._archive.reading import WheelFile
from .._build.members import loader_files
from .._checks.gate import find_manifests
from .._content import SourceFile
from .._convert.structure import ScannedModel
from ..runtime._shared import cache
from ..runtime._shared.errors import WeightsError
from .inputs import Described, describe
from .outputs import difference
from .scratch import scratch_folder
from .worker import Job, Opened, Worker

_SUBJECTS = f"{__package__}.subjects"
Inputs = Mapping[str, Path | None]  # By graph.


@dataclass(frozen=True)
class MadeUpInputs:
    """Inputs that were guessed for a graph from its inputs' names, types and shapes."""

    path: Path | None  # None if the graph ran on none of the guesses.
    described: Described
    problem: str | None

    def advice(self, how: str) -> str:
        return (
            f"no made-up inputs worked ({self.problem}). Save real ones with numpy.savez, and "
            f"{how}. It needs: {describe(self.described)}"
        )


@dataclass(frozen=True)
class Figures:
    """One model in one mode. The fields are those of `Opened`, over several starts."""

    private: int
    private_once: int
    peak: int  # During a run.
    mapped: int
    start: float
    latency: float | None
    identical: bool | None  # None if it could not run, or if the reference's own runs differ.
    log: list[str]
    run_error: str | None


def format_memory(size: int) -> str:
    decimals = 1 if size < 10 << 20 else 0
    return f"{size / 2**20:,.{decimals}f} MiB"


def size_on_disk(folder: Path) -> int:
    """The bytes of all files below a folder, which need not exist."""
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size if path.is_file() else 0
    return total


def write_loader(folder: Path) -> None:
    """Put a copy of this version's loader in a folder."""
    for name, text in loader_files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text)


class Bench:
    """Installs wheels in a folder, with a cache of its own, and makes the jobs that run them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.site = folder / "site"
        self.cache = folder / "cache"
        self.loader = ""  # The app's loader, from `site`.
        self._own_loaders: dict[str, str] = {}  # By model, where there is no app.
        self._numbers = itertools.count()

    def install(self, wheels: Iterable[WheelFile], loader: str | None) -> None:
        """Without an app's `loader`, each model wheel gets a loader beside its own manifest."""
        self.loader = loader or ""
        for wheel in wheels:
            wheel.unpack(self.site)
            for package, listing in () if loader else find_manifests(wheel.members).items():
                write_loader(self.site / package)
                self._own_loaders.update(dict.fromkeys(listing["models"], package))

    def source_path(self, graph: ScannedModel) -> Path:
        """A path at which onnxruntime opens a source, whose data may lie behind links."""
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

    def make_up_inputs(self, graph: Path) -> MadeUpInputs:
        path = self.folder / f"{next(self._numbers)}.made-up"
        found = once(self._job("making_up", path=str(graph), to=str(path))).runs[0]
        return MadeUpInputs(path if path.exists() else None, found["inputs"], found["problem"])

    def stock(self, paths: Mapping[str, Path], inputs: Inputs) -> Job:
        return self._job("stock", paths=_texts(paths), inputs=_texts(inputs))

    def packaged(self, model: str, mode: str, inputs: Inputs) -> Job:
        return self._loader_job("packaged", model, mode=mode, inputs=_texts(inputs))

    def preparing(self, model: str) -> Job:
        return self._loader_job("preparing", model)

    def _loader_job(self, subject: str, model: str, **arguments: object) -> Job:
        loader = self._own_loaders.get(model, self.loader)
        return self._job(subject, site=str(self.site), loader=loader, model=model, **arguments)

    def _job(self, subject: str, **arguments: object) -> Job:
        # The loader gets compiled bytecode, as after `pip install`.
        environment = {cache.VARIABLE: str(self.cache), "PYTHONDONTWRITEBYTECODE": ""}
        return Job(f"{_SUBJECTS}:{subject}", arguments, environment)


@contextmanager
def temporary_bench() -> Iterator[Bench]:
    if not importlib.util.find_spec("onnxruntime"):
        raise WeightsError("Running a model needs onnxruntime. Run `pip install onnxruntime`.")
    with scratch_folder() as folder:
        yield Bench(folder)


def once(job: Job) -> Opened:
    """Open and run a job in a process that ends afterwards."""
    with Worker(job) as worker:
        return worker.open()


class Comparison:
    """Measures jobs against a reference, which stays open so that their runs can take turns."""

    def __init__(self, reference: Worker, job: Job, *, starts: int, seconds: float) -> None:
        self._reference = reference
        self._starts = starts
        self._seconds = seconds
        earlier = [once(job) for _ in range(starts - 1)]
        self._opened = reference.open()
        runs = self._opened.runs
        self._can_run = len(runs) == 2 and bool(runs[0])
        self._is_repeatable = self._can_run and not difference(*runs)  # type: ignore[arg-type, unused-ignore]
        latency = statistics.median(self._rounds(reference)[0]) if self._can_run else None
        self.reference = self._figures([*earlier, self._opened], latency)

    def measure(self, job: Job) -> Figures:
        starts = [once(job) for _ in range(self._starts - 1)]
        with Worker(job) as worker:
            starts.append(worker.open())
            if self.reference.latency is None or starts[-1].run_error:
                return self._figures(starts, None)
            # As a ratio, so that a slow moment of the machine falls on both.
            pairs = zip(*self._rounds(self._reference, worker), strict=True)
            ratio = statistics.median(own / reference for reference, own in pairs)
        return self._figures(starts, self.reference.latency * ratio)

    def _rounds(self, *workers: Worker) -> list[list[float]]:
        times: list[list[float]] = [[] for _ in workers]
        deadline = time.monotonic() + self._seconds * len(workers) / 2
        while not times[0] or time.monotonic() < deadline:
            for worker, seconds in zip(workers, times, strict=True):
                seconds.append(worker.time_one_run())
        return times

    def _figures(self, starts: list[Opened], latency: float | None) -> Figures:
        last = starts[-1]
        figures = Figures(
            private=int(statistics.median(start.private for start in starts)),
            private_once=int(statistics.median(start.private_once for start in starts)),
            peak=int(statistics.median(start.run_peak for start in starts)),
            mapped=last.mapped,
            start=statistics.median(start.start for start in starts),
            latency=latency,
            identical=None,
            log=last.log,
            run_error=last.run_error,
        )
        if self._is_repeatable and last.runs:
            return replace(figures, identical=not difference(last.runs[0], self._opened.runs[0]))
        return figures


def _texts(paths: Mapping[str, Path | None]) -> dict[str, str | None]:
    return {name: os.path.abspath(path) if path else None for name, path in paths.items()}

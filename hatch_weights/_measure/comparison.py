"""Compare a model in several modes with its source: memory, start time, latency and outputs."""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass, replace

from .outputs import difference
from .worker import Job, Worker, WorkerReport, run_once


@dataclass(frozen=True)
class Figures:
    """One model in one mode. The fields are medians of `WorkerReport` over several starts."""

    private: int
    private_once: int
    peak: int  # During a run.
    mapped: int
    start: float
    latency: float | None
    identical: bool | None  # None if it could not run, or if the reference's own runs differ.
    log: list[str]
    run_error: str | None


class Comparison:
    """Measures jobs against a reference, which stays open so that the two can run alternately."""

    def __init__(self, reference: Worker, job: Job, *, starts: int, seconds: float) -> None:
        self._reference = reference
        self._starts = starts
        self._seconds = seconds
        earlier = [run_once(job) for _ in range(starts - 1)]
        self._opened = reference.open()
        runs = self._opened.runs
        self._can_run = len(runs) == 2 and bool(runs[0])
        self._is_repeatable = self._can_run and not difference(*runs)  # type: ignore[arg-type, unused-ignore]
        latency = statistics.median(self._time_alternately(reference)[0]) if self._can_run else None
        self.reference = self._figures([*earlier, self._opened], latency)

    def measure(self, job: Job) -> Figures:
        """Start a job several times, and compare its latency and outputs with the reference."""
        starts = [run_once(job) for _ in range(self._starts - 1)]
        with Worker(job) as worker:
            starts.append(worker.open())
            if self.reference.latency is None or starts[-1].run_error:
                return self._figures(starts, None)
            # Take a ratio of alternate runs, so that other load on the machine affects both.
            pairs = zip(*self._time_alternately(self._reference, worker), strict=True)
            ratio = statistics.median(own / reference for reference, own in pairs)
        return self._figures(starts, self.reference.latency * ratio)

    def _time_alternately(self, *workers: Worker) -> list[list[float]]:
        times: list[list[float]] = [[] for _ in workers]
        deadline = time.monotonic() + self._seconds * len(workers) / 2
        while not times[0] or time.monotonic() < deadline:
            for worker, seconds in zip(workers, times, strict=True):
                seconds.append(worker.time_one_run())
        return times

    def _figures(self, starts: list[WorkerReport], latency: float | None) -> Figures:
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

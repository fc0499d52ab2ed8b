"""Progress of long work: a bar on a terminal, and a few plain lines in a log."""

from __future__ import annotations

import os
import sys
import time
from typing import TYPE_CHECKING, NoReturn

from .runtime._shared.units import format_size

if TYPE_CHECKING:
    from tqdm import tqdm

# Work is long when it is this large, or once it has taken this many seconds.
_LONG_SIZE = 100_000_000
_LONG_TIME = 1.0
_LINES = 4


class Progress:
    """Counts the bytes of one job, and shows them only if the job is long."""

    def __init__(self, label: str, total: int, *, quiet: bool = False) -> None:
        self._label = label
        self._total = total
        self._quiet = quiet or not total or os.environ.get("HATCH_QUIET", "0") not in ("", "0")
        self._started = time.monotonic()
        self._done = 0
        self._lines = 0
        self._bar: tqdm[NoReturn] | None = None

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, size: int) -> None:
        self._done += size
        if self._bar is not None:
            self._bar.update(size)
        elif self._quiet or not self._is_long():
            return
        elif sys.stderr.isatty():
            self._bar = self._open_bar()
        elif (step := min(self._done * _LINES // self._total, _LINES)) > self._lines:
            self._lines = step
            share = f"{100 * step // _LINES}% of {format_size(self._total)}"
            print(f"{self._label}: {share}", file=sys.stderr, flush=True)

    def _is_long(self) -> bool:
        return self._total >= _LONG_SIZE or time.monotonic() - self._started >= _LONG_TIME

    def _open_bar(self) -> tqdm[NoReturn]:
        from tqdm import tqdm

        # A terminal may report no size, and tqdm would then draw nothing.
        columns, rows = os.get_terminal_size(sys.stderr.fileno())
        return tqdm(
            desc=self._label,
            total=self._total,
            initial=self._done,
            unit="B",
            unit_scale=True,
            leave=False,
            ncols=(columns or 80) - 1,
            nrows=rows or 24,
        )

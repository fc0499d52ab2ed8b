"""A progress bar for long work on a terminal."""

from __future__ import annotations

import os
import sys


class Progress:
    """Counts the bytes of one job. The bar appears once the job has taken a second."""

    def __init__(self, label: str, total: int, *, quiet: bool = False) -> None:
        self._bar = None
        # Without a terminal tqdm would draw nothing, and importing it takes time.
        if sys.stderr.isatty() and not quiet and os.environ.get("HATCH_QUIET", "") in ("", "0"):
            from tqdm import tqdm

            # Without `nrows`, tqdm draws nothing on a terminal that reports no size.
            self._bar = tqdm(
                desc=label, total=total, unit="B", unit_scale=True, leave=False, delay=1, nrows=20
            )

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, size: int) -> None:
        if self._bar is not None:
            self._bar.update(size)

    def reach(self, done: int, total: int) -> None:
        """For a download, which learns its total late and may have to start again."""
        if self._bar is not None:
            self._bar.total = total
            self._bar.update(done - self._bar.n)

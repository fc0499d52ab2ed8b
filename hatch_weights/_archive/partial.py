"""TEMPORARY: use `atomic.write_together` or `atomic.staged`."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def partial_in(folder: Path) -> Iterator[Path]:
    """Yield an unused hidden path in a folder, and remove whatever is left there afterwards."""
    path = folder / f".hatch-weights-{os.urandom(6).hex()}.partial"
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.unlink()


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path to write, which replaces `target` if the block ends without an error.

    An existing target keeps its mode, and a symbolic link keeps pointing at the new content.
    """
    target = target.resolve()
    with partial_in(target.parent) as partial:
        yield partial
        with suppress(FileNotFoundError):
            shutil.copymode(target, partial)
        if partial.is_dir() and target.is_dir():
            target.rmdir()  # Windows cannot rename over a folder, even an empty one.
        partial.replace(target)

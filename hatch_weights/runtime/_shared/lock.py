"""An exclusive lock between processes and threads, which the system frees if its holder dies."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_descriptors: set[int] = set()

if sys.platform == "win32":
    import msvcrt
    import time

    def _acquire(descriptor: int, wait: bool) -> None:
        while True:
            try:
                return msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            except PermissionError as error:
                if not wait:
                    raise BlockingIOError from error
                time.sleep(0.05)

    def _release(descriptor: int, path: Path) -> None:
        os.close(descriptor)
        with suppress(
            OSError
        ):  # Refused while a waiter has the file open, which is as it should be.
            path.unlink()

else:
    import fcntl

    def _acquire(descriptor: int, wait: bool) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))

    def _release(descriptor: int, path: Path) -> None:
        with suppress(OSError):
            path.unlink()
        os.close(descriptor)

    def _close_in_child() -> None:
        # A forked child would otherwise hold its parent's locks for as long as it lives.
        while _descriptors:
            os.close(_descriptors.pop())

    os.register_at_fork(after_in_child=_close_in_child)


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold the lock, and remove its file afterwards. Without `wait`, raises BlockingIOError."""
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        _descriptors.add(descriptor)
        try:
            _acquire(descriptor, wait)
            # The last holder removed the file that it locked, so this one may be an orphan.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    break
        except BaseException:
            _descriptors.discard(descriptor)
            os.close(descriptor)
            raise
        _descriptors.discard(descriptor)
        os.close(descriptor)
    try:
        yield
    finally:
        if descriptor in _descriptors:
            _descriptors.discard(descriptor)
            _release(descriptor, path)

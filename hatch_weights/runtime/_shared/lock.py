"""File locks between processes and threads, which the system frees if their holder dies."""

import io
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from .fork import forks_allowed

_HEARTBEAT = 0.5  # Seconds between the signs of life of a lock's holder.

_descriptors: set[int] = set()

if sys.platform == "win32":
    import msvcrt

    # These locks are all exclusive. To share one, each holder takes a byte of its own in a range,
    # and whoever wants it alone takes the whole range.
    _RANGE = 1 << 30

    def _try_lock(descriptor: int, *, shared: bool = False) -> bool:
        start = int.from_bytes(os.urandom(4), "big") % _RANGE if shared else 0
        os.lseek(descriptor, start, os.SEEK_SET)
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1 if shared else _RANGE)
        except PermissionError:
            return False
        return True

    def _open(path: Path) -> int:
        # Windows refuses to open a file while its last holder is removing it.
        for _ in range(40):
            with suppress(PermissionError):
                return os.open(path, os.O_RDWR | os.O_CREAT)
            time.sleep(0.025)
        return os.open(path, os.O_RDWR | os.O_CREAT)

    def _release(descriptor: int, path: Path) -> None:
        os.close(descriptor)
        with suppress(OSError):  # Refused while a waiter has the file open, as it should be.
            path.unlink()

else:
    import fcntl

    def _try_lock(descriptor: int, *, shared: bool = False) -> bool:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _open(path: Path) -> int:
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)

    def _release(descriptor: int, path: Path) -> None:
        with suppress(OSError):
            path.unlink()
        os.close(descriptor)

    def _close_in_child() -> None:
        # A forked child would otherwise hold its parent's locks for as long as it lives.
        while _descriptors:
            os.close(_descriptors.pop())

    os.register_at_fork(after_in_child=_close_in_child)


def _wait_for(descriptor: int, path: Path, patience: float | None, *, shared: bool = False) -> None:
    heartbeat, heard = None, time.monotonic()
    while not _try_lock(descriptor, shared=shared):
        if (latest := os.fstat(descriptor).st_mtime_ns) != heartbeat:
            heartbeat, heard = latest, time.monotonic()
        elif patience and time.monotonic() > heard + patience:
            raise TimeoutError(
                f"The process that holds {path} has made no progress for {patience} s, as when it "
                "is suspended."
            )
        with forks_allowed():
            time.sleep(0.02)


@contextmanager
def _heartbeat(path: Path) -> Iterator[None]:
    """Keep touching the lock's file, which shows those who wait that this process is running."""
    is_done = threading.Event()

    def beat() -> None:
        while not is_done.wait(_HEARTBEAT):
            with suppress(OSError):
                os.utime(path)

    thread = threading.Thread(target=beat, daemon=True)
    with suppress(RuntimeError):  # The process may have no more threads.
        thread.start()
    try:
        yield
    finally:
        is_done.set()
        if thread.is_alive():
            thread.join()


@contextmanager
def locked(path: Path, *, wait: bool = True, patience: float | None = None) -> Iterator[None]:
    """Hold the lock, and remove its file afterwards. Without `wait`, raises BlockingIOError.

    If all who take a lock have `patience`, one who waits raises TimeoutError once the holder has
    not been running for that many seconds.
    """
    while True:
        descriptor = _open(path)
        _descriptors.add(descriptor)
        try:
            if wait:
                _wait_for(descriptor, path, patience)
            elif not _try_lock(descriptor):
                raise BlockingIOError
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
        with _heartbeat(path) if patience else nullcontext():
            yield
    finally:
        if descriptor in _descriptors:
            _descriptors.discard(descriptor)
            _release(descriptor, path)


class Lease(io.FileIO):
    """A shared lock on a file, for as long as this object lives. Forked children hold it too."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # An entry can still be read on a file system with no locks, or if its remover is suspended.
        with suppress(OSError):
            _wait_for(self.fileno(), path, 2, shared=True)

    def __reduce_ex__(self, _: object) -> tuple[type[object], tuple[()]]:
        return object, ()  # A session may hold a lease, which must not keep it from being pickled.

    release = __del__ = io.FileIO.close  # Dropping it is the usual way, and deserves no warning.


@contextmanager
def without_leases(path: Path) -> Iterator[None]:
    """Keep new leases on a file waiting. Raises BlockingIOError if there is one already."""
    with path.open("r+b") as file:
        if not _try_lock(file.fileno()):
            raise BlockingIOError
        if sys.platform == "win32":
            file.close()  # Windows cannot move the folder of an open file.
        yield

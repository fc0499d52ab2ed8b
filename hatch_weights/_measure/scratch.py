"""A temporary folder on disk that is cleaned up however its process ends."""

from __future__ import annotations

import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..runtime._shared.disk import is_in_memory
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.lock import locked

_PREFIX, _CONTENT, _LOCK = "hatch-weights-", "scratch", "scratch.lock"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder, removed on exit or SIGTERM. After SIGKILL, the next call removes it."""
    parent = _temporary_folder_on_disk()
    try:
        _remove_abandoned(parent)
        with ExitStack() as cleanup:
            cleanup.enter_context(_exiting_on_sigterm())
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            with suppress(OSError):  # Some network file systems have no locks.
                cleanup.enter_context(locked(folder / _LOCK))
            (folder / _CONTENT).mkdir()
            cleanup.callback(shutil.rmtree, folder / _CONTENT, ignore_errors=True)
            yield folder / _CONTENT
    except OSError as error:
        raise WeightsError(
            f"{error.filename or parent} cannot be written: {error.strerror}. Set TMPDIR to a "
            "folder with room for five times the model."
        ) from None


def size_on_disk(folder: Path) -> int:
    """The bytes of all files below a folder, which need not exist."""
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size if path.is_file() else 0
    return total


def _temporary_folder_on_disk() -> Path:
    """Many systems keep /tmp in RAM, where the loader would refuse to fill a cache."""
    usual, on_disk = Path(tempfile.gettempdir()), Path("/var/tmp")
    if is_in_memory(usual) and os.access(on_disk, os.W_OK) and not is_in_memory(on_disk):
        return on_disk
    return usual


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # Such as BlockingIOError, while its process lives.
            is_ours = sys.platform == "win32" or folder.lstat().st_uid == os.geteuid()
            # The content is made after the lock is taken, so a folder without it may be brand new.
            if is_ours and (folder / _LOCK).is_file() and (folder / _CONTENT).is_dir():
                with locked(folder / _LOCK, wait=False):
                    shutil.rmtree(folder / _CONTENT, ignore_errors=True)
                folder.rmdir()


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """By default SIGTERM ends Python at once, and no `with` block cleans up."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

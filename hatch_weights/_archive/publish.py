"""Make an artifact appear whole or not at all."""

from __future__ import annotations

import os
import shutil
import sys
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from ..runtime._shared.errors import WeightsError
from .partial import partial_in

_CURRENT_FOLDER, _EXCHANGE = -100, 2  # AT_FDCWD and RENAME_EXCHANGE.


class Draft:
    """An artifact that is being written. It is gone after its `with` block, unless published."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._cleanup = ExitStack()
        self._partial = self._cleanup.enter_context(partial_in(folder))
        folder.mkdir(parents=True, exist_ok=True)
        self._nameless = _open_nameless(folder)
        self.file: IO[bytes] = self._nameless or self._partial.open("w+b")

    def __enter__(self) -> Draft:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # It flushes, which fails again on a full disk.
            self.file.close()
        self._cleanup.close()

    @property
    def size(self) -> int:
        return self.file.seek(0, os.SEEK_END)

    def publish(self, name: str) -> Path:
        """Give the finished artifact its name, replacing any earlier file of that name."""
        target = self._folder / name
        with explain_write_errors(target):
            if self._nameless:
                _give_name(self._nameless, self._partial)
            self.file.close()
            self._partial.chmod(0o644)  # As Hatchling leaves its artifacts.
            if not (target.is_file() and _exchange(self._partial, target)):
                self._partial.replace(target)
        return target


@contextmanager
def explain_write_errors(target: Path) -> Iterator[None]:
    """Turn an error in writing `target` into a WeightsError that says what to do."""
    try:
        yield
    except (OSError, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or error
        raise WeightsError(
            f"{target} cannot be written: {cause}. Check the space and permissions there, and "
            "close any program that has it open."
        ) from None


def _exchange(first: Path, second: Path) -> bool:
    """Swap two files in one step, where the system can.

    ext4 flushes a file to disk before a rename replaces another, which doubles a build's time.
    Deleting the old file first avoids that too, but a concurrent build could then find no file.
    """
    if sys.platform == "linux":
        with suppress(ImportError, OSError, AttributeError):
            import ctypes

            places = _CURRENT_FOLDER, os.fsencode(first), _CURRENT_FOLDER, os.fsencode(second)
            return bool(ctypes.CDLL(None).renameat2(*places, _EXCHANGE) == 0)
    return False


def _open_nameless(folder: Path) -> IO[bytes] | None:
    """On Linux, open a file with no name, so that a killed build leaves nothing behind."""
    if sys.platform == "linux":
        with suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o644), "w+b")
    return None


def _give_name(file: IO[bytes], path: Path) -> None:
    file.flush()
    try:
        # Given a directory descriptor, os.link uses linkat, which can follow the link in /proc.
        os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())
    except OSError:  # There is no /proc, or hard links are not allowed.
        file.seek(0)
        with path.open("wb") as copy:
            shutil.copyfileobj(file, copy)

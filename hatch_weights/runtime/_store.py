"""Where a manifest and its models are: in a folder, or in a zip archive on `sys.path`."""

from __future__ import annotations

import os
import posixpath
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

from ._shared.disk import BLOCK, Stamp, below, data_offset, stamp_of
from ._shared.errors import WeightsError

REINSTALL = "Reinstall the app, for example with `pip install --force-reinstall`."


class Span(NamedTuple):
    """Bytes that lie flat in a file."""

    path: Path
    offset: int
    size: int

    @classmethod
    def whole(cls, path: Path) -> Span:
        return cls(path, 0, path.stat().st_size)

    def blocks(self) -> Iterator[bytes]:
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.offset)
            left = self.size
            while left:
                if not (block := file.read(min(left, BLOCK))):
                    raise OSError(f"{self.path} is cut short, which a full disk can cause")
                left -= len(block)
                yield block


class Status(NamedTuple):
    """A file as it is now. While this stays the same, so does its content."""

    size: int
    stamp: Stamp
    changed: int  # Tools can keep a file's inode and modification time, but never its ctime.


class Folder:
    """Files that are installed in a real folder."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def status(self, member: str) -> Status | None:
        path = below(self.root, member)
        try:
            status = path.stat()
            return Status(status.st_size, stamp_of(status), _change_time(path, status))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise unreadable(path, error) from None

    def span(self, member: str, size: int) -> Span | None:
        return Span(below(self.root, member), 0, size)

    def open(self, member: str) -> IO[bytes]:
        return open_file(below(self.root, member))


def _change_time(path: Path, status: os.stat_result) -> int:
    if sys.platform == "win32":  # There st_ctime is the time at which the file was created.
        import ctypes
        import msvcrt

        times = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO, in units of 100 ns since 1601.
        with path.open("rb") as file:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            ctypes.windll.kernel32.GetFileInformationByHandleEx(handle, 0, times, 40)
        return int(times[3]) * 100 - 11_644_473_600 * 10**9
    return status.st_ctime_ns


class Archive:
    """Files in a folder inside a zip archive, such as a wheel or a zipapp."""

    def __init__(self, archive: Path, root: Path) -> None:
        self.root = root
        self._archive = archive
        self._prefix = root.relative_to(archive).as_posix()
        self._stamp = stamp_of(archive.stat())
        self._members = _directory_of(archive, self._stamp)

    def status(self, member: str) -> Status | None:
        with self._open_archive():
            info = self._info(member)
        return Status(info.file_size, self._stamp, 0) if info else None

    def span(self, member: str, size: int) -> Span | None:
        """The member's bytes in the archive, or None if it is compressed."""
        info = self._info(member)
        if info.compress_type:
            return None
        with self._open_archive() as file:
            return Span(self._archive, data_offset(file, info.header_offset), size)

    @contextmanager
    def open(self, member: str) -> Iterator[IO[bytes]]:
        import zipfile
        import zlib

        info = self._info(member)
        try:
            # A ZipFile for each member would read the whole directory each time, and a shared
            # one would share its position with forked children.
            with self._open_archive() as file:
                file.seek(data_offset(file, info.header_offset))
                stream: Any = zipfile.ZipExtFile(file, "r", info)
                yield stream
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise WeightsError(f"{self.root / member} is damaged ({error}). {REINSTALL}") from None

    def _info(self, member: str) -> Any:
        return self._members.get(posixpath.normpath(f"{self._prefix}/{member}"))

    @contextmanager
    def _open_archive(self) -> Iterator[IO[bytes]]:
        with open_file(self._archive) as file:
            if stamp_of(os.fstat(file.fileno())) != self._stamp:
                raise WeightsError(f"{self._archive} was replaced while in use. Restart the app.")
            yield file


Store = Folder | Archive


def store_at(root: Path) -> Store:
    """The store for a path as `sys.path` and `__file__` give them, which may lead into a zip."""
    archive = None if os.path.isdir(root) else next(filter(os.path.isfile, root.parents), None)
    return Archive(archive, root) if archive else Folder(root)


@lru_cache(maxsize=8)
def _directory_of(archive: Path, _: Stamp) -> dict[str, Any]:
    import zipfile

    try:
        with zipfile.ZipFile(archive) as opened:  # Its offsets allow for a shebang line in front.
            return {info.filename: info for info in opened.infolist()}
    except zipfile.BadZipFile:  # sys.path may name any file.
        return {}


def open_file(path: Path) -> IO[bytes]:
    """Open a file for reading, or raise a WeightsError that names the fix."""
    try:
        return path.open("rb")
    except OSError as error:
        raise unreadable(path, error) from None


def unreadable(path: Path, error: OSError) -> WeightsError:
    """The error to raise for a file that cannot be opened."""
    if isinstance(error, FileNotFoundError):
        return WeightsError(f"{path} is missing. {REINSTALL}")
    return WeightsError(
        f"{path} cannot be read: {error.strerror or error}. "
        "Check its permissions and the limits of this process."
    )

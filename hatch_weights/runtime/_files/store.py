"""Where the loader's files are: in a folder, or in a zip archive on `sys.path`."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from .._shared.errors import WeightsError

REINSTALL = "Reinstall the app, for example with `pip install --force-reinstall`."


class Span(NamedTuple):
    """Bytes that lie flat in a file."""

    path: Path
    offset: int
    size: int


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def size(self, member: str) -> int | None:
        try:
            return (self.root / member).stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            return None

    def span(self, member: str, size: int) -> Span | None:
        return Span(self.root / member, 0, size)

    @contextmanager
    def open(self, member: str) -> Iterator[IO[bytes]]:
        try:
            stream = (self.root / member).open("rb")
        except OSError as error:
            raise unreadable(self.root / member, error) from None
        with stream:
            yield stream


class Archive:
    def __init__(self, archive: Path, root: Path) -> None:
        import zipfile

        self.root = root
        self._archive = archive
        self._prefix = root.relative_to(archive).as_posix()
        self._stamp = stamp_of(archive.stat())
        with zipfile.ZipFile(archive) as opened:  # Its offsets allow for a shebang line in front.
            self._members = {info.filename: info for info in opened.infolist()}

    def size(self, member: str) -> int | None:
        info = self._members.get(f"{self._prefix}/{member}")
        return info.file_size if info else None

    def span(self, member: str, size: int) -> Span | None:
        """The member's bytes in the archive, or None if it is compressed."""
        info = self._members[f"{self._prefix}/{member}"]
        if info.compress_type:
            return None
        with self._open_archive() as file:
            return Span(self._archive, data_offset(file, info.header_offset), size)

    @contextmanager
    def open(self, member: str) -> Iterator[IO[bytes]]:
        import zipfile
        import zlib

        try:
            with (
                self._open_archive() as file,
                zipfile.ZipFile(file) as opened,
                opened.open(f"{self._prefix}/{member}") as stream,
            ):
                yield stream
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise WeightsError(f"{self.root / member} is damaged ({error}). {REINSTALL}") from None

    @contextmanager
    def _open_archive(self) -> Iterator[IO[bytes]]:
        with Folder(self._archive.parent).open(self._archive.name) as file:
            if stamp_of(os.fstat(file.fileno())) != self._stamp:
                raise WeightsError(f"{self._archive} was replaced while in use. Restart the app.")
            yield file


Store = Folder | Archive


def own_store() -> Store:
    root = Path(__file__).absolute().parent.parent
    archive = getattr(__spec__.loader, "archive", None)  # Set by zipimport.
    return Archive(Path(archive).absolute(), root) if archive else Folder(root)


def data_offset(archive: IO[bytes], header_offset: int) -> int:
    """Where a member's bytes begin. Only its local header knows how long that header is."""
    archive.seek(header_offset + 26)
    name_length, extra_length = struct.unpack("<HH", archive.read(4))
    return int(header_offset + 30 + name_length + extra_length)


def stamp_of(status: os.stat_result) -> tuple[int, ...]:
    """What changes when a file is rewritten or replaced."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def unreadable(path: Path, error: OSError) -> WeightsError:
    if isinstance(error, FileNotFoundError):
        return WeightsError(f"{path} is missing. {REINSTALL}")
    return WeightsError(
        f"{path} cannot be read: {error.strerror or error}. "
        "Check its permissions and the limits of this process."
    )

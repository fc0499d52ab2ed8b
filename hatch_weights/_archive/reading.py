"""Read a finished wheel. Its members are blobs, so they are scanned and converted as files are."""

from __future__ import annotations

import csv
import io
import re
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

from .._config.names import case_folded
from ..runtime._shared.disk import data_offset
from ..runtime._shared.errors import WeightsError, format_size
from .content import BLOCK, Blob, Content, SourceFile, digest_of

REBUILD = "Build the wheel again."
SBOM = "sboms/hatch-weights.cdx.json"  # From the .dist-info folder, as PEP 770 asks.
_MIB = 1 << 20
_LONGEST_ROW = 200  # Of RECORD, not counting the member's name.
_ZIP_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, struct.error, csv.Error),
    *(EOFError, OverflowError, RuntimeError, ValueError),
)


class WheelFile(ExitStack):
    """An open wheel. It is read through one handle, so replacing the file cannot mix two wheels."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        super().__init__()
        self.name = name
        self._file = file
        self._unpacked: dict[str, tuple[IO[bytes], IO[bytes]]] = {}
        self._digests: dict[tuple[str, str], bytes] = {}
        with self._reading():
            self._zip = zipfile.ZipFile(file)
            self.infos = self._zip.infolist()
            # If bytes are missing from the file, zipfile computes negative offsets.
            if not all(0 <= info.header_offset < self._zip.start_dir for info in self.infos):
                raise zipfile.BadZipFile("its directory points outside the file")
        files = (info for info in self.infos if not info.filename.endswith("/"))
        self.members = {info.filename: Member(self, info) for info in files}
        self.size = file.seek(0, io.SEEK_END)
        self._refuse_oversized_metadata()

    @classmethod
    def at(cls, path: Path) -> WheelFile:
        with ExitStack() as closing:
            wheel = cls(closing.enter_context(SourceFile.at(path).open_as_it_is_now()), str(path))
            wheel.push(closing.pop_all())
        return wheel

    @cached_property
    def record(self) -> zipfile.ZipInfo:
        for name, member in self.members.items():
            if name.count("/") == 1 and name.endswith(".dist-info/RECORD"):
                return member.info
        raise WeightsError(f"{self.name} has no RECORD, so it is not a whole wheel. {REBUILD}")

    @cached_property
    def record_files(self) -> set[str]:
        """RECORD and its signature files, which RECORD does not hash and a rewrite drops."""
        return {self.record.filename + suffix for suffix in ("", ".jws", ".p7s")}

    def record_rows(self) -> list[list[str]]:
        with self._reading():
            text = b"".join(self._blocks(self.record.filename)).decode()
            return [row for row in csv.reader(io.StringIO(text)) if row]

    def digest(self, member: str, algorithm: str = "sha256") -> bytes:
        """A member's hash, which is computed only once."""
        if (member, algorithm) not in self._digests:
            self._digests[member, algorithm] = digest_of(self._blocks(member), algorithm)
        return self._digests[member, algorithm]

    def packed_blocks(self, info: zipfile.ZipInfo) -> Iterator[bytes]:
        """A member's bytes as the archive stores them, still compressed."""
        start = data_offset(self._file, info.header_offset)
        for done in range(0, info.compress_size, BLOCK):
            self._file.seek(start + done)
            yield self._file.read(min(BLOCK, info.compress_size - done))

    def copy_to(self, output: IO[bytes]) -> None:
        """Write the whole wheel as it is."""
        self._file.seek(0)
        shutil.copyfileobj(self._file, output, BLOCK)

    def unpack(self, site: Path) -> None:
        """Unpack the importable files as an installer would. Check `unsafe_members` first."""
        for name in self.members:
            if place := installed_path(name):
                (site / place).parent.mkdir(parents=True, exist_ok=True)
                with (site / place).open("wb") as copy:
                    copy.writelines(self._blocks(name))

    def read_range(self, info: zipfile.ZipInfo, offset: int, size: int) -> bytes:
        size = max(min(size, info.file_size - offset), 0)
        with self._reading(info.filename):
            if info.compress_type == zipfile.ZIP_STORED:
                self._file.seek(data_offset(self._file, info.header_offset) + offset)
                return self._file.read(size)
            if offset + size <= BLOCK and info.filename not in self._unpacked:
                with self._zip.open(info) as stream:  # Most reads need only a file's start.
                    return stream.read(offset + size)[offset:]
            # A scan seeks, and each seek backwards would inflate the member again from its start.
            # So it is unpacked to a temporary file, as far as it has been read.
            if info.filename not in self._unpacked:
                scratch = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                self._unpacked[info.filename] = self._zip.open(info), scratch
            source, copy = self._unpacked[info.filename]
            while copy.seek(0, io.SEEK_END) < offset + size:
                if not copy.write(source.read(BLOCK)):
                    raise EOFError("it is shorter than the directory says")
            copy.seek(offset)
            return copy.read(size)

    def _blocks(self, member: str) -> Iterator[bytes]:
        with self._reading(member), self._zip.open(member) as stream:
            while block := stream.read(BLOCK):
                yield block

    def _refuse_oversized_metadata(self) -> None:
        """These members are read into memory whole, and a small wheel can unpack to any size."""
        rows = sum(2 * len(info.filename.encode()) + _LONGEST_ROW for info in self.infos)
        limits = {
            r"[^/]+\.dist-info/RECORD": _MIB + rows,
            r"[^/]+\.dist-info/METADATA": 16 * _MIB,
            rf"[^/]+\.dist-info/{SBOM}|.*_weights/manifest\.json": 128 * _MIB,
        }
        for name, member in self.members.items():
            for pattern, limit in limits.items():
                if member.size > limit and re.fullmatch(pattern, name):
                    raise WeightsError(
                        f"{self.name}: {name} is too large: {format_size(member.size)}, over the "
                        f"limit of {format_size(limit)}. Find what fills it, and build again."
                    )

    @contextmanager
    def _reading(self, member: str | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # bz2 reports bad data as an OSError with no number, and lzma is an optional module.
            is_bad_stream = type(error).__name__ == "LZMAError" or (
                isinstance(error, OSError) and error.errno is None
            )
            if not (is_bad_stream or isinstance(error, _ZIP_ERRORS)):
                raise
            cause = f"{member}: {error}" if member else error
            raise WeightsError(
                f"{self.name} is damaged or is not a wheel ({cause}). {REBUILD}"
            ) from None


def installed_path(member: str) -> str | None:
    """Where a member lands below site-packages, or None for scripts, headers and shared data."""
    top, _, rest = member.partition("/")
    if not (top.endswith(".data") and "-" in top):
        return member
    scheme, _, path = rest.partition("/")
    return path if scheme in ("purelib", "platlib") else None


def installed_key(member: str) -> str:
    """A key that is equal for members that some system would install as the same file."""
    return case_folded(installed_path(member) or member)


def is_package_member(member: str) -> bool:
    """Whether a member is installed in a folder of site-packages other than .dist-info."""
    return "/" in (installed_path(member) or "") and ".dist-info/" not in member


@dataclass(frozen=True, eq=False)
class Member:
    """One file of a wheel, as a blob."""

    wheel: WheelFile
    info: zipfile.ZipInfo

    @property
    def name(self) -> str:
        return self.info.filename

    @property
    def size(self) -> int:
        return self.info.file_size

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_MemberStream(self))


class BaseWheel(NamedTuple):
    """The wheel that the build backend has made, or would make."""

    members: Mapping[str, Blob]
    origins: Mapping[str, Path]  # The project's file behind each member, where known.
    # `origins` also has the models' sources that the hook kept out of `members` to save time.

    def without(self, names: Container[str]) -> BaseWheel:
        return BaseWheel(
            {name: blob for name, blob in self.members.items() if name not in names},
            {name: path for name, path in self.origins.items() if name not in names},
        )


def have_same_bytes(first: Blob, second: Blob) -> bool:
    """Compare two files or members, and hash them only if size and identity do not decide."""
    if first.size != second.size:
        return False
    identities = [b.identity if isinstance(b, SourceFile) else b for b in (first, second)]
    return identities[0] == identities[1] or _sha256(first) == _sha256(second)


def _sha256(blob: Blob) -> str:
    if isinstance(blob, Member):  # The wheel remembers it from checking its RECORD.
        return blob.wheel.digest(blob.name).hex()
    return Content.of(blob).sha256()


class _MemberStream(io.RawIOBase):
    """A seekable stream over one member."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._member.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._member.wheel.read_range(self._member.info, self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

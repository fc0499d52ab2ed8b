"""Unpack an sdist, or copy it with members added. The copy is one ordinary gzip stream."""

import io
import shutil
import struct
import tarfile
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from .._config.model import Compression
from .._config.names import path_problem
from .._progress import Progress
from ..runtime._shared.errors import WeightsError
from . import deflate
from .content import BLOCK, Content

_ZIP_SEARCH = 66_000  # How far from the end zip readers look.
_EMPTY_BLOCK = b"\0\0\0\xff\xff"


def unpack_sdist(path: Path, root: Path) -> None:
    """Write the files of an sdist below `root`, with links as copies, and skip unsafe names."""
    try:
        with tarfile.open(path) as archive:
            for info in archive:
                name = info.name.partition("/")[2]
                with suppress(KeyError):  # It is a link that leads out of the archive.
                    if not path_problem(name) and (file := archive.extractfile(info)):
                        (root / name).parent.mkdir(parents=True, exist_ok=True)
                        with (root / name).open("wb") as copy:
                            shutil.copyfileobj(file, copy, BLOCK)
    except (tarfile.TarError, zlib.error, EOFError, RecursionError):
        raise WeightsError(f"{path} is damaged or is not an sdist. Build it again.") from None


def rewrite_sdist(
    base: Path,
    output: IO[bytes],
    members: Mapping[str, Content],
    executables: Container[str],
    dropped: Container[str],
    edit_metadata: Callable[[bytes], bytes],
    compression: Compression,
    progress: Progress,
) -> None:
    """Write `base` without `dropped` and with `members`, some of which are `executables`."""
    with tarfile.open(base) as archive:
        infos = archive.getmembers()
        # Hatchling has applied SOURCE_DATE_EPOCH to PKG-INFO.
        pkg_info = next(info for info in infos if info.name.partition("/")[2] == "PKG-INFO")
        root = pkg_info.name.partition("/")[0]
        stream = _GzipStream(output, int(pkg_info.mtime))
        for info in infos:
            name = info.name.partition("/")[2]
            if name in members or name in dropped:
                continue
            file = archive.extractfile(info) if info.isfile() else None
            if file and info is pkg_info:
                file = io.BytesIO(text := edit_metadata(file.read()))
                info.size = len(text)
            stream.write_text(info.tobuf(tarfile.PAX_FORMAT))
            while file and (block := file.read(BLOCK)):
                stream.write_text(block)
            stream.pad_to(tarfile.BLOCKSIZE)

    def counted(content: Content) -> Iterator[bytes]:
        for block in content.blocks():
            progress.advance(len(block))
            yield block

    for name, content in members.items():
        info = tarfile.TarInfo(f"{root}/{name}")
        info.size, info.mtime = content.size, pkg_info.mtime
        info.mode = 0o755 if name in executables else 0o644
        stream.write_text(info.tobuf(tarfile.PAX_FORMAT))
        stream.write(counted(content), compress=deflate.is_worth_deflating(content, compression))
        stream.pad_to(tarfile.BLOCKSIZE)
    stream.write_text(bytes(2 * tarfile.BLOCKSIZE))
    stream.pad_to(tarfile.RECORDSIZE)
    stream.close()


class _GzipStream:
    """Writes one gzip stream in which each member may be compressed or stored."""

    def __init__(self, output: IO[bytes], mtime: int) -> None:
        self._output = output
        self._crc = 0
        self._size = 0
        self._text = bytearray()  # Gathered, since small files compress better together.
        output.write(struct.pack("<4BI2B", 0x1F, 0x8B, 8, 0, mtime & 0xFFFF_FFFF, 0, 0xFF))

    def write_text(self, text: bytes) -> None:
        self._text += self._count(text)
        if len(self._text) >= BLOCK:
            self._flush_text()

    def pad_to(self, multiple: int) -> None:
        self.write_text(bytes(-self._size % multiple))

    def write(self, blocks: Iterable[bytes], *, compress: bool) -> None:
        self._flush_text()
        counted = map(self._count, blocks)
        if compress:
            self._output.writelines(deflate.deflated(counted))
        else:
            for block in counted:
                self._output.writelines(deflate.stored(block))

    def close(self) -> None:
        self._flush_text()
        # Tools recognize a zip by a record near the end of the file. A stored member that is a
        # zip, such as an .npz, can leave that record there, and PyPI and pip then refuse the
        # sdist. Empty deflate blocks move the end of the file far enough away from it.
        self._output.seek(max(self._output.tell() - _ZIP_SEARCH, 0))
        if b"PK\5\6" in self._output.read():
            self._output.write(_EMPTY_BLOCK * (_ZIP_SEARCH // len(_EMPTY_BLOCK) + 1))
        self._output.write(deflate.END + struct.pack("<2I", self._crc, self._size & 0xFFFF_FFFF))

    def _count(self, block: bytes) -> bytes:
        self._crc = deflate.crc32(block, self._crc)
        self._size += len(block)
        return block

    def _flush_text(self) -> None:
        if self._text:
            self._output.write(deflate.deflated_text(bytes(self._text)))
            self._text.clear()

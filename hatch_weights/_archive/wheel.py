"""Copy a wheel, adding members to it."""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import itertools
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from .._content import Content, Extent, SourceFile
from .._progress import Progress
from ..runtime._shared.disk import data_offset
from . import deflate
from .deflate import in_order
from .zip import DEFLATED, STORED, Member, ZipWriter


def record_hash(digest: bytes) -> str:
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")


def record_of(wheel: zipfile.ZipFile) -> zipfile.ZipInfo | None:
    found = (info for info in wheel.infolist() if info.filename.count("/") == 1)
    return next((info for info in found if info.filename.endswith(".dist-info/RECORD")), None)


def read_record(wheel: zipfile.ZipFile, record: zipfile.ZipInfo) -> list[list[str]]:
    return [row for row in csv.reader(io.StringIO(wheel.read(record).decode())) if row]


class WheelWriter:
    def __init__(self, output: ZipWriter, record: zipfile.ZipInfo, progress: Progress) -> None:
        self._output = output
        self._date_time = record.date_time  # Hatchling has applied SOURCE_DATE_EPOCH to it.
        self._progress = progress
        self.rows: dict[str, list[str]] = {}

    def add(self, name: str, content: Content, *, deflate: bool) -> str:
        """Write a member, reading its content once. Returns its SHA-256."""
        member = Member(name, self._date_time, DEFLATED if deflate else STORED, content.size)
        hasher = hashlib.sha256()

        def hashed(block: bytes) -> bytes:
            hasher.update(block)
            return block

        blocks = self._checksummed(member, in_order(hashed, content.blocks()))
        self._output.add(member, _deflated(blocks) if deflate else blocks, align=not deflate)
        self._note(member, hasher.digest())
        return hasher.hexdigest()

    def add_text(self, name: str, text: bytes) -> None:
        member = Member(name, self._date_time, DEFLATED, len(text), crc=zlib.crc32(text))
        self._output.add(member, [deflate.deflated_text(text), deflate.END])
        self._note(member, hashlib.sha256(text).digest())

    def _note(self, member: Member, digest: bytes) -> None:
        self.rows[member.name] = [member.name, f"sha256={record_hash(digest)}", str(member.size)]

    def _checksummed(self, member: Member, blocks: Iterator[bytes]) -> Iterator[bytes]:
        for block in blocks:
            member.crc = deflate.crc32(block, member.crc)
            self._progress.advance(len(block))
            yield block


def _deflated(blocks: Iterator[bytes]) -> Iterator[bytes]:
    return itertools.chain(deflate.deflated(blocks), [deflate.END])


@contextmanager
def extending(base: Path, output: IO[bytes], progress: Progress) -> Iterator[WheelWriter]:
    """Yield a writer for new members. Those of `base` follow, unless they were just replaced."""
    with zipfile.ZipFile(base) as wheel, base.open("rb") as raw:
        record = record_of(wheel)
        if record is None:
            raise zipfile.BadZipFile("it has no RECORD")
        archive = ZipWriter(output)
        writer = WheelWriter(archive, record, progress)
        yield writer

        file = SourceFile.at(base)
        metadata = record.filename.removesuffix("RECORD")
        for info in sorted(wheel.infolist(), key=lambda info: info.filename.startswith(metadata)):
            if info is not record and info.filename not in writer.rows:
                start = data_offset(raw, info.header_offset)
                packed = Content([Extent(file, start, info.compress_size)])
                archive.add(_member_like(info), packed.blocks())
        replaced = {*writer.rows, record.filename}
        kept = [row for row in read_record(wheel, record) if row[0] not in replaced]
        text = io.StringIO()
        rows = [*writer.rows.values(), *kept, [record.filename, "", ""]]
        csv.writer(text, lineterminator="\n").writerows(rows)
        writer.add_text(record.filename, text.getvalue().encode())
        archive.close()


def _member_like(info: zipfile.ZipInfo) -> Member:
    return Member(
        info.filename,
        info.date_time,
        info.compress_type,
        info.file_size,
        info.external_attr,
        info.CRC,
    )

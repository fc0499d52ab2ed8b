"""Write a wheel: new members, members copied from another wheel, and the RECORD of them all."""

import base64
import csv
import hashlib
import io
import itertools
from collections.abc import Container, Iterator
from typing import IO

from .._progress import Progress
from . import deflate
from .content import Content
from .reading import WheelFile
from .zip import DEFLATED, EXECUTABLE_FILE, STORED, DateTime, MemberHeader, ZipWriter

FIXED_DATE = (2020, 2, 2, 0, 0, 0)  # As in Hatchling's reproducible builds.


def record_hash(digest: bytes) -> str:
    """A hash as RECORD writes it."""
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")


class WheelWriter:
    """Writes a wheel's members and its RECORD.

    With a `base` wheel, a member keeps the date and the mode of the member that it replaces.
    Without one, as for a model wheel, the bytes depend on neither the time nor the machine.
    """

    def __init__(
        self, output: IO[bytes], progress: Progress, base: WheelFile | None = None
    ) -> None:
        self._output = ZipWriter(output)
        self._progress = progress
        self._base = base
        # The build backend has applied SOURCE_DATE_EPOCH to the RECORD.
        self._date_time: DateTime = base.record.date_time if base else FIXED_DATE
        self._rows: dict[str, list[str]] = {}

    def add(self, name: str, content: Content, *, compress: bool, executable: bool = False) -> str:
        """Write a member, reading its content once. Returns its SHA-256."""
        member = self._member(name, DEFLATED if compress else STORED, content.size)
        # Windows has no executable bit, and a model wheel must be the same wherever it is built.
        if executable and self._base and name not in self._base.members:
            member.attributes = EXECUTABLE_FILE
        hasher = hashlib.sha256()

        def hashed(block: bytes) -> bytes:
            hasher.update(block)
            return block

        blocks = self._checksummed(member, deflate.threaded_map(hashed, content.blocks()))
        if compress:
            packed = deflate.deflated(blocks, is_portable=self._base is None)
            blocks = itertools.chain(packed, [deflate.END])
        self._output.add(member, blocks, align=not compress)
        self._note(member, hasher.digest())
        return hasher.hexdigest()

    def add_text(self, name: str, text: bytes) -> None:
        """Write a small member. A model wheel stores it, so its bytes do not depend on zlib."""
        member = self._member(name, DEFLATED if self._base else STORED, len(text))
        member.crc = deflate.crc32(text, 0)
        packed = [deflate.deflated_text(text), deflate.END] if self._base else [text]
        self._output.add(member, packed)
        self._note(member, hashlib.sha256(text).digest())

    def finish_with_base(self, dropped: Container[str], replaced: dict[str, bytes]) -> None:
        """Copy the base wheel's remaining members, with .dist-info last, and close the wheel.

        A member of `replaced` that the base does not have comes just before the RECORD.
        """
        assert self._base
        record = self._base.record.filename
        rows = {row[0]: row for row in self._base.record_rows()}
        metadata = record.removesuffix("RECORD")
        for info in sorted(self._base.infos, key=lambda info: info.filename.startswith(metadata)):
            name = info.filename
            if name in self._rows or name in self._base.record_files:
                continue
            if name in replaced:
                self.add_text(name, replaced[name])
            elif name not in dropped:
                member = MemberHeader(name, info.date_time, info.compress_type, info.file_size)
                member.attributes, member.system = info.external_attr, info.create_system
                member.crc = info.CRC
                self._output.add(member, self._base.packed_blocks(info))
                self._rows.update({name: rows[name]} if name in rows else {})
        for name in sorted(replaced.keys() - self._rows.keys()):
            self.add_text(name, replaced[name])
        self.finish(record)

    def finish(self, record: str) -> None:
        """Write the RECORD under this name, and close the wheel."""
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([*self._rows.values(), [record, "", ""]])
        self.add_text(record, text.getvalue().encode())
        self._output.close()

    def _member(self, name: str, method: int, size: int) -> MemberHeader:
        if self._base and (old := self._base.members.get(name)):
            info = old.info
            return MemberHeader(
                name, info.date_time, method, size, info.external_attr, info.create_system
            )
        return MemberHeader(name, self._date_time, method, size)

    def _note(self, member: MemberHeader, digest: bytes) -> None:
        self._rows[member.name] = [member.name, f"sha256={record_hash(digest)}", str(member.size)]

    def _checksummed(self, member: MemberHeader, blocks: Iterator[bytes]) -> Iterator[bytes]:
        for block in blocks:
            member.crc = deflate.crc32(block, member.crc)
            self._progress.advance(len(block))
            yield block

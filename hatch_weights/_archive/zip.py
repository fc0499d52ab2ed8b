"""A zip writer whose output PyPI, pip and uv all accept, with stored members page-aligned.

zipfile cannot use another compressor, copy a member without recompressing it, or keep an extra
field out of the central directory. PyPI refuses gaps, raw padding and data descriptors, so each
header is written first and completed afterwards.
"""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO

from .._config.alignment import LARGE_ALIGNMENT, LARGE_TENSOR, PAGE

STORED, DEFLATED = 0, 8

_LIMIT = 0xFFFF_FFFF  # From here a size or offset needs zip64.
_IN_ZIP64 = 0xFFFF_FFFF
_MOST_MEMBERS = 0xFFFF
_LONGEST_EXTRA = 0xFFFF
_PADDING_ID = 0xD935  # The extra field that Android's zipalign uses for the same purpose.
_SMALLEST_PADDING = 6
_UTF8 = 1 << 11
_UNIX = 3
REGULAR_FILE, EXECUTABLE_FILE = 0o100644 << 16, 0o100755 << 16
DateTime = tuple[int, int, int, int, int, int]


@dataclass
class MemberHeader:
    """The fields of one member's zip headers."""

    name: str
    date_time: DateTime
    method: int
    size: int
    attributes: int = REGULAR_FILE
    system: int = _UNIX  # The system that wrote it, which decides what `attributes` means.
    crc: int = 0  # May be set while the member is being written.
    packed_size: int = 0
    offset: int = 0

    def common_header(self, zip64: bool, packed_size: int, size: int) -> bytes:
        year, month, day, hour, minute, second = self.date_time
        return struct.pack(
            "<5H3IH",
            45 if zip64 else 20,
            0 if self.name.isascii() else _UTF8,
            self.method,
            hour << 11 | minute << 5 | second // 2,
            (year - 1980) << 9 | month << 5 | day,
            self.crc,
            packed_size,
            size,
            len(self.name.encode()),
        )


class ZipWriter:
    """Writes members that are compressed already, and then the central directory."""

    def __init__(self, output: IO[bytes]) -> None:
        self._output = output
        self._members: list[MemberHeader] = []

    def add(self, member: MemberHeader, packed: Iterable[bytes], *, align: bool = False) -> None:
        """Write a member. With `align`, its data starts on a page boundary."""
        member.offset = self._output.tell()
        # Deflate can grow its input a little, and the header's length cannot change afterwards.
        zip64 = member.size + (member.size // 8 if member.method != STORED else 0) >= _LIMIT
        padding = b""
        if align and member.size:
            start = member.offset + len(_local_header(member, zip64, b""))
            padding = _padding(start, member.size, _LONGEST_EXTRA - (20 if zip64 else 0))
        self._output.write(_local_header(member, zip64, padding))
        member.packed_size = sum(map(self._output.write, packed))
        end = self._output.tell()
        self._output.seek(member.offset)
        self._output.write(_local_header(member, zip64, padding))
        self._output.seek(end)
        self._members.append(member)

    def close(self) -> None:
        start = self._output.tell()
        self._output.writelines(map(_central_header, self._members))
        end, count = self._output.tell(), len(self._members)
        size = end - start
        if count >= _MOST_MEMBERS or end >= _LIMIT:
            fields = 44, 45, 45, 0, 0, count, count, size, start
            self._output.write(b"PK\6\6" + struct.pack("<Q2H2I4Q", *fields))
            self._output.write(b"PK\6\7" + struct.pack("<IQI", 0, end, 1))
        count = min(count, _MOST_MEMBERS)
        summary = struct.pack("<4H2IH", 0, 0, count, count, _clamp(size), _clamp(start), 0)
        self._output.write(b"PK\5\6" + summary)


def _clamp(value: int) -> int:
    return _IN_ZIP64 if value >= _LIMIT else value


def _zip64_field(values: list[int]) -> bytes:
    return struct.pack(f"<2H{len(values)}Q", 1, 8 * len(values), *values) if values else b""


def _local_header(member: MemberHeader, zip64: bool, padding: bytes) -> bytes:
    sizes = (_IN_ZIP64, _IN_ZIP64) if zip64 else (member.packed_size, member.size)
    extra = _zip64_field([member.size, member.packed_size] if zip64 else []) + padding
    fixed = member.common_header(zip64, *sizes) + struct.pack("<H", len(extra))
    return b"PK\3\4" + fixed + member.name.encode() + extra


def _central_header(member: MemberHeader) -> bytes:
    extra = _zip64_field(
        [v for v in (member.size, member.packed_size, member.offset) if v >= _LIMIT]
    )
    return (
        b"PK\1\2"
        + struct.pack("<2B", 45 if extra else 20, member.system)
        + member.common_header(bool(extra), _clamp(member.packed_size), _clamp(member.size))
        + struct.pack("<4H2I", len(extra), 0, 0, 0, member.attributes, _clamp(member.offset))
        + member.name.encode()
        + extra
    )


def _padding(start: int, size: int, room: int) -> bytes:
    """An extra field that moves a member's data from `start` to a page boundary."""
    for alignment in (LARGE_ALIGNMENT if size >= LARGE_TENSOR else PAGE, PAGE):
        length = -start % alignment
        if 0 < length < _SMALLEST_PADDING:
            length += alignment
        if length <= room:  # A few distances to 64 KiB do not fit in a field's 16-bit length.
            break
    return struct.pack("<3H", _PADDING_ID, length - 4, PAGE).ljust(length, b"\0") if length else b""

"""PyPI's rules for zip files, which make a streaming reader agree with the central directory."""

import base64
import hashlib
import struct
import zipfile


def extra_fields(extra):
    fields = {}
    while extra:
        kind, length = struct.unpack_from("<2H", extra)
        assert kind not in fields
        assert len(extra) >= 4 + length
        fields[kind], extra = extra[4 : 4 + length], extra[4 + length :]
    return fields


def check_strictly(path):
    """Assert that every byte is accounted for. Returns where each member's data begins."""
    starts = {}
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        infos = archive.infolist()
        for info in infos:
            assert file.tell() == info.header_offset, "a gap or an orphaned entry"
            magic, flags, method, crc, packed, size, name, extra = struct.unpack(
                "<4s2x2H4x3I2H", file.read(30)
            )
            assert (magic, method, crc) == (b"PK\3\4", info.compress_type, info.CRC)
            assert flags == info.flag_bits
            assert not flags & 8, "a data descriptor"
            assert file.read(name).decode() == info.filename
            assert info.filename.isprintable()
            assert info.filename not in starts
            if zip64 := extra_fields(file.read(extra)).get(1):
                assert packed == size == 0xFFFFFFFF
                size, packed = struct.unpack("<2Q", zip64)
            assert (packed, size) == (info.compress_size, info.file_size)
            assert extra_fields(info.extra).keys() <= {1}, "padding in the central directory"
            assert not info.comment
            starts[info.filename] = file.tell()
            file.seek(packed, 1)
        directory = file.tell()
        length = sum(46 + len(i.filename.encode()) + len(i.extra) for i in infos)
        file.seek(length, 1)
        tail = file.read()
    if tail.startswith(b"PK\6\6"):
        assert struct.unpack("<4xQ12x4Q8xQ4x", tail[:76]) == (
            44,
            len(infos),
            len(infos),
            length,
            directory,
            directory + length,
        )
        assert tail[76:80] == b"PK\5\6"
        assert len(tail) == 98, "trailing data"
    else:
        assert struct.unpack("<4s4x2H2IH", tail) == (
            b"PK\5\6",
            len(infos),
            len(infos),
            length,
            directory,
            0,
        )
    return starts


def write_wheel(path, files):
    """A wheel as another backend would write it: deflated, with modes, and with no loader."""
    info = "my_app-1.0.dist-info"
    files = {**files, f"{info}/METADATA": b"Metadata-Version: 2.1\nName: my-app\nVersion: 1.0\n"}
    rows = [f"{info}/RECORD,,"]
    for name, data in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        rows.append(f"{name},sha256={digest},{len(data)}")
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in {**files, f"{info}/RECORD": "\n".join(rows)}.items():
            member = zipfile.ZipInfo(name, (2024, 5, 6, 7, 8, 10))
            member.external_attr = (0o100755 if name.endswith((".so", "tool")) else 0o100640) << 16
            archive.writestr(member, data, zipfile.ZIP_DEFLATED)
    return path

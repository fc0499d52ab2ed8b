"""Files on disk: naming them, telling when they change, hashing and flushing them."""

import hashlib
import os
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

BLOCK = 1 << 20


class Stamp(NamedTuple):
    """What changes when a file is rewritten or replaced."""

    device: int
    inode: int
    size: int
    modified: int


def stamp_of(status: os.stat_result) -> Stamp:
    """The stamp of a file, from the result of `stat`."""
    return Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)


def below(folder: Path, name: str) -> Path:
    """The path of a manifest's name, also in a locale that cannot spell it."""
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        name = os.fsdecode(name.encode())
    return Path(os.path.normpath(folder / name)) if name.startswith("..") else folder / name


def sha256_of(stream: IO[bytes], copy: IO[bytes] | None = None) -> str:
    """The hash of the rest of a stream, which is also written to `copy` if that is given."""
    hasher = hashlib.sha256()
    while block := stream.read(BLOCK):
        hasher.update(block)
        if copy:
            copy.write(block)
    return hasher.hexdigest()


def flush(path: Path) -> None:
    """Reach the disk before a rename publishes the file, or a power cut could leave it hollow."""
    with path.open("r+b") as file:
        if sys.platform == "darwin":
            import fcntl

            # On macOS, fsync stops at the drive's own cache. Network file systems lack this call.
            with suppress(OSError):
                fcntl.fcntl(file, fcntl.F_FULLFSYNC)
        os.fsync(file.fileno())


def free_space(folder: Path) -> int:
    """The bytes that are free on this folder's file system."""
    import shutil  # It brings three compression libraries, which a warm start has no use for.

    return shutil.disk_usage(folder).free


def remove_folder(folder: Path, *, ignore_errors: bool = False) -> None:
    """Remove a folder with everything in it."""
    import shutil

    shutil.rmtree(folder, ignore_errors)


def is_in_memory(path: Path) -> bool:
    """Whether a path is on a file system that keeps its files in RAM. Only Linux can tell."""
    if sys.platform == "linux":
        with suppress(OSError):
            device = path.stat().st_dev
            number = b"%d:%d" % (os.major(device), os.minor(device))
            for mount in map(bytes.split, Path("/proc/self/mountinfo").read_bytes().splitlines()):
                if mount[2] == number:
                    return mount[mount.index(b"-") + 1] in (b"tmpfs", b"ramfs", b"devtmpfs")
    return False


def data_offset(archive: IO[bytes], header_offset: int) -> int:
    """Where a zip member's bytes begin. Only its local header knows how long that header is."""
    archive.seek(header_offset + 26)
    name_length, extra_length = struct.unpack("<HH", archive.read(4))
    return int(header_offset + 30 + name_length + extra_length)

"""Whether a wheel is safe to unpack, and has the bytes that its RECORD says."""

from __future__ import annotations

import hashlib
import re
import stat
from collections import Counter
from collections.abc import Iterator

from .._archive.reading import REBUILD, WheelFile
from .._archive.wheel import record_hash

_HASHES = {name for name in hashlib.algorithms_guaranteed if not name.startswith("shake")}


def unsafe_members(wheel: WheelFile) -> Iterator[str]:
    counts = Counter(info.filename for info in wheel.infos)
    for info in wheel.infos:
        name = info.orig_filename  # zipfile cuts `filename` at a NUL, and on Windows mends slashes.
        parts = name.removesuffix("/").split("/")
        if re.match(r"[/\\]|[A-Za-z]:", name):
            fault = "is an absolute path"
        elif {"", ".", ".."}.intersection(parts) or re.search(r"[\\\0]", name):
            fault = "climbs out of its folder or is not a plain path"
        elif counts[info.filename] > 1:
            fault = "is in the wheel twice"
        elif stat.S_ISLNK(info.external_attr >> 16):
            fault = "is a symbolic link"
        else:
            continue
        yield f"The member {name!r} {fault}, which is unsafe to install. {REBUILD}"


def record_problems(wheel: WheelFile) -> Iterator[str]:
    hashes = {row[0]: "".join(row[1:2]) for row in wheel.record_rows()}
    for member in sorted(hashes.keys() - wheel.members.keys()):
        if not member.endswith("/"):
            yield f"{member} is in RECORD but is missing from the wheel. {REBUILD}"
    for member in wheel.members:
        if member not in wheel.record_files:
            algorithm, _, expected = hashes.get(member, "").partition("=")
            if algorithm not in _HASHES:
                yield f"{member} has no hash in RECORD. {REBUILD}"
            elif record_hash(wheel.digest(member, algorithm)) != expected.rstrip("="):
                yield f"{member} does not match its hash in RECORD. {REBUILD}"

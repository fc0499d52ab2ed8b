"""Whether a wheel is safe to unpack, and has the bytes that its RECORD says."""

import re
import stat
from collections import Counter
from collections.abc import Iterator

from .._archive.reading import REBUILD, WheelFile
from .._archive.wheel import record_hash

# The wheel format asks for SHA-256 or better.
_STRONG_HASHES = {
    *("sha256", "sha384", "sha512", "sha3_256", "sha3_384", "sha3_512", "blake2b", "blake2s")
}


def unsafe_members(wheel: WheelFile) -> Iterator[str]:
    """Find members that an installer could write outside their place, or twice."""
    counts = Counter(info.filename for info in wheel.infos)
    for info in wheel.infos:
        name = info.orig_filename  # `filename` is cleaned of NULs and backslashes.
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
    """Check every member against its hash and size in RECORD."""
    listed = set()
    for row in wheel.record_rows():
        member, hash_text, size = [*row, "", ""][:3]
        listed.add(member)
        if member.endswith("/") or member in wheel.record_files:
            continue
        if member not in wheel.members:
            yield f"{member} is in RECORD but is missing from the wheel. {REBUILD}"
        elif fault := _row_fault(wheel, member, hash_text, size.strip()):
            yield f"{member} {fault}. {REBUILD}"
    for member in sorted(wheel.members.keys() - listed - wheel.record_files):
        yield f"{member} has no hash in RECORD. {REBUILD}"


def _row_fault(wheel: WheelFile, member: str, hash_text: str, size: str) -> str | None:
    algorithm, _, expected = hash_text.partition("=")
    if not expected:
        return "has no hash in RECORD"
    if algorithm not in _STRONG_HASHES:
        return f"has a weak or unknown hash in RECORD, {algorithm[:20]!r}, and needs sha256"
    if record_hash(wheel.digest(member, algorithm)) != expected.rstrip("="):
        return "does not match its hash in RECORD"
    actual = wheel.members[member].size
    if size not in ("", str(actual)):  # The size is optional.
        return f"has {actual} bytes, and its size in RECORD is {size[:20]!r}"
    return None

"""Whether a wheel is safe to unpack, and has the bytes that its RECORD says."""

from __future__ import annotations

import re
import stat
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints, is_typeddict

from .._archive import sbom
from .._archive.reading import REBUILD, WheelFile
from .._archive.wheel import record_hash
from ..runtime._shared import manifest
from ..runtime._shared.units import format_size

# The wheel format asks for SHA-256 or better.
_STRONG_HASHES = {
    *("sha256", "sha384", "sha512", "sha3_256", "sha3_384", "sha3_512", "blake2b", "blake2s")
}
# These files are read into memory whole, and a small wheel can unpack to any size.
_LARGEST_METADATA = 16 << 20
_LARGEST_MANIFEST = 128 << 20
_RECORD_SLACK = 1 << 20
_LONGEST_ROW = 200  # Of RECORD, not counting the member's name.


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


def oversized_members(wheel: WheelFile) -> Iterator[str]:
    """Find a RECORD, a METADATA, a manifest or an SBOM that is too large to read."""
    rows = sum(2 * len(info.filename.encode()) + _LONGEST_ROW for info in wheel.infos)
    limits = {
        ".dist-info/RECORD": _RECORD_SLACK + rows,
        ".dist-info/METADATA": _LARGEST_METADATA,
        f"_weights/{manifest.NAME}": _LARGEST_MANIFEST,
        f".dist-info/{sbom.PATH}": _LARGEST_MANIFEST,
    }
    for name, member in wheel.members.items():
        for ending, limit in limits.items():
            # A vendored project's own .dist-info lies deeper, and is never read.
            is_nested = ".dist-info/" in ending and name.count("/") > ending.count("/")
            if name.endswith(ending) and not is_nested and member.size > limit:
                yield (
                    f"{name} is too large: {format_size(member.size)}, over the limit of "
                    f"{format_size(limit)}. Find what fills it, and build the wheel again."
                )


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


def mistyped_key(record: Any, kind: type) -> str | None:
    """The first key of a JSON object whose value lacks the type that the TypedDict `kind` gives."""
    hints = _type_hints(kind).items()
    return next(
        (key for key, hint in hints if key not in record or not _has_type(record[key], hint)), None
    )


_type_hints = cache(get_type_hints)


def _has_type(value: object, hint: Any) -> bool:
    origin, arguments = get_origin(hint), get_args(hint)
    if is_typeddict(hint):
        return isinstance(value, dict) and not mistyped_key(value, hint)
    if origin is dict:
        return isinstance(value, dict) and all(_has_type(v, arguments[1]) for v in value.values())
    if origin is list:
        return isinstance(value, list) and all(_has_type(item, arguments[0]) for item in value)
    if origin is tuple or hint is manifest.TensorEntry:  # JSON has these as lists.
        hints = arguments or _type_hints(hint).values()
        return (
            isinstance(value, list)
            and len(value) == len(hints)
            and all(map(_has_type, value, hints))
        )
    if arguments:  # A union.
        return any(_has_type(value, each) for each in arguments)
    return isinstance(value, hint)

"""Find what in a package will stop working when one of its models is converted in place.

The converted graph has other bytes, and needs the data file beside it. That breaks a stored hash
of the graph, code that reads or copies the graph alone, and `onnx.load` where the installer makes
hard links. The search reads the code and never runs it, so it can miss a use or see one too many.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .._archive.content import Blob, Content, read_all
from .._convert import formats
from .model_reads import find_reads

_LARGEST_TEXT = 4 << 20
_HEX_DIGITS = re.compile(r"[0-9a-fA-F]{16,}")
_USUAL_HASHES = ("md5", "sha1", "sha256", "sha384", "sha512")
_RARE_HASHES = ("sha224", "sha3_256", "sha3_512", "blake2b", "blake2s")
_ADVICE = {
    "bytes": (
        "this reads a model as bytes. A converted model, such as {graph}, has a data file that "
        "onnxruntime cannot find from bytes. Pass the model's path, or use `load(NAME).session()`."
    ),
    "hash": (
        "this reads {graph} as bytes, perhaps to hash it. Converting it changes those bytes, and "
        "moves its weights to a data file. Use `load(NAME).verify()`, or pass the model's path."
    ),
    "copy": (
        "this copies {graph}, which needs its data file beside it once it is converted. Open it "
        "where it is installed, or copy `load(NAME).folder()`."
    ),
    "onnx.load": (
        "this calls `onnx.load`. A converted model, such as {graph}, has a data file that onnx "
        "refuses once uv has installed it as a hard link. Pass `load_external_data=False` if the "
        "weights are not needed, or read them from `load(NAME).tensors`."
    ),
}
_WAYS_PAST = (
    "To ship the model unchanged, give it `externalize: never` and a `reason` in models.yaml. If "
    "this is a false alarm, give it `ignore-uses: true`, or run `repair` with --ignore-uses."
)


class ConvertedFile(NamedTuple):
    """A graph or a data file before and after a conversion in place."""

    before: Blob
    after: Content | None  # None for a data file whose tensors have moved to another.
    is_graph: bool


def broken_uses(converted: Mapping[str, ConvertedFile], members: Mapping[str, Blob]) -> list[str]:
    """Search the other `members` of a wheel for uses that the conversion of some will break."""
    texts = dict(_texts(members))
    modules = {name: text for name, text in texts.items() if name.endswith(".py")}
    stored = _stored_hashes(texts)

    problems, has_stored_hash = [], set()
    for algorithm in _algorithms_for(stored, modules):
        for member, file in converted.items():
            old = Content.of(file.before).hexdigest(algorithm)
            new = file.after.hexdigest(algorithm) if file.after else None
            stale = _places_of(old, stored)
            if stale or (new and _places_of(new, stored)):
                has_stored_hash.add(member)
            fix = f"Change it to {new}" if new else "Remove it, since that file is gone"
            problems += [
                f"{place}: this is the {algorithm} hash that {member} had before it was converted, "
                f"so a check against it will fail. {fix}, or use `load(NAME).verify()` instead."
                for place in stale
                if new != old
            ]
    if any(re.search(rb"\b(st_size|getsize)\b", code) for code in modules.values()):
        problems += _stored_sizes(converted, texts)

    graphs = [name for name, file in converted.items() if file.is_graph]
    for read in find_reads(modules, graphs, list(members)):
        # Hashing a model goes on working once the stored hash has been changed.
        if not (read.kind == "hash" and read.graph in has_stored_hash):
            advice = _ADVICE[read.kind].format(graph=read.graph)
            problems.append(f"{read.module}:{read.line}: {advice}")
    return [*problems, _WAYS_PAST] if problems else []


def _texts(members: Mapping[str, Blob]) -> Iterator[tuple[str, bytes]]:
    """The text files that a program may read, which documentation is not."""
    for name, blob in members.items():
        if ".dist-info/" in name or name.endswith((".md", ".rst")) or blob.size > _LARGEST_TEXT:
            continue
        if "\0" not in _decoded(formats.head_of(blob)):
            yield name, read_all(blob)


def _decoded(raw: bytes) -> str:
    return raw.decode(json.detect_encoding(raw), "replace")


def _stored_hashes(texts: Mapping[str, bytes]) -> dict[str, list[str]]:
    """Each run of hexadecimal digits outside comment lines, with the places where it stands."""
    found: dict[str, list[str]] = {}
    for name, text in texts.items():
        for number, line in enumerate(_decoded(text).split("\n"), 1):
            for digits in () if line.lstrip().startswith("#") else _HEX_DIGITS.findall(line):
                found.setdefault(digits.lower(), []).append(f"{name}:{number}")
    return found


def _places_of(digest: str, stored: Mapping[str, list[str]]) -> list[str]:
    """Where a hash is stored, whole or cut short."""
    return [place for end in range(len(digest) + 1) for place in stored.get(digest[:end], ())]


def _stored_sizes(
    converted: Mapping[str, ConvertedFile], texts: Mapping[str, bytes]
) -> Iterator[str]:
    """Find the size that a file had before. A round number may well mean something else."""
    for member, (before, after, _) in converted.items():
        if before.size % 1000 and before.size % 1024 and before.size != (after and after.size):
            number = re.compile(rf"(?<![\w.])({before.size}|{before.size:_})(?![\w.])".encode())
            for name in (name for name, text in texts.items() if number.search(text)):
                yield (
                    f"{name} has the size that {member} had before it was converted, so a check "
                    "against it will fail. Use `load(NAME).verify()` instead."
                )


def _algorithms_for(stored: Mapping[str, object], modules: Mapping[str, bytes]) -> list[str]:
    """The algorithms that may have made the stored hashes. Each costs a pass over the models."""
    named = [n for n in _RARE_HASHES if any(n.encode() in text for text in modules.values())]
    # Digits of any length may be the start of a SHA-256, which has 32 bytes.
    sizes = {size for digits in stored for size in (len(digits) / 2, 32)}
    hashers = {n: hashlib.new(n, usedforsecurity=False) for n in (*_USUAL_HASHES, *named)}
    return [name for name, hasher in hashers.items() if hasher.digest_size in sizes]

"""Warn of what in a package will stop working when one of its models is converted in place.

The converted graph has other bytes, and needs the data file beside it. That breaks a stored hash
of the graph, code that reads the graph as bytes, and `onnx.load` where the installer makes hard
links. The search reads the code and never runs it, so it can miss a use.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from .._content import Blob, Content, read_all
from .._convert import formats
from .model_reads import find_reads

_LARGEST_TEXT = 4 << 20
_HEX_DIGITS = re.compile(rb"[0-9a-fA-F]{32,}")
_ALGORITHMS = {32: "md5", 40: "sha1", 64: "sha256", 96: "sha384", 128: "sha512"}  # By length.
_KEEP_INLINE = (
    "To ship the model unchanged, give it `externalize: never` and a `reason` in models.yaml."
)
_ADVICE = {
    "bytes": (
        "this reads a model as bytes. A converted model, such as {graph}, has a data file that "
        "onnxruntime cannot find from bytes. Pass the model's path, or use `load(NAME).session()`."
    ),
    "onnx.load": (
        "this calls `onnx.load`. A converted model, such as {graph}, has a data file that onnx "
        "refuses once uv has installed it as a hard link. Pass `load_external_data=False` if the "
        "weights are not needed, or install with `--link-mode=copy`."
    ),
}


class ConvertedFile(NamedTuple):
    """A graph or a data file before and after a conversion in place."""

    before: Blob
    after: Content | None  # None for a data file whose tensors have moved to another.
    is_graph: bool


def broken_uses(
    converted: Mapping[str, ConvertedFile], members: Mapping[str, Blob]
) -> Iterator[str]:
    """Search the other `members` of a wheel for uses that the conversion of some will break."""
    if not converted:
        return

    @cache
    def old_hashes(algorithm: str) -> dict[str, str]:
        return {Content.of(c.before).hexdigest(algorithm): name for name, c in converted.items()}

    modules = {}
    for name, text in _texts(members):
        if name.endswith(".py"):
            modules[name] = text
        for line, old in _hashes_in(text):
            algorithm = _ALGORITHMS[len(old)]
            if (member := old_hashes(algorithm).get(old)) is None:
                continue
            after = converted[member].after
            if (new := after and after.hexdigest(algorithm)) != old:
                fix = f"Change it to {new}" if new else "Remove it, since that file is gone"
                yield (
                    f"{name}:{line}: this is the {algorithm} hash that {member} had before it was "
                    f"converted, so a check against it will fail. {fix}, or use "
                    f"`load(NAME).verify()` instead. {_KEEP_INLINE}"
                )
    graphs = {posixpath.basename(name): name for name, c in converted.items() if c.is_graph}
    for read in find_reads(modules, list(graphs)):
        advice = _ADVICE[read.kind].format(graph=graphs[read.file_name])
        yield f"{read.module}:{read.line}: {advice} {_KEEP_INLINE}"


def _hashes_in(text: bytes) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.splitlines(), 1):
        for digits in _HEX_DIGITS.findall(line):
            if len(digits) in _ALGORITHMS:
                yield number, digits.decode().lower()


def _texts(members: Mapping[str, Blob]) -> Iterator[tuple[str, bytes]]:
    for name, blob in members.items():
        is_candidate = ".dist-info/" not in name and blob.size <= _LARGEST_TEXT
        if is_candidate and b"\0" not in formats.head_of(blob):
            yield name, read_all(blob)

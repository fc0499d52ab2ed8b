"""Warn of what in a package will stop working when one of its models is converted in place.

The converted graph has other bytes, and needs the data file beside it. That breaks a stored hash
of the graph, code that reads the graph as bytes, and `onnx.load` where the installer makes hard
links. The search reads the code and never runs it, so it can miss a use.
"""

from __future__ import annotations

import hashlib
import posixpath
import re
from collections.abc import Iterator, Mapping
from functools import cache

from .._content import Blob, Content, read_all
from .._convert import formats
from .model_reads import find_reads

_LARGEST_TEXT = 4 << 20
_HASH = re.compile(
    rb"(?<![0-9a-fA-F])(?:[0-9a-fA-F]{64}|[0-9a-fA-F]{40}|[0-9a-fA-F]{32})(?![0-9a-fA-F])"
)
_ALGORITHMS = {64: "sha256", 40: "sha1", 32: "md5"}  # By the number of digits.
_KEEP_INLINE = "To keep the model as it is, give it `externalize: never` and a `reason`."
_ADVICE = {
    "bytes": (
        "this reads a model as bytes, and onnxruntime then cannot find the data file that {graph} "
        "now has. Pass the model's path instead, or use `load(NAME).session()`."
    ),
    "onnx.load": (
        "`onnx.load` refuses a data file that has several hard links, as uv installs the one that "
        "{graph} now has. Pass `load_external_data=False` if the weights are not needed, or "
        "install with `--link-mode=copy`."
    ),
}


def broken_uses(
    converted: Mapping[str, tuple[Blob, Content]], members: Mapping[str, Blob]
) -> Iterator[str]:
    """Search `members` for uses of the `converted` ones, each given before and after."""
    if not converted:
        return
    modules = {}
    digests = cache(
        lambda algorithm: {
            _digest(Content.of(old), algorithm): n for n, (old, _) in converted.items()
        }
    )
    for name, text in _texts(members):
        if name.endswith(".py"):
            modules[name] = text
        for number, line in enumerate(text.splitlines(), 1) if _HASH.search(text) else ():
            for found in _HASH.findall(line):
                algorithm = _ALGORITHMS[len(found)]
                member = digests(algorithm).get(old := found.decode().lower())
                if member and (new := _digest(converted[member][1], algorithm)) != old:
                    yield (
                        f"{name}:{number}: this is the {algorithm} hash that {member} had before "
                        "it was converted, so a check against it will fail. Change it to "
                        f"{new}, or use `load(NAME).verify()` instead. {_KEEP_INLINE}"
                    )
    by_file_name = {posixpath.basename(member): member for member in converted}
    for read in find_reads(modules, list(by_file_name)):
        advice = _ADVICE[read.kind].format(graph=by_file_name[read.file_name])
        yield f"{read.module}:{read.line}: {advice} {_KEEP_INLINE}"


def _texts(members: Mapping[str, Blob]) -> Iterator[tuple[str, bytes]]:
    for name, blob in members.items():
        is_candidate = ".dist-info/" not in name and blob.size <= _LARGEST_TEXT
        if is_candidate and b"\0" not in formats.head_of(blob):
            yield name, read_all(blob)


def _digest(content: Content, algorithm: str) -> str:
    hasher = hashlib.new(algorithm, usedforsecurity=False)
    for block in content.blocks():
        hasher.update(block)
    return hasher.hexdigest()

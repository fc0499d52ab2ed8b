"""The format of manifest.json. Every later release must go on reading every earlier format."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import IO, NamedTuple, TypedDict

from .errors import WeightsError

NAME = "manifest.json"
FORMAT = 1


class FileEntry(TypedDict):
    size: int
    sha256: str


class TensorEntry(NamedTuple):
    name: str
    data_type: int  # TensorProto.DataType
    shape: list[int]
    file: int  # 0 is the graph, and the data files follow.
    offset: int
    size: int


class Origin(TypedDict):
    source: str
    sha256: str | None


class ModelEntry(TypedDict):
    graph: str
    data: list[str]
    files: dict[str, FileEntry]  # Everything in the model's folder.
    origin: Origin
    license: str | None
    externalize: str
    reason: str | None
    free_dimensions: list[tuple[str, str]]
    tensors: list[TensorEntry]


class Manifest(TypedDict):
    format: int
    threshold: int
    alignment: int
    models: dict[str, ModelEntry]


def encode(manifest: Manifest) -> bytes:
    return json.dumps(manifest, separators=(",", ":")).encode() + b"\n"


def decode(text: bytes, where: str, fix: str) -> Manifest:
    try:
        manifest: Manifest = json.loads(text)
        if manifest["format"] > FORMAT:
            raise WeightsError(
                f"{where} has format {manifest['format']}, and this release reads up to "
                f"{FORMAT}. Upgrade hatch-weights."
            )
        _require(manifest, Manifest)
        for model in manifest["models"].values():
            _require(model, ModelEntry)
            for name in (model["graph"], *model["data"], *model["files"]):
                _require(model["files"][name], FileEntry)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise WeightsError(f"{where} is damaged ({error!r}). {fix}") from None
    return manifest


def _require(entry: Mapping[str, object], kind: type) -> None:
    if missing := kind.__annotations__.keys() - entry.keys():
        raise KeyError(min(missing))


def sha256_of(stream: IO[bytes], copy: IO[bytes] | None = None) -> str:
    hasher = hashlib.sha256()
    while block := stream.read(1 << 20):
        hasher.update(block)
        if copy:
            copy.write(block)
    return hasher.hexdigest()


def fingerprint(*facts: object) -> str:
    """A short, stable name for some JSON values."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def fingerprint_of(model: ModelEntry, names: Iterable[str]) -> str:
    return fingerprint({name: model["files"][name]["sha256"] for name in names})

"""Turn the sources of one model into verified files, and note which of them are local."""

from __future__ import annotations

import glob
import posixpath
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from .. import _paths
from .._build.staleness import matches
from .._config import values
from .._config.model import ModelConfig, Source
from .._content import SourceFile
from .._convert import formats
from .._convert.external import beside
from ..runtime._shared.disk import sha256_of
from ..runtime._shared.errors import WeightsError
from . import downloads, hub


@dataclass(frozen=True)
class Fetched:
    file: SourceFile
    sha256: str | None  # Known if it was given or the file is remote.
    local: str | None  # Its path from the project's root, if it is not remote.


class Fetcher:
    def __init__(self, tree: _paths.ProjectFolder, folder: str, model: ModelConfig) -> None:
        self._tree = tree
        self._folder = folder  # Of models.yaml.
        self._model = model
        self.data: dict[str, Fetched] = {}  # By location.
        self.unpinned: dict[str, str] = {}  # The hashes of data that nothing vouches for.
        self.patterns: dict[str, list[str]] = {}

    def one(self, source: Source) -> Fetched:
        if source.kind == "path":
            path = _paths.join(self._folder, source.address)
            return _verified(SourceFile.at(self._tree.locate(path), path), source.sha256, path)
        fetched = _remote(source)
        if not source.sha256 and not _is_pinned(source):
            _refuse_pages(fetched.file)
            raise WeightsError(
                f"{source.public} needs a sha256. If you trust what was just downloaded, add:\n"
                f"    sha256: {fetched.sha256}"
            )
        return fetched

    def data_file(self, graph: Fetched, location: str) -> SourceFile:
        """Fetch one of the model's external data files, from beside its graph."""
        source = self._model.source
        expected = self._model.data_sha256.get(location)
        if graph.local is not None:
            path = _paths.join(posixpath.dirname(graph.local), location)
            fetched = _verified(beside(graph.file)(location), expected, path)
        else:
            data = replace(source, address=_sibling(source, location))
            listed = (file.sha256 for file in self._model.files if file.public == data.public)
            data = replace(data, sha256=expected or next(listed, None))
            fetched = _remote(data, remember_as=f"{graph.sha256} {data.public}")
            if not data.sha256 and not _is_pinned(data):
                self.unpinned[location] = str(fetched.sha256)
        self.data[location] = fetched
        return fetched.file

    def companions(self, source: Source) -> list[tuple[str, Fetched]]:
        """The files that an item of `files` stands for, each with its name in the wheel."""
        if source.kind != "path":
            name = (
                unquote(urlsplit(source.address).path) if source.kind == "url" else source.address
            )
            return [(source.name or posixpath.basename(name), self.one(source))]
        path = _paths.join(self._folder, source.address)
        actual = self._tree.locate(path)
        if actual.is_dir():
            base, pattern, prefix = path, "**", source.name or posixpath.basename(path)
        elif glob.has_magic(source.address) and not actual.exists():
            base, pattern = self._split_glob(path)
            prefix = source.name or ""
        else:
            return [(source.name or posixpath.basename(path), self.one(source))]
        if source.sha256:
            raise WeightsError(f"{path} is not one file, so it cannot have a sha256. Remove it.")
        folder = self._tree.locate(base)
        whole = f"{glob.escape(str(folder))}/{pattern}"
        self.patterns[whole] = matches(whole)
        if not self.patterns[whole]:
            raise WeightsError(f"{path} matches no files. Correct the path, or remove it.")
        names = (Path(found).relative_to(folder).as_posix() for found in self.patterns[whole])
        return [
            (posixpath.normpath(posixpath.join(prefix, name)), self._local(_paths.join(base, name)))
            for name in sorted(names)
        ]

    def _local(self, path: str) -> Fetched:
        return Fetched(SourceFile.at(self._tree.locate(path), path), None, path)

    def _split_glob(self, path: str) -> tuple[str, str]:
        base = posixpath.dirname(path)
        while glob.has_magic(base) and not self._tree.locate(base).is_dir():
            base = posixpath.dirname(base)
        return base or ".", path[len(base) :].lstrip("/")


def _is_pinned(source: Source) -> bool:
    return source.kind == "hf" and values.hub_file(source.address).is_pinned


def _sibling(source: Source, location: str) -> str:
    if source.kind == "hf":
        return f"{posixpath.dirname(source.address)}/{location}"
    parts = urlsplit(source.address)
    folder = parts.path.rpartition("/")[0]
    return parts._replace(path=f"{folder}/{quote(location, errors='surrogateescape')}").geturl()


def _remote(source: Source, remember_as: str | None = None) -> Fetched:
    if source.kind == "hf":
        path, digest = hub.fetch(values.hub_file(source.address), source.address, source.sha256)
    else:
        path, digest = downloads.fetch(source.address, source.sha256, remember_as=remember_as)
    file = SourceFile.at(path, source.public)
    _require_hash(file, source.sha256, digest)
    return Fetched(file, digest, None)


def _verified(file: SourceFile, expected: str | None, local: str) -> Fetched:
    if expected:
        with file.open() as stream:
            _require_hash(file, expected, sha256_of(stream))
    return Fetched(file, expected, local)


def _require_hash(file: SourceFile, expected: str | None, actual: str) -> None:
    if expected not in (None, actual):
        _refuse_pages(file)
        raise WeightsError(
            f"{file.name} does not match its sha256, {expected}. If it was meant to change, use:\n"
            f"    sha256: {actual}"
        )


def _refuse_pages(file: SourceFile) -> None:
    """Before offering a hash to paste, make sure that it is not the hash of a stand-in."""
    head = formats.head_of(file)
    is_model = ".onnx" in file.name.rpartition("/")[2]
    if verdict := formats.lfs_pointer(head) or (is_model and formats.web_page(head)):
        raise WeightsError(f"{file.name} {verdict}")

"""Turn the addresses of one model into verified files, and note which of them are local."""

import glob
import json
import posixpath
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from urllib.parse import quote, unquote, urlsplit

from .._archive.content import SourceFile, read_all
from .._config import paths, values
from .._config.model import ModelConfig, Source
from .._convert import formats
from .._convert.external import beside
from .._convert.scan import require_whole
from .._editable.matching import Search
from ..runtime._shared.errors import WeightsError
from . import downloads, hub

_MARKUP = (".htm", ".html", ".md", ".svg", ".xhtml", ".xml")


@dataclass(frozen=True)
class Fetched:
    """A source's file on this machine, and where it came from."""

    file: SourceFile
    sha256: str | None  # Known if it was given or the file is remote.
    local: str | None  # Its path from the project's root, if it is not remote.
    remote: Source | None = None


class Fetcher:
    """Fetches the files of one model, and checks each against its hash in models.yaml."""

    def __init__(self, project: paths.ProjectFolder, folder: str, model: ModelConfig) -> None:
        self._project = project
        self._folder = folder  # Of models.yaml.
        self._model = model
        self._mismatches: list[tuple[Fetched, str]] = []
        self.unpinned: dict[str, str] = {}  # The hashes of remote data files that have no pin.
        self.searches: list[Search] = []  # An editable install repeats these.

    def path_of(self, address: str) -> str:
        """A local address as a path from the project's root."""
        return paths.join(self._folder, address)

    def single_file(self, source: Source, *, is_graph: bool = False) -> Fetched:
        """Fetch a source that is a single file. A remote one must have a sha256 or a commit."""
        if source.kind == "path":
            fetched = self.local(self.path_of(source.address), is_hashed=bool(source.sha256))
        else:
            fetched = _download(source)
        needs_no_hash = source.kind == "path" or _is_pinned(source)
        if fetched.sha256 == source.sha256 or (needs_no_hash and not source.sha256):
            return fetched
        _require_real_file(fetched.file, is_graph=is_graph)
        if source.sha256:
            raise _mismatch_error(fetched, source.sha256)
        needed = "a sha256 or a commit" if source.kind == "hf" else "a sha256"
        raise WeightsError(
            f"{source.public} needs {needed}. Run `hatch-weights pin`. Or, if you trust what "
            f"was just downloaded, add:\n    sha256: {fetched.sha256}"
        )

    def local(self, path: str, *, is_hashed: bool = False) -> Fetched:
        """The file at a path from the project's root."""
        file = SourceFile.at(self._project.locate(path), path)
        return Fetched(file, file.sha256() if is_hashed else None, path)

    @contextmanager
    def scanning(self) -> Iterator[None]:
        """Use this around the scan of a graph, which fetches the graph's data files.

        A new hash is suggested only after the scan has shown that those files are complete.
        """
        self._mismatches = []
        yield
        if self._mismatches:
            raise _mismatch_error(*self._mismatches[0])

    def data_file(self, graph: Fetched, location: str, name: str) -> Fetched:
        """Fetch a data file from beside its graph. `name` is its key in `data-sha256`."""
        expected = self._model.data_sha256.get(name)
        if graph.remote is None:
            file = beside(graph.file)(location)
            path = paths.join(posixpath.dirname(str(graph.local)), location)
            fetched = Fetched(file, file.sha256() if expected else None, path)
        else:
            data = replace(graph.remote, address=_sibling(graph.remote, location))
            listed = (file.sha256 for file in self._model.files if file.public == data.public)
            expected = expected or next(listed, None)
            fetched = _download(replace(data, sha256=expected))
            if not expected and not _is_pinned(data):
                self.unpinned[name] = str(fetched.sha256)
        is_trusted = fetched.sha256 == expected if expected else name not in self.unpinned
        if not is_trusted and (problem := formats.web_page_problem(formats.head_of(fetched.file))):
            raise WeightsError(f"{fetched.file.name} {problem}")
        if expected not in (None, fetched.sha256):
            self._mismatches.append((fetched, str(expected)))
        return fetched

    def companions(self, source: Source) -> list[tuple[str, Fetched]]:
        """The files that an item of `files` names or matches, each with its name in the wheel."""
        if source.kind == "hf" and values.hub_address(source.address).is_folder:
            raise WeightsError(
                f"{source.address} is a folder. List its files, or make it the source."
            )
        if source.kind != "path":
            return [(source.name or file_name_of(source), self.single_file(source))]
        path = self.path_of(source.address)
        actual = self._project.locate(path)
        if actual.is_dir():
            base, pattern, prefix = path, "**", source.name or posixpath.basename(path)
        elif glob.has_magic(source.address) and not actual.exists():
            base, pattern = self._split_glob(path)
            prefix = source.name or ""
        else:
            return [(source.name or posixpath.basename(path), self.single_file(source))]
        if source.sha256:
            raise WeightsError(f"{path} is not one file, so it cannot have a sha256. Remove it.")
        if not (names := self.match(base, pattern, prefix)):
            raise WeightsError(f"{path} matches no files. Correct the path, or remove it.")
        return [
            (posixpath.normpath(posixpath.join(prefix, name)), self.local(paths.join(base, name)))
            for name in names
        ]

    def match(self, base: str, pattern: str, prefix: str | None = None) -> list[str]:
        """The names below a local folder that a glob matches."""
        search = Search(str(self._project.locate(base).absolute()), pattern, prefix)
        self.searches.append(search)
        return search.run()

    def _split_glob(self, path: str) -> tuple[str, str]:
        base = posixpath.dirname(path)
        while glob.has_magic(base) and not self._project.locate(base).is_dir():
            base = posixpath.dirname(base)
        return base or ".", path[len(base) :].lstrip("/")


def download_and_hash(source: Source, *, is_graph: bool) -> str:
    """The SHA-256 of what a remote source gives now, whatever hash models.yaml has for it."""
    fetched = _download(replace(source, sha256=None))
    _require_real_file(fetched.file, is_graph=is_graph)
    return str(fetched.sha256)


def file_name_of(source: Source) -> str:
    """The last part of a source's address."""
    path = unquote(urlsplit(source.public).path) if source.kind == "url" else source.address
    return posixpath.basename(path)


def _is_pinned(source: Source) -> bool:
    return source.kind == "hf" and values.hub_address(source.address).is_pinned


def _sibling(source: Source, location: str) -> str:
    if source.kind == "hf":
        return f"{posixpath.dirname(source.address)}/{location}"
    parts = urlsplit(source.address)
    folder = parts.path.rpartition("/")[0]
    return parts._replace(path=f"{folder}/{quote(location, errors='surrogateescape')}").geturl()


def _download(source: Source) -> Fetched:
    """Download a source. The caller checks that the file has the source's hash."""
    fetch = hub.fetch if source.kind == "hf" else downloads.fetch
    path, digest = fetch(source.address, source.sha256)
    return Fetched(SourceFile.at(path, source.public), digest, None, source)


def _mismatch_error(fetched: Fetched, expected: str) -> WeightsError:
    return WeightsError(
        f"{fetched.file.name} does not match its sha256, {expected}. If it was meant to change, "
        f"use:\n    sha256: {fetched.sha256}"
    )


def _require_real_file(file: SourceFile, *, is_graph: bool) -> None:
    """Before a hash is offered, refuse a Git LFS pointer, a login page or a truncated file."""
    head = formats.head_of(file)
    suffix = posixpath.splitext(file.name.partition("?")[0])[1].lower()
    if problem := formats.lfs_pointer_problem(head) or (
        suffix not in _MARKUP and formats.web_page_problem(head)
    ):
        raise WeightsError(f"{file.name} {problem}")
    if is_graph or suffix == ".onnx":
        require_whole(file)
    elif (suffix == ".json" and not _is_json(file)) or (
        head.startswith(b"PK\3\4") and not zipfile.is_zipfile(file.path)
    ):
        raise WeightsError(
            f"{file.name} seems to be cut short or damaged. Download it again. If the file is "
            "correct, get its hash with `sha256sum` and add it to models.yaml yourself."
        )


def _is_json(file: SourceFile) -> bool:
    try:
        json.loads(read_all(file))
    except ValueError:
        return False
    return True

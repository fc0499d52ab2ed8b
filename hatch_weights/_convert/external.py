"""Find and check the data files that a source model refers to."""

import posixpath
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from .._archive.content import Blob, Extent, SourceFile
from ..runtime._shared.errors import WeightsError
from . import formats
from .structure import Reference

# Takes a location, already normalized and known to stay inside the model's folder.
DataFinder = Callable[[str], Blob]


def beside(model: SourceFile) -> Callable[[str], SourceFile]:
    """Return a function that finds data files beside a model, or beside its link's target."""

    def find(location: str) -> SourceFile:
        path = model.path.parent / location
        beside_target = model.path.resolve().parent / location
        if not path.exists() and beside_target.exists():
            path = beside_target
        return SourceFile.at(path, str(Path(model.name).parent / location))

    return find


class DataFiles:
    """The data files of one graph, each opened and checked when a tensor first names it."""

    def __init__(self, model: str, find: DataFinder) -> None:
        self._model = model
        self._find = find
        self.found: dict[str, Blob] = {}

    def resolve(
        self, tensor: str, entries: Mapping[str, str], size: int | None
    ) -> tuple[Reference, Extent]:
        """Check a tensor's `external_data`. `size` is what its shape and type call for."""
        where = f"{self._model}: tensor {tensor!r}"
        location = _location(where, entries.get("location", ""))
        offset = _number(where, entries, "offset")
        length = _number(where, entries, "length")  # As in onnxruntime, 0 means not given.
        if size is not None and length not in (0, size):
            raise WeightsError(
                f"{where} has a length of {length:,} bytes, but its shape and type need "
                f"{size:,}. Export the model again."
            )
        blob = self._open(where, location)
        if size is None:
            size = length or max(blob.size - offset, 0)
        if offset + size > blob.size:
            # Test for a web page only now: a valid data file may begin with bytes like HTML.
            self._refuse(blob, formats.web_page_problem(formats.head_of(blob)))
            raise WeightsError(
                f"{where} ends at byte {offset + size:,}, past the end of {blob.name} "
                f"({blob.size:,} bytes). The data file is cut off or belongs to another model: "
                "download or export both again."
            )
        return Reference(location, offset), Extent(blob, offset, size)

    def _open(self, where: str, location: str) -> Blob:
        if location not in self.found:
            try:
                blob = self._find(location)
                head = formats.head_of(blob)
            except WeightsError as error:
                raise WeightsError(f"{where} is in a data file, but {error}") from None
            self._refuse(blob, formats.lfs_pointer_problem(head))
            self.found[location] = blob
        return self.found[location]

    def _refuse(self, blob: Blob, problem: str | None) -> None:
        if problem:
            raise WeightsError(f"{self._model}: its data file {blob.name} {problem}")


def _location(where: str, written: str) -> str:
    location = posixpath.normpath(written.replace("\\", "/"))
    if location == "." or "\0" in location:
        problem = "names no file"
    elif re.match(r"/|[A-Za-z]:", location):
        problem = "is absolute"
    elif location.split("/")[0] == "..":
        problem = "climbs out of the model's folder"
    else:
        return location
    raise WeightsError(
        f"{where} has the external data location {written!r}, which {problem}. "
        "Save the model again with its data in or below its own folder."
    )


def _number(where: str, entries: Mapping[str, str], key: str) -> int:
    text = entries.get(key, "").strip() or "0"
    if not re.fullmatch(r"\+?[0-9]{1,30}", text):
        raise WeightsError(
            f"{where} has the external data {key} {text[:40]!r}, which is not a count of "
            "bytes. Export the model again."
        )
    return int(text)

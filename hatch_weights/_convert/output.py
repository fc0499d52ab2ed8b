"""Put a converted model in place. It replaces an earlier output of the converter, and no more."""

import glob
import io
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from .._archive.atomic import staged
from .._archive.content import Blob, SourceFile, identity_of
from .._config.alignment import ALIGNMENTS, PAGE
from ..runtime._shared.errors import WeightsError
from .conversion import alignment_of, shard_name
from .formats import has_onnx_name
from .scan import scan_if_model


@contextmanager
def staged_output(
    destination: Path, alignment: int, sources: Iterable[Blob] = ()
) -> Iterator[Path]:
    """Yield an empty folder. Its files replace the earlier output unless the block raises.

    `sources` are the files of the model that is being converted.
    """
    if destination.is_dir():
        raise WeightsError(f"{destination} is a folder. Name the .onnx file to write.")
    was_killed = os.path.lexists(destination.with_name(f".{destination.name}.partial"))

    def files_to_replace() -> list[Path]:
        # Only after writing is it known how many data files there are.
        _refuse_strangers([destination.with_name(n) for n in os.listdir(folder)], earlier)
        return earlier

    with staged(destination, files_to_replace) as folder:
        _refuse_sources(_files_named_after(destination), sources)
        earlier = _earlier_output(destination, alignment, was_killed)
        data = [path for path in earlier if path != destination]
        first_shard = destination.with_name(shard_name(destination.name, 0))
        _refuse_data_in_use(destination, {*data, first_shard})
        _refuse_strangers([destination, first_shard], earlier)
        yield folder


def _files_named_after(destination: Path) -> list[Path]:
    """The existing files that have the name of the graph or of its data files, graph first."""
    first_shard = destination.with_name(shard_name(destination.name, 0))
    later = destination.parent.glob(f"{glob.escape(first_shard.name)}.*")
    numbered = (path for path in later if path.name.removeprefix(f"{first_shard.name}.").isdigit())
    return [*filter(os.path.lexists, [destination, first_shard]), *numbered]


def _earlier_output(destination: Path, alignment: int, was_killed: bool) -> list[Path]:
    """The files that the converter wrote to this destination before, graph first."""
    if not os.path.lexists(destination):
        # A run that is killed among its final renames leaves data files with no graph.
        return _files_named_after(destination) if was_killed else []
    with suppress(WeightsError):
        if model := scan_if_model(SourceFile.at(destination), _UnreadData):
            # Even a model with no external tensor gets a data file, an empty one.
            shards = [shard_name(destination.name, i) for i in range(len(model.data_files) or 1)]
            data = list(filter(os.path.lexists, map(destination.with_name, shards)))
            # PyTorch gives its one data file the same name, and small alignments occur by chance.
            least = ALIGNMENTS[0] if len(shards) > 1 else min(alignment, PAGE)
            has_our_layout = all(
                place.location in shards and place.offset % alignment_of(tensor.size, least) == 0
                for tensor, place in model.places.items()
            )
            if has_our_layout and (model.places or any(map(_is_empty, data))):
                return [destination, *data]
    return []


def _refuse_sources(paths: Iterable[Path], sources: Iterable[Blob]) -> None:
    by_identity = {file.identity: file for file in sources if isinstance(file, SourceFile)}
    for path in paths:
        if source := by_identity.get(identity_of(path)):
            raise WeightsError(
                f"Writing {path} would overwrite {source.name}, which is part of the source "
                "model. Choose another destination."
            )


def _refuse_strangers(paths: Iterable[Path], earlier: Collection[Path]) -> None:
    for path in paths:
        if os.path.lexists(path) and path not in earlier and not _is_empty(path):
            raise WeightsError(
                f"{path} exists and is not part of a model that was converted to this name, so it "
                "will not be overwritten. Move or delete it, or choose another destination."
            )


def _refuse_data_in_use(destination: Path, data: Iterable[Path]) -> None:
    """A graph that was renamed or copied still reads its data under the old name."""
    targets = {os.path.realpath(path): path for path in data if os.path.exists(path)}
    for graph in _possible_readers(destination) if targets else ():
        for location in _data_locations(graph):
            if path := targets.get(os.path.realpath(graph.parent / location)):
                raise WeightsError(
                    f"{path} holds the weights of {graph}, so it will not be overwritten. Choose "
                    f"another destination, or first convert {graph.name} to a new name, which "
                    "gives it its own data file, and delete the old files."
                )


def _possible_readers(destination: Path) -> Iterator[Path]:
    """Every other file in the destination's folder, and the .onnx files in the folders above.

    A graph's data lies in or below its folder. A link to the destination follows the new model.
    """
    own = os.path.realpath(destination)
    folder = destination.parent.resolve()
    for each in (folder, *folder.parents):
        with suppress(OSError):  # A folder above may not be readable.
            paths = (p for p in each.iterdir() if each == folder or has_onnx_name(p.name))
            yield from (path for path in paths if os.path.realpath(path) != own)


def _data_locations(path: Path) -> list[str]:
    """The data files that a file names, if it is a graph. A damaged graph counts too."""
    locations = []

    def note(location: str) -> Blob:
        locations.append(location)
        return _UnreadData(location)

    with suppress(WeightsError):
        scan_if_model(SourceFile.at(path), note)
    return locations


def _is_empty(path: Path) -> bool:
    return path.is_file() and not path.stat().st_size


@dataclass(frozen=True)
class _UnreadData:
    """Stands in for any data file, so that a graph can be scanned even if its data is damaged."""

    name: str
    size: int = 1 << 63

    def open(self) -> IO[bytes]:
        return io.BytesIO()

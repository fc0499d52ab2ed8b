"""Models that no build has seen: list their files by reading their graphs, and hash them once."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from . import _entry
from ._entry import Entry, User
from ._files import Listing, ModelFiles, ReplacedError
from ._graph import external_tensors, file_of, read_graph
from ._message import Message
from ._shared import cache, onnx
from ._shared.disk import is_in_memory
from ._shared.errors import CacheUnavailableError, WeightsError
from ._shared.manifest import fingerprint
from ._shared.wire import WireError, tag
from ._store import Folder, Span, Status

_REMEDY = "Copy or export the model again."


def open_path(path: Path) -> ModelFiles:
    """An .onnx file, or a folder of them."""
    path = path.absolute()
    if os.path.isfile(path):
        return open_files(path.stem, Folder(path.parent), {path.name: path.name}, [path.name], path)
    if not os.path.isdir(path):
        raise WeightsError(f"{path} is not a file or a folder. Check the path and its mount.")
    names = sorted(_files_in(path))
    if not (graphs := [name for name in names if name.lower().endswith(".onnx")]):
        raise WeightsError(f"{path} has no .onnx file. Name the folder that has the model.")
    return open_files(path.name, Folder(path), {name: name for name in names}, graphs, path)


def open_files(
    name: str, store: Folder, members: dict[str, str], graphs: list[str], path: Path | None = None
) -> ModelFiles:
    """These files, and the data files that the graphs among them name.

    The cache remembers the listing and the hashes with each file's status, which a write changes.
    """
    statuses = {file: _settled_status(store, member) for file, member in members.items()}
    key = fingerprint("scanned", str(store.root), members, graphs, statuses)
    with suppress(WeightsError, OSError):
        if entry := Entry.find(cache.path_for(key)):
            listing, hashes, known = entry.record["details"]
            model = ModelFiles(name, store, listing, partial(_recall, key, hashes), _REMEDY, path)
            if fingerprint(model.statuses) == known:
                return model
    listing = _read_listing(store, dict(members), graphs, statuses, is_editable=path is None)
    model = ModelFiles(name, store, listing, partial(_hash_and_remember, key), _REMEDY, path)
    if model.statuses != statuses:
        raise ReplacedError(name, path or store.root)
    return model


def _recall(key: str, hashes: dict[str, str], model: ModelFiles) -> dict[str, str]:
    _entry.note_use(cache.path_for(key), _user(model))
    return hashes


def _hash_and_remember(key: str, model: ModelFiles) -> dict[str, str]:
    will_show_writes = [_make_writes_show(model.where(name)) for name in model.files]
    hashes = {name: model.hash(name) for name in model.files}
    if any(model.status(name) != status for name, status in model.statuses.items()):
        raise ReplacedError(model.name, model.path or model.store.root)
    if all(will_show_writes):
        with suppress(CacheUnavailableError, OSError), cache.writing(path := cache.path_for(key)):
            details = model.listing, hashes, fingerprint(model.statuses)
            with cache.drafting(path) as draft:
                _entry.publish(draft, path, "scanned", {}, _user(model), details)
            _entry.prune(_user(model))
    return hashes


def _user(model: ModelFiles) -> User:
    return model.user("scanned", model.statuses)


def _make_writes_show(path: Path) -> bool:
    """Whether the next write to this file will change its status, also one through a mapping.

    A write through a mapping changes the file's times only if its page has been written back since
    the last one. A file system in RAM never writes pages back.
    """
    with suppress(OSError), path.open("rb") as file:  # Windows syncs only a writable file.
        os.fsync(file.fileno())
    return not is_in_memory(path)


def _read_listing(
    store: Folder,
    members: dict[str, str],
    graphs: list[str],
    statuses: dict[str, Status],
    *,
    is_editable: bool,
) -> Listing:
    """Check the graphs, and add their data files to `members` and `statuses`."""
    ranges, dimensions = set(), {}
    for graph in graphs:
        path = store.root / members[graph]
        try:
            model = read_graph(Span(path, 0, statuses[graph].size), os.path.basename(graph))
            # The opsets follow the graph, so this is how a cut at the graph's very end shows.
            if model.number(onnx.MODEL_IR_VERSION) >= 3 and not model.all(onnx.MODEL_OPSET):
                raise WireError("it has no opset_import")
            tensors = list(external_tensors(model))
            dimensions.update(dict.fromkeys(_free_dimensions(model.main_graph())))
        except ValueError as error:
            raise WeightsError(
                f"{path} is damaged, cut short or not an ONNX model ({error}). {_REMEDY}"
            ) from None
        for location in dict.fromkeys(tensor.location for tensor in tensors):
            file = file_of(graph, location)
            if file != graph and not (is_editable and file in members):  # The build checked those.
                _require_inside_folder(path, location)
            if file not in members:
                members[file] = file_of(Path(members[graph]).as_posix(), location)
                statuses[file] = _settled_status(store, members[file])
        for tensor in tensors:
            file, end = file_of(graph, tensor.location), tensor.offset + tensor.size
            if not 0 <= tensor.offset <= end <= statuses[file].size:
                raise WeightsError(
                    f"{store.root / members[file]} is cut short: it has {statuses[file].size:,} "
                    f"bytes, and the tensor {tensor.name!r} ends at {end:,}. {_REMEDY}"
                )
            ranges.add((file, tensor.offset, tensor.size))
    return Listing(
        graphs=graphs,
        data=sorted({file for file, _, _ in ranges}.difference(graphs)),
        members=members,
        sizes={name: status.size for name, status in statuses.items()},
        free_dimensions=list(dimensions),
        weight_bytes=sum(size for _, _, size in ranges),
    )


def _settled_status(store: Folder, member: str) -> Status:
    """A file's status, once the file system's clock has moved on, so that a write will show."""
    status = store.status(member) if os.path.isfile(store.root / member) else None
    if status is None:
        raise WeightsError(f"{store.root / member} is missing. {_REMEDY}")
    tick = 0.02 if status.changed % 10**9 else 2  # Some file systems count whole seconds.
    if 0 <= (age := time.time() - status.changed / 10**9) < tick:
        time.sleep(tick - age)
    return status


def _files_in(folder: Path) -> Iterator[str]:
    """Hidden files and folders, such as `.git`, are no part of a model."""
    for parent, folders, files in os.walk(folder):
        folders[:] = [
            f for f in folders if not (f.startswith(".") or cache.is_entry(Path(parent, f)))
        ]
        paths = (Path(parent, file) for file in files if not file.startswith("."))
        yield from (path.relative_to(folder).as_posix() for path in paths if path.is_file())


def _require_inside_folder(graph: Path, location: str) -> None:
    """A link may lead to the folder in which the graph really is, or to a Hugging Face blob.

    That cache has a `blobs` folder in each repository, and another that all of them share.
    """
    parts = location.replace("\\", "/").split("/")
    if parts[0] and ".." not in parts and ":" not in parts[0] and "\0" not in location:
        real = Path(os.path.realpath(graph.parent.joinpath(*parts)))
        folders = [graph.parent.resolve(), graph.resolve().parent]
        for parent in folders[0].parents:
            if parent.name == "snapshots":
                folders += parent.parent / "blobs", parent.parent.parent / "blobs"
        if any(map(real.is_relative_to, folders)):
            return
    raise WeightsError(
        f"{graph} names the data file {location!r}, which is outside its folder. Put the data "
        "beside the graph, and save the model with a relative location."
    )


def _free_dimensions(graph: Message) -> Iterator[tuple[str, str]]:
    found: Iterable[Message] = graph.all(onnx.GRAPH_INPUT)
    for number in (2, 1, 2, 1):  # Down through `type`, `tensor_type` and `shape` to `dim`.
        found = [part for each in found for part in each.all(tag(number))]
    return filter(any, ((each.text(tag(2)), each.text(tag(3))) for each in found))

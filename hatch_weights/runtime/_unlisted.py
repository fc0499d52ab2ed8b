"""A model that no build has seen. Its list of files comes from reading its graphs."""

from __future__ import annotations

import json
import os
import posixpath
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ._files import ModelFiles, ReplacedError
from ._graph import ExternalTensor, external_initializers, external_tensors, file_of, read_graph
from ._message import Message
from ._shared import cache, onnx
from ._shared.errors import CacheUnavailableError, WeightsError
from ._shared.manifest import TensorEntry, fingerprint
from ._shared.wire import WireError, tag
from ._store import Folder, Span, Status

HASHES = "hashes"  # The folder of the cache that remembers the hashes of such files.


class UnlistedModel(ModelFiles):
    """An .onnx file or a folder of them, as `open_model` and `share` open it."""

    remedy = "Copy or export the model again."

    def __init__(self, path: Path) -> None:
        self.path = path = path.absolute()
        is_folder = os.path.isdir(path)
        if not (is_folder or os.path.isfile(path)):
            raise WeightsError(f"{path} is not a file or a folder. Check the path and its mount.")
        self.store = Folder(path if is_folder else path.parent)
        names = sorted(_files_in(path)) if is_folder else [path.name]
        graphs = [name for name in names if not is_folder or name.lower().endswith(".onnx")]
        if not graphs:
            raise WeightsError(f"{path} has no .onnx file. Name the folder that has the model.")
        statuses = {name: self._settled_status(name) for name in names}
        self.free_dimensions = []
        ranges = {each for graph in graphs for each in self._scan(graph, statuses)}
        self._weight_bytes = sum(size for _, _, size in ranges)
        data = sorted({file for file, _, _ in ranges}.difference(graphs))
        sizes = {name: status.size for name, status in statuses.items()}
        super().__init__(self.store, path.name if is_folder else path.stem, graphs, data, sizes)
        if self._statuses != statuses:
            raise ReplacedError(self.name, path)

    @property
    def weight_bytes(self) -> int:
        return self._weight_bytes

    @cached_property
    def hashes(self) -> dict[str, str]:  # type: ignore[override]
        """The cache remembers each file's hash with its status, which any write changes."""
        known: dict[str, str] = {}
        memo = None
        with suppress(CacheUnavailableError, OSError, ValueError, KeyError, TypeError):
            memo = cache.trusted_area(HASHES) / f"{fingerprint(str(self.path))}.json"
            known = dict(json.loads(memo.read_bytes())["hashes"])
        keys = {name: fingerprint(name, status) for name, status in self._statuses.items()}
        hashes = {name: known.get(key) or self._hash(name) for name, key in keys.items()}
        if any(self.status(name) != status for name, status in self._statuses.items()):
            raise ReplacedError(self.name, self.path)
        if memo and not known.keys() >= set(keys.values()):
            _remember(memo, self.path, {keys[name]: hashes[name] for name in keys})
        return hashes

    def tensor_index(self) -> list[TensorEntry]:
        found = []
        for graph in self.graphs:
            file = Span(self.where(graph), 0, self.files[graph])
            model = read_graph(file, posixpath.basename(graph), every_tensor=True)
            named = list(_named_tensors(model.main_graph(), ""))
            uses = Counter(name for _, name, _ in named)
            for scope, name, (tensor, location, offset, size, _) in named:
                number = self.weights.index(file_of(graph, location))
                kind, shape = tensor.number(onnx.DATA_TYPE), tensor.numbers(onnx.DIMS)
                name = scope + name if uses[name] > 1 else name
                found.append((graph, TensorEntry(name, kind, shape, number, offset, size)))
        self.confirm(self.graphs)
        meanings = Counter(name for name, *_ in {(t.name, *t[3:]) for _, t in found})
        return [t._replace(name=f"{g}/{t.name}") if meanings[t.name] > 1 else t for g, t in found]

    def check_before_preparing(self) -> None:
        """Nothing is needed: the hashes were taken from these very files."""

    def _is_equal(self, name: str) -> bool:
        return "hashes" in vars(self) and super()._is_equal(name)

    def _scan(self, graph: str, statuses: dict[str, Status]) -> Iterator[tuple[str, int, int]]:
        """Check a graph, note its data files, and yield the file and range of each weight."""
        path = self.store.root / graph
        try:
            model = read_graph(Span(path, 0, statuses[graph].size), path.name)
            # The opsets follow the graph, so this is how a cut at the graph's very end shows.
            if model.number(onnx.MODEL_IR_VERSION) >= 3 and not model.all(onnx.MODEL_OPSET):
                raise WireError("it has no opset_import")
            tensors = list(external_tensors(model))
            found = _free_dimensions(model.main_graph())
            self.free_dimensions = list(dict.fromkeys([*self.free_dimensions, *found]))
        except ValueError as error:
            raise WeightsError(
                f"{path} is damaged, cut short or not an ONNX model ({error}). {self.remedy}"
            ) from None
        for location in dict.fromkeys(tensor.location for tensor in tensors):
            _require_inside_folder(path, location)
            if (file := file_of(graph, location)) not in statuses:
                statuses[file] = self._settled_status(file)
        for tensor in tensors:
            file = file_of(graph, tensor.location)
            if not 0 <= tensor.offset <= tensor.offset + tensor.size <= statuses[file].size:
                raise WeightsError(
                    f"{self.store.root / file} is cut short: it has {statuses[file].size:,} bytes, "
                    f"and the tensor {tensor.name!r} ends at {tensor.offset + tensor.size:,}. "
                    f"{self.remedy}"
                )
            yield file, tensor.offset, tensor.size

    def _settled_status(self, name: str) -> Status:
        """A file's status, once the file system's clock has moved on, so that a write will show."""
        status = self.store.status(name) if os.path.isfile(self.store.root / name) else None
        if status is None:
            raise WeightsError(f"{self.store.root / name} is missing. {self.remedy}")
        tick = 0.02 if status.changed % 10**9 else 2  # Some file systems count whole seconds.
        if 0 <= (age := time.time() - status.changed / 10**9) < tick:
            time.sleep(tick - age)
        return status


def remembered_hashes() -> list[Path]:
    """The files in which the cache remembers hashes."""
    with suppress(OSError, CacheUnavailableError):
        return list((cache.root() / HASHES).glob("[0-9a-f]" * 32 + ".json"))
    return []


def _remember(memo: Path, path: Path, hashes: dict[str, str]) -> None:
    """A reader that finds this file half written only has to hash the model again."""
    with suppress(OSError):  # The cache may be read-only.
        memo.write_text(json.dumps({"path": str(path), "hashes": hashes}))
    for other in remembered_hashes():
        with suppress(OSError, ValueError, KeyError, TypeError):
            if not os.path.exists(json.loads(other.read_bytes())["path"]):
                other.unlink()


def _files_in(folder: Path) -> Iterator[str]:
    """Hidden files and folders, such as `.git`, are no part of a model."""
    for parent, folders, files in os.walk(folder):
        folders[:] = [
            f for f in folders if not (f.startswith(".") or cache.is_entry(Path(parent, f)))
        ]
        paths = (Path(parent, file) for file in files if not file.startswith("."))
        yield from (path.relative_to(folder).as_posix() for path in paths if path.is_file())


def _require_inside_folder(graph: Path, location: str) -> None:
    """A link may lead to the folder in which the graph really is, as in a Hugging Face cache."""
    parts = location.replace("\\", "/").split("/")
    if parts[0] and ".." not in parts and ":" not in parts[0] and "\0" not in location:
        real = Path(os.path.realpath(graph.parent.joinpath(*parts)))
        if any(map(real.is_relative_to, (graph.parent.resolve(), graph.resolve().parent))):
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


def _named_tensors(graph: Message, scope: str) -> Iterator[tuple[str, str, ExternalTensor]]:
    """The initializers and Constants, with the scopes and names that a build would give them."""
    yield from ((scope, tensor.name, tensor) for tensor in external_initializers(graph))
    for number, node in enumerate(graph.all(onnx.GRAPH_NODE)):
        operator = node.text(onnx.NODE_OP_TYPE)
        if operator == "Constant":
            yield from ((scope, node.text(onnx.NODE_OUTPUT), t) for t in external_tensors(node))
        for attribute in node.all(onnx.NODE_ATTRIBUTE) if node.may_have_subgraphs else ():
            label = node.text(onnx.NODE_NAME) or f"{operator}_{number}"
            for inner in attribute.all(onnx.ATTRIBUTE_GRAPH):
                yield from _named_tensors(
                    inner, f"{scope}{label}/{attribute.text(onnx.ATTRIBUTE_NAME)}/"
                )

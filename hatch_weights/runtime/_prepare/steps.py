"""Prepare a model's graphs: optimize, fix, store, pack in batches, and validate.

Weights stay on disk throughout. The result names two kinds of files: the model's own data files,
for the weights that the optimizer left alone, and one new data file for all the others.
"""

import hashlib
import math
import posixpath
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from .. import _probe as probe
from .._child import SAVE_PACKED
from .._graph import (
    bring_inline,
    external_initializers,
    external_tensors,
    file_of,
    is_weight,
    point_to,
    read_graph,
)
from .._message import Message
from .._names import initializer_names, uses_by_name
from .._options import DATA_FOLDER, NO_PREPACKING, Source
from .._prepared import Outcome, Preparation, resource_limits
from .._shared import cache, onnx
from .._shared.disk import BLOCK, below, free_space, remove_folder
from .._shared.errors import CacheUnavailableError, format_size, short_cause
from .._shared.manifest import FileEntry
from .._shared.wire import WireError, encode_fields
from .._source import (
    Locator,
    installed_sample,
    is_at_least,
    nested_tensors,
    with_real_locations,
)
from .._store import Span
from .datafile import PAGE, WINDOWS_GRANULE, ContentIndex, DataFile
from .fixes import UnsoundError, fix_saved_graph
from .packing import BATCH, Batches
from .portability import make_portable
from .runner import Interface, OrtError, OutOfMemoryError, Runner
from .transposes import Transposes

RECIPE = 5  # As in `_key.py`. The two differ only if the app was upgraded while it ran.
_SAVE_DATA_AS = "session.optimized_model_external_initializers_file_name"
_LEAST_WORTH_A_WARNING = 4 << 20

_Place = tuple[str, int, int]  # The location, offset and size of a weight.


def prepare_graphs(
    preparation: Preparation, folder: Path, data_name: str
) -> tuple[dict[str, FileEntry], dict[str, Outcome]]:
    """Fill `folder`, with the same bytes each time. Returns its files and each graph's outcome."""
    model, options, scratch = preparation.model, preparation.options, folder.with_name("scratch")
    scratch.mkdir()
    files: dict[str, FileEntry] = {}
    outcomes: dict[str, Outcome] = {}
    # The graphs of one folder share a data file. onnxruntime refuses a location with `..`.
    data_names = {graph: file_of(graph, data_name) for graph in model.graphs}
    is_coarse = sys.platform == "win32" and not is_at_least(options.ort, 1, 23)
    alignment = WINDOWS_GRANULE if is_coarse else PAGE
    data = {name: DataFile(below(folder, name), alignment) for name in data_names.values()}
    packed: set[_Place] = set()  # Graphs may share weights, whose forms are then stored once.
    with closing(Runner(options, scratch)) as runner:
        if model.is_built:  # An entry goes by these hashes, so damage would outlive a reinstall.
            model.check_hashes(model.weights)
        for graph, name in data_names.items():
            preparer = _GraphPreparer(preparation, graph, runner, data[name], packed)
            outcomes[graph] = preparer.outcome
            try:
                encoded = preparer.prepare()
            except (OutOfMemoryError, OrtError, UnsoundError, WireError) as error:
                preparer.refuse(error)
            else:
                below(folder, graph).write_bytes(encoded)
                files[graph] = {"size": len(encoded), "sha256": hashlib.sha256(encoded).hexdigest()}
    remove_folder(scratch)
    if files:
        files.update((name, file.describe()) for name, file in data.items())
    else:
        remove_folder(folder)
    return files, outcomes


class _GraphPreparer:
    """Prepares one graph, and adds its new weights to `data`."""

    def __init__(
        self,
        preparation: Preparation,
        graph: str,
        runner: Runner,
        data: DataFile,
        packed: set[_Place],
    ) -> None:
        self._model, self._options, self._graph = preparation.model, preparation.options, graph
        self.outcome = Outcome(source=self._model.hashes[graph], data={}, cpu=preparation.cpu)
        self._runner = runner
        self._scratch = runner.scratch
        self._data = data
        self._packed = packed
        for left_over in self._scratch.glob("saved.*"):  # From a graph that was refused.
            left_over.unlink()
        # For the weights that the optimizer needs in another form than they are installed in.
        self._temporary = DataFile(self._scratch / f"{data.path.name}.tmp")
        self._locator = Locator(preparation.model, graph, [data.path, self._temporary.path])

    def prepare(self) -> bytes:
        name = posixpath.basename(self._graph)
        source = read_graph(self._locator.file(name), name)
        source_names, installed = _all_initializer_names(source), self._installed_weights(source)

        transposes = Transposes(self._temporary)
        if self._options.folds_constants and self._options.packs_weights:
            transposes.fold(source, self._locator.span)
        self._copy_hard_linked_nested_tensors(source)
        model, spans, interface = self._optimize(source)

        fix_saved_graph(model, source, {name for name, *_ in interface["inputs"]})
        transposes.unfold(model, spans)
        self._store_tensors(model, spans, installed)
        self.outcome["rewritten"] = sorted(source_names - _unmergeable_names(model))
        is_portable = make_portable(model, source, self._options.entries)

        encoded = _with_weights_last(model)
        forms, are_forms_certain = self._pack(model)
        encoded += encode_fields((onnx.MODEL_GRAPH, forms))
        self._validate(encoded, interface, packs=not are_forms_certain)
        if is_portable:
            self.outcome["cpu"] = None
        return encoded

    def refuse(self, error: Exception) -> None:
        """Note why the graph is refused, to be remembered. Raises if the model is not the cause."""
        self.outcome["limits"] = resource_limits()
        if isinstance(error, OutOfMemoryError):
            self.outcome.update({"reason": str(error), "memory": error.needed})
            return
        # onnxruntime does not pass on the OSError behind a failed save. So provoke it again, with
        # a little more space and a few more descriptors than a save needs.
        with ExitStack() as files:
            for _ in range(8):
                files.enter_context((self._scratch / "saved.data").open("ab")).write(bytes(BLOCK))
        version, cause = self._options.ort.__version__, short_cause(error)
        reason = f"onnxruntime {version} cannot save it and load it back ({cause})."
        try:  # If the simplest model fails too, the fault lies with this process.
            self._runner.open(Source(probe.with_dimensions(), {}), 0)
        except OrtError:
            raise CacheUnavailableError(f"{reason} Check the limits of this process.") from None
        fix = "Check its custom operators and the limits of this process, or try a later version."
        self.outcome.update({"reason": f"{reason} {fix}", "memory": None})

    def _installed_weights(self, source: Message) -> ContentIndex[tuple[str, int]]:
        """The location and offset of each weight that can stay where it is installed.

        Weights inside an .onnx file cannot: most are misaligned, and people overwrite such a file
        under a live session, which a stock session survives.
        """
        found = ContentIndex[tuple[str, int]]()
        for tensor in external_tensors(source):
            if (file := file_of(self._graph, tensor.location)) != self._graph:
                self.outcome["data"][tensor.location] = self._model.hashes[file]
            if file in self._model.data:
                found.add(self._locator.span(tensor), (tensor.location, tensor.offset))
        return found

    def _copy_hard_linked_nested_tensors(self, source: Message) -> None:
        copies = self._temporary
        for tensor in list(nested_tensors(source)):
            if (span := self._locator.span(tensor)).path.stat().st_nlink > 1:
                point_to(tensor.message, copies.path.name, copies.add(span), span.size)

    def _optimize(self, source: Message) -> tuple[Message, dict[Message, Span], Interface]:
        """Have onnxruntime optimize the graph without packing. Also gives each tensor's place."""
        rewritten = _bytes_likely_rewritten(source)
        opened = with_real_locations(source, self._locator.span)
        total = sum(span.size for span in opened.spans)
        # Saved as one file, the graph still points at the weights that were left alone, but holds
        # a second copy of the new ones in memory. A data file takes every weight, and no memory.
        uses_data_file = rewritten > BATCH
        self._require_disk(rewritten + total * uses_data_file)
        saved, needed = self._scratch / "saved.onnx", _working_memory(opened) + 2 * rewritten
        entries = {NO_PREPACKING: "1", **({_SAVE_DATA_AS: "saved.data"} if uses_data_file else {})}
        attributes = {"optimized_model_filepath": str(saved)}
        interface = self._runner.open(opened, needed, entries, attributes)["interface"]
        model = read_graph(Span.whole(saved), saved.name)
        tensors, root = list(external_tensors(model)), Path(opened.entries.get(DATA_FOLDER, ""))
        paths = {name: below(root, name) for name in {tensor.location for tensor in tensors}}
        paths.update((path.name, path) for path in (saved, saved.with_suffix(".data")))
        spans = {t.message: Span(paths[t.location], t.offset, t.size) for t in tensors}
        return model, spans, interface

    def _store_tensors(
        self, model: Message, spans: dict[Message, Span], installed: ContentIndex[tuple[str, int]]
    ) -> None:
        """Point each tensor at the installed data if it is there, and else copy it to the entry."""
        main, new = set(model.main_graph().all(onnx.GRAPH_INITIALIZER)), {}
        for tensor in filter(spans.__contains__, model.walk("Tensor", b"location")):
            span = spans[tensor]
            if not is_weight(tensor.number(onnx.DATA_TYPE), span.size):
                bring_inline(tensor, span)
            elif tensor in main and (place := installed.find(span)):
                point_to(tensor, *place, span.size)
            else:
                new[tensor] = span
        self._require_disk(sum(span.size for span in set(new.values())))
        for tensor, span in new.items():
            point_to(tensor, self._data.path.name, self._data.add(span), span.size)
        for path in (self._temporary.path, *self._scratch.glob("saved.*")):
            path.unlink()

    def _pack(self, model: Message) -> tuple[bytes, bool]:
        """Store the packed forms. Gives their list, and whether they are certain to load."""
        whole = with_real_locations(model, self._locator.span)
        batches = Batches(model, self._data)
        todo = batches.all if self._options.packs_weights else []
        weights = (batches.weights[name] for batch in todo for name in batch.packed)
        new = {(each.location, each.offset, each.size) for each in weights} - self._packed
        largest = max((batches.size_of(batch.present) for batch in todo), default=0)
        self._require_disk(sum(size for _, _, size in new) + 2 * largest)
        self._packed |= new
        store_last = None  # The forms of one batch are stored while the child packs the next.
        for number, batch in enumerate(todo):
            saved = self._scratch / f"saved.{number}.onnx"
            opened = Source(batches.graph(batch), whole.entries)
            needed = _working_memory(opened) + 2 * batches.size_of(batch.present)
            entries = {SAVE_PACKED: "1", _SAVE_DATA_AS: saved.with_suffix(".data").name}
            attributes = {"optimized_model_filepath": str(saved), "graph_optimization_level": 0}
            self._runner.open(opened, needed, entries, attributes, meanwhile=store_last)
            store_last = partial(batches.store_forms, batch, saved)
        if store_last:
            store_last()
        return batches.list_of_forms(), batches.are_forms_certain

    def _validate(self, encoded: bytes, wanted: Interface, *, packs: bool) -> None:
        """Load the result with optimization on, as a library would, and note what it shares."""
        prepared = with_real_locations(Message.parse(encoded), self._locator.span)
        entries = {} if packs else {NO_PREPACKING: "1"}
        opened = self._runner.open(prepared, _working_memory(prepared), entries)
        for kind, values in wanted.items():
            if (found := opened["interface"][kind]) != values:
                names = [[name for name, *_ in side] for side in (found, values)]
                raise UnsoundError(f"its {kind} come back as {names[0]} instead of {names[1]}")
        weights = sum(span.size for span in prepared.spans)
        is_private = packs and opened["private"] > max(weights // 2, _LEAST_WORTH_A_WARNING)
        sample = installed_sample(prepared, self._data.path)
        self.outcome.update({"is_private": is_private, "shared_bytes": weights, "sample": sample})

    def _require_disk(self, size: int) -> None:
        if (free := free_space(self._scratch)) < size + BLOCK:
            raise CacheUnavailableError(
                f"Preparing needs {format_size(size + BLOCK - free)} more disk space than "
                f"{cache.root()} has. {cache.RELOCATE}"
            )


def _all_initializer_names(model: Message) -> set[str]:
    return set().union(*map(initializer_names, model.main_graph().graphs()))


def _unmergeable_names(model: Message) -> set[str]:
    """The optimizer merges equal initializers of up to 8 values, under the name of one of them."""
    tensors = (t for g in model.main_graph().graphs() for t in g.all(onnx.GRAPH_INITIALIZER))
    return {t.text(onnx.TENSOR_NAME) for t in tensors if math.prod(t.numbers(onnx.DIMS)) > 8}


def _with_weights_last(model: Message) -> bytes:
    """Encode the graph in two pieces, which protobuf joins. A start then edits only the second."""
    main = model.main_graph()
    weights = [tensor.message for tensor in external_initializers(main)]
    main.remove(onnx.GRAPH_INITIALIZER, weights)
    piece = encode_fields(*((onnx.GRAPH_INITIALIZER, weight.encode()) for weight in weights))
    encoded = model.encode() + encode_fields((onnx.MODEL_GRAPH, piece))
    main.add(onnx.GRAPH_INITIALIZER, *weights)
    return encoded


def _working_memory(source: Source) -> int:
    """Room for a batch and for one more tensor, which onnxruntime holds while it packs or saves."""
    sizes = [span.size for span in source.spans]
    return 2 * max([min(sum(sizes), BATCH), *sizes]) + 20 * len(source.model)


def _bytes_likely_rewritten(model: Message) -> int:
    """The size of the new weights that the optimizer can be expected to make.

    It widens float16, reorders the kernels of convolutions, merges BatchNormalization into them,
    and computes whatever depends on constants alone.
    """
    main = model.main_graph()
    uses, constants = uses_by_name(main), {"", *initializer_names(main)}
    kernel_rank = 3 if model.contains(b"BatchNormalization") else 4
    total = 0
    for tensor in external_tensors(model):
        readers = (use.reader.texts(onnx.NODE_INPUT) for use in uses[tensor.name] if use.operator)
        if tensor.data_type == onnx.FLOAT16:
            total += 2 * tensor.size
        elif len(tensor.shape) >= kernel_rank or any(map(constants.issuperset, readers)):
            total += tensor.size
    return total

"""Prepare a model's graphs: optimize, fix, store, pack in batches, and validate.

Weights stay on disk throughout. The result names two kinds of files: the model's own data files,
for the weights that the optimizer left alone, and one new data file for all the others.
"""

from __future__ import annotations

import hashlib
import posixpath
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from .. import _probe as probe
from .._entry import PreparedGraph, Refusal, resource_limits, sample_of
from .._files import ModelFiles
from .._graph import bring_inline, external_tensors, is_weight, point_to, read_graph
from .._message import Message
from .._names import initializer_names, uses_by_name
from .._options import DATA_FOLDER, NO_PREPACKING, Options
from .._shared import cache, onnx
from .._shared.disk import BLOCK, below, free_space, remove_folder
from .._shared.errors import CacheUnavailableError, short_cause
from .._shared.manifest import FileEntry
from .._shared.units import format_size
from .._shared.wire import WireError
from .._source import Locator, Source, is_at_least, nested_tensors, with_real_locations
from .._store import Span
from .datafile import PAGE, WINDOWS_GRANULE, ContentIndex, DataFile
from .fixes import UnsoundError, fix_saved_graph
from .packing import BATCH, Batches
from .runner import Interface, OrtError, OutOfMemoryError, Runner
from .transposes import Transposes

_SAVE_DATA_AS = "session.optimized_model_external_initializers_file_name"
_SAVE_PACKED = "session.save_external_prepacked_constant_initializers"
_LEAST_WORTH_A_WARNING = 4 << 20
_LARGEST_PROTOBUF = 2 << 30


class EntryBuilder:
    """Fills `folder`. Every file that it makes has the same name and bytes each time."""

    def __init__(self, model: ModelFiles, options: Options, folder: Path, data_name: str) -> None:
        self._model = model
        self._options = options
        self._folder = folder
        self._data_name = data_name
        self._scratch = folder.with_name("scratch")
        self._saved, self._saved_data = self._scratch / "saved.onnx", self._scratch / "saved.data"
        self._data_files: dict[str, DataFile] = {}
        self._packed: set[tuple[str, int, int]] = set()  # The places of the weights packed so far.
        self.files: dict[str, FileEntry] = {}
        self.prepared: dict[str, PreparedGraph] = {}
        self.refused: dict[str, Refusal] = {}

    def build(self) -> None:
        self._scratch.mkdir()
        self._runner = Runner(self._options, self._scratch)
        try:
            self._model.check_before_preparing()
            for graph in self._model.graphs:
                try:
                    self.prepared[graph] = self._prepare(graph)
                except (OutOfMemoryError, OrtError, UnsoundError, WireError) as error:
                    self.refused[graph] = self._refusal(error)
        finally:
            self._runner.stop()
        remove_folder(self._scratch)
        if self.prepared:
            self.files.update((name, data.describe()) for name, data in self._data_files.items())
        else:
            remove_folder(self._folder)

    def _prepare(self, graph: str) -> PreparedGraph:
        data, extra = self._data_file_for(graph), DataFile(self._scratch / f"{self._data_name}.tmp")
        locator = Locator(self._model, graph, [data.path, extra.path])
        source = read_graph(locator.file(posixpath.basename(graph)), posixpath.basename(graph))
        names = _all_initializer_names(source)
        originals = self._originals(source, locator)

        transposes = Transposes(extra)
        if self._options.folds_constants and self._options.packs_weights:
            transposes.fold(source, locator.span)
        _copy_hard_linked_nested_tensors(source, locator, extra)
        model, spans, interface = self._optimize(source, locator)
        fix_saved_graph(model, source, interface)
        transposes.unfold(model, spans)
        self._store_tensors(model, spans, originals, data)
        extra.path.unlink()
        lost = sorted(names - _all_initializer_names(model))

        encoded = self._pack(Batches(model, data), locator)
        prepared = with_real_locations(Message.parse(encoded), locator.span)
        is_shared = self._validate(prepared, interface)
        below(self._folder, graph).write_bytes(encoded)
        self.files[graph] = FileEntry(size=len(encoded), sha256=hashlib.sha256(encoded).hexdigest())
        return PreparedGraph(sample=sample_of(prepared.spans), is_shared=is_shared, rewritten=lost)

    def _originals(self, source: Message, locator: Locator) -> ContentIndex[tuple[str, int]]:
        """The location and offset of each weight that can stay where it is installed.

        Weights inside an .onnx file cannot: most are misaligned, and people overwrite such a file
        under a live session, which a stock session survives.
        """
        found = ContentIndex[tuple[str, int]]()
        for tensor in external_tensors(source):
            if locator.is_in_data_file(tensor):
                found.add(locator.span(tensor), (tensor.location, tensor.offset))
        return found

    def _optimize(
        self, source: Message, locator: Locator
    ) -> tuple[Message, dict[Message, Span], Interface]:
        """Have onnxruntime optimize the graph without packing. Also gives each tensor's place."""
        rewritten = _bytes_likely_rewritten(source)
        opened = with_real_locations(source, locator.span)
        total = sum(span.size for span in opened.spans)
        needed = _working_memory(opened) + 2 * rewritten
        # Saved as one file, the graph still points at the weights that were left alone, but holds
        # a second copy of the new ones in memory. A data file takes every weight, and no memory.
        uses_data_file = rewritten > BATCH
        self._require_disk(rewritten + total * uses_data_file)
        save = partial(self._save, opened, needed, {NO_PREPACKING: "1"})
        try:
            interface = save(uses_data_file)
        except (OrtError, WireError):
            if uses_data_file or total < _LARGEST_PROTOBUF // 2:
                raise
            interface = save(True)
        model = read_graph(Span.whole(self._saved), self._saved.name)
        root = Path(opened.entries.get(DATA_FOLDER, ""))
        own = self._saved.name, self._saved_data.name
        spans = {
            t.message: Span(
                below(self._scratch if t.location in own else root, t.location), *t[2:4]
            )
            for t in external_tensors(model)
        }
        return model, spans, interface

    def _store_tensors(
        self,
        model: Message,
        spans: dict[Message, Span],
        originals: ContentIndex[tuple[str, int]],
        data: DataFile,
    ) -> None:
        """Point each tensor at the installed data if it is there, and else copy it to `data`."""
        main, new = set(model.main_graph().all(onnx.GRAPH_INITIALIZER)), []
        for tensor in (each.message for each in external_tensors(model)):
            span = spans[tensor]
            if not is_weight(tensor.number(onnx.DATA_TYPE), span.size):
                bring_inline(tensor, span)
            elif tensor in main and (place := originals.find(span)):
                point_to(tensor, *place, span.size)
            else:
                new.append(tensor)
        self._require_disk(sum(span.size for span in {spans[tensor] for tensor in new}))
        for tensor in new:
            point_to(tensor, data.path.name, data.add(spans[tensor]), spans[tensor].size)

    def _pack(self, batches: Batches, locator: Locator) -> bytes:
        """Have onnxruntime save the packed forms, a batch at a time. Returns the finished graph."""
        self._saved.unlink()
        self._saved_data.unlink(missing_ok=True)
        todo = batches.all if self._options.packs_weights else []
        weights = (batches.weights[name] for batch in todo for name in batch.packed)
        new = {weight[1:4] for weight in weights} - self._packed
        largest = max((batches.size_of(batch.present) for batch in todo), default=0)
        self._require_disk(sum(size for _, _, size in new) + largest)
        self._packed |= new
        level = {"graph_optimization_level": 0}
        for batch in todo:
            opened = with_real_locations(batches.graph(batch), locator.span)
            needed = _working_memory(opened, batches.size_of(batch.present))
            self._save(opened, needed, {_SAVE_PACKED: "1"}, True, **level)
            saved = read_graph(Span.whole(self._saved), self._saved.name)
            batches.store_forms(batch, saved, self._saved_data)
        return batches.whole_graph()

    def _validate(self, prepared: Source, wanted: Interface) -> bool:
        """Load the result with optimization on, as a library would. Tells whether it is shared."""
        found, private = self._runner.open(prepared, _working_memory(prepared))
        for kind, values in wanted.items():
            if found[kind] != values:
                names = [[name for name, *_ in side] for side in (found[kind], values)]
                raise UnsoundError(f"its {kind} come back as {names[0]} instead of {names[1]}")
        weights = sum(span.size for span in prepared.spans)
        return private <= max(weights // 2, _LEAST_WORTH_A_WARNING)

    def _save(
        self,
        source: Source,
        needed: int,
        entries: dict[str, str],
        uses_data_file: bool,
        **attributes: object,
    ) -> Interface:
        self._saved_data.unlink(missing_ok=True)
        self._saved.unlink(missing_ok=True)
        if uses_data_file:
            entries = {**entries, _SAVE_DATA_AS: self._saved_data.name}
        attributes["optimized_model_filepath"] = str(self._saved)
        return self._runner.open(source, needed, entries, **attributes).interface

    def _data_file_for(self, graph: str) -> DataFile:
        """The graphs of one folder share a file. onnxruntime refuses a location with `..`."""
        name = posixpath.join(posixpath.dirname(graph), self._data_name)
        if name not in self._data_files:
            is_coarse = sys.platform == "win32" and not is_at_least(self._options.ort, 1, 23)
            alignment = WINDOWS_GRANULE if is_coarse else PAGE
            self._data_files[name] = DataFile(below(self._folder, name), alignment)
        return self._data_files[name]

    def _require_disk(self, size: int) -> None:
        if (free := free_space(self._scratch)) < size + BLOCK:
            raise CacheUnavailableError(
                f"Preparing needs {format_size(size + BLOCK - free)} more disk space than "
                f"{cache.root()} has. {cache.RELOCATE}"
            )

    def _refusal(self, error: Exception) -> Refusal:
        """Why a graph is refused, to be remembered. Raises if the model is not the cause."""
        if isinstance(error, OutOfMemoryError):
            return Refusal(reason=str(error), memory=error.needed, limits=resource_limits())
        self._check_scratch_writable()
        cause = short_cause(error)
        version = self._options.ort.__version__
        reason = f"onnxruntime {version} cannot save it and load it back ({cause})."
        try:  # If the simplest model fails too, the fault lies with this process.
            self._runner.open(Source(probe.with_dimensions(), {}), 0)
        except OrtError:
            raise CacheUnavailableError(f"{reason} Check the limits of this process.") from None
        advice = (
            "Check its custom operators and the limits of this process, or try a later version."
        )
        return Refusal(reason=f"{reason} {advice}", memory=None, limits=resource_limits())

    def _check_scratch_writable(self) -> None:
        """Raise the OSError behind a failure, if there is one. onnxruntime does not pass it on.

        This needs the scratch folder, some space in it, and more descriptors than a save does.
        """
        with ExitStack() as files:
            for path in (self._saved, self._saved_data) * 4:
                files.enter_context(path.open("ab")).write(bytes(BLOCK))


def _copy_hard_linked_nested_tensors(source: Message, locator: Locator, extra: DataFile) -> None:
    for tensor in list(nested_tensors(source)):
        if (span := locator.span(tensor)).path.stat().st_nlink > 1:
            point_to(tensor.message, extra.path.name, extra.add(span), span.size)


def _all_initializer_names(model: Message) -> set[str]:
    main = model.main_graph()
    return set().union(*map(initializer_names, (main, *main.subgraphs())))


def _working_memory(source: Source, batch: int = BATCH) -> int:
    """Room for a batch and for one more tensor, which onnxruntime holds while it packs or saves."""
    sizes = [span.size for span in source.spans]
    return 2 * max([min(sum(sizes), batch), *sizes]) + 20 * len(source.model)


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
        if tensor.message.number(onnx.DATA_TYPE) == onnx.FLOAT16:
            total += 2 * tensor.size
        elif len(tensor.message.numbers(onnx.DIMS)) >= kernel_rank or any(
            map(constants.issuperset, readers)
        ):
            total += tensor.size
    return total

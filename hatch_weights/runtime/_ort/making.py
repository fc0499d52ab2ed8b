"""Fill a draft entry: have onnxruntime save each graph, repair it, pool its data and prove it."""

from __future__ import annotations

import os
import posixpath
import re
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .._files.copies import span_of
from .._files.installed import InstalledModel
from .._files.store import open_file
from .._shared import onnx
from .._shared.disk import BLOCK, below, flush
from .._shared.errors import CacheUnavailableError
from .._shared.manifest import FileEntry
from .._shared.memory import private_memory
from .._shared.wire import WireError
from .entry import Refusal, describe_files
from .message import Message
from .options import NO_PREPACKING, Options, lacks_operator
from .pool import PAGE, WINDOWS_GRANULE, Pool, Range
from .proof import UnprovenError, require_same_interface, require_sound_names
from .repair import repair
from .runners import ChildRunner, Interface, LocalRunner, OrtError, OutOfMemoryError, Request
from .source import external_tensors, is_at_least, source_of

# The most memory that preparing was seen to take, as a multiple of the model's size, without and
# with subgraphs. Only work in the app's own process is held to these, since it cannot be stopped.
_MEMORY_FACTORS = 2.2, 4.5
_LEAST_WORTH_A_WARNING = 4 << 20
# Words of onnxruntime's errors that blame the machine or the moment, and not the model.
_CIRCUMSTANTIAL = re.compile(
    r"(?i)bad_alloc|bad allocation|allocate|memory ?error|out of memory|mmap|thread ?pool|pthread"
    r"|errno|errcode|error code|system error|open files|no such file|no_suchfile|doesn't exist"
    r"|no space|permission|failed to open|_stream"
)
_QUIET = {"intra_op_num_threads": 1, "log_severity_level": 4}


def widened_size(model: InstalledModel) -> int:
    """The model's size once onnxruntime has widened its half-precision weights, as on a CPU."""
    halves = {t[3:] for t in model.tensor_index() if t.data_type == onnx.FLOAT16}
    return model.size + sum(size for _, _, size in halves)


class Making:
    def __init__(self, model: InstalledModel, options: Options, draft: Path) -> None:
        self._model = model
        self._options = options
        self._scratch = draft / "scratch"
        self._pools: dict[str, Pool] = {}  # By the name of their data file.
        self._saved: dict[str, tuple[Interface, int]] = {}  # Each graph's interface and size.
        self._runner: ChildRunner | LocalRunner | None = None
        # The key has the manifest's hashes, so damage would outlive a reinstall and spread to
        # other venvs. The check runs while the child works.
        self._checking = model.hashing(model.weights)
        self.folder = draft / os.urandom(4).hex()
        self.refused: dict[str, Refusal] = {}
        self.unshared: dict[str, int] = {}
        self.peak_memory = 0

    def run(self) -> dict[str, FileEntry]:
        """Write the files and describe them. There are none if every graph was refused."""
        model = self._model
        self._scratch.mkdir()
        try:
            for graph in model.graphs:
                self._attempt(graph, self._save)
            for _ in self._checking:
                pass
            data: dict[str, FileEntry] = {}
            with _meanwhile(lambda: data.update(self._describe_data()), self._flush_data):
                for graph in self._saved:
                    self._attempt(graph, self._prove)
                self._stop_runner()
            shutil.rmtree(self._scratch)
            if len(self.refused) < len(model.graphs):
                return self._complete(data)
        finally:
            self._stop_runner()
        shutil.rmtree(self.folder, ignore_errors=True)
        return {}

    def _complete(self, data: dict[str, FileEntry]) -> dict[str, FileEntry]:
        """Add the refused graphs and the other files, so that the folder is the whole model."""
        model = self._model
        for graph in self.refused:
            self._add_as_installed(graph)
        others = {name: file for name, file in model.files.items() if name not in model.weights}
        for name in others:
            model.copy(name, below(self.folder, name))
        if self.refused:  # Their tensors have joined the data files.
            data = self._describe_data()
        return {**describe_files(self.folder, model.graphs), **data, **others}

    def _describe_data(self) -> dict[str, FileEntry]:
        return describe_files(self.folder, self._pools)

    def _flush_data(self) -> None:
        if sys.platform != "win32":  # There onnxruntime cannot open a file that is being flushed.
            for pool in self._pools.values():
                flush(pool.path)

    def _attempt(self, graph: str, step: Callable[[str], None]) -> None:
        """Take one step for one graph. Note a refusal if the model is the cause, or else raise."""
        try:
            step(graph)
        except OutOfMemoryError as error:
            self._stop_runner()
            self.refused[graph] = Refusal(reason=str(error), memory=error.needed)
        except (OrtError, UnprovenError, WireError) as error:
            self._rule_out_the_machine()
            cause = " ".join(str(error).split())[-300:]
            reason = (
                f"onnxruntime {self._options.ort.__version__} cannot save it and load it back "
                f"({cause})."
            )
            # Another caller may bring the operator. Of several graphs, the rest are worth keeping.
            needs_operator = lacks_operator(error) and len(self._model.graphs) == 1
            if isinstance(error, OrtError) and (
                needs_operator or _CIRCUMSTANTIAL.search(str(error))
            ):
                advice = "Check the custom operators, the cache and the limits of this process."
                raise CacheUnavailableError(f"{reason} {advice}") from None
            self.refused[graph] = Refusal(reason=f"{reason} Try a later onnxruntime.", memory=None)

    def _save(self, graph: str) -> None:
        saved, data = self._scratch / "saved.onnx", self._scratch / "saved.data"
        source, entries = source_of(self._model, graph, self._options.ort, self._copy)
        path = self._scratch / "source.onnx" if isinstance(source, bytes) else Path(source)
        if isinstance(source, bytes):
            path.write_bytes(source)
        entries["session.optimized_model_external_initializers_file_name"] = data.name
        if self._options.entries.get(NO_PREPACKING) != "1":
            entries["session.save_external_prepacked_constant_initializers"] = "1"
        request = _request(path, entries, optimized_model_filepath=str(saved))
        request["as bytes"] = isinstance(source, bytes)
        data.unlink(missing_ok=True)
        try:
            interface = self._started().open(request, self._checking)
        except OrtError as error:
            if not (lacks_operator(error) and self._options.is_given):
                raise
            self._stop_runner()  # The caller's options may have it, and they cannot leave here.
            self._runner = self._local_runner()
            interface = self._runner.open(request, self._checking)
        self._started().close_session()

        data.touch()
        parsed = Message.model(saved.read_bytes())
        pool, location = self._pool_for(graph)
        size = repair(parsed, interface, data, pool, location)
        require_sound_names(parsed)
        size += below(self.folder, graph).write_bytes(parsed.encode())
        self._saved[graph] = interface, size

    def _prove(self, graph: str) -> None:
        """Load the result with optimization on, as a library that is given the folder will."""
        runner, (interface, size) = self._started(), self._saved[graph]
        before = private_memory(runner.pid)
        require_same_interface(
            interface, runner.open(_request(below(self.folder, graph), {}), iter(()))
        )
        private = private_memory(runner.pid) - before
        runner.close_session()
        if private > max(size // 2, _LEAST_WORTH_A_WARNING):
            self.unshared[graph] = private

    def _add_as_installed(self, graph: str) -> None:
        parsed = Message.model(self._model.read(graph))
        pool, location = self._pool_for(graph)
        for tensor in list(external_tensors(parsed, graph)):
            span = span_of(self._model, tensor.file)
            with open_file(span.path) as file:
                offset = pool.add(file, Range(span.offset + tensor.offset, tensor.size))
            tensor.message.store({**tensor.entries, "location": location, "offset": str(offset)})
        below(self.folder, graph).write_bytes(parsed.encode())

    def _pool_for(self, graph: str) -> tuple[Pool, str]:
        """The graphs of one folder share a pool. onnxruntime refuses a location with `..`."""
        folder, model = posixpath.dirname(graph), self._model
        first = next(name for name in model.graphs if posixpath.dirname(name) == folder)
        beside = (name for name in model.entry["data"] if posixpath.dirname(name) == folder)
        name = next(beside, f"{first}.data")
        if name not in self._pools:
            is_coarse = sys.platform == "win32" and not is_at_least(self._options.ort, 1, 23)
            alignment = WINDOWS_GRANULE if is_coarse else PAGE
            self._pools[name] = Pool(below(self.folder, name), alignment)
        return self._pools[name], posixpath.basename(name)

    def _copy(self, names: list[str]) -> Path:
        folder = self._scratch / "copy"
        for name in names:
            if not below(folder, name).exists():
                self._model.copy(name, below(folder, name))
        return folder

    def _started(self) -> ChildRunner | LocalRunner:
        if self._runner is None and not self._options.custom_operators:
            self._runner = ChildRunner.start(self._options, self._scratch, self._checking)
        self._runner = self._runner or self._local_runner()
        return self._runner

    def _local_runner(self) -> LocalRunner:
        graphs = (Message.model(self._model.read(name)) for name in self._model.graphs)
        factor = _MEMORY_FACTORS[any(graph.may_have_subgraphs for graph in graphs)]
        return LocalRunner(self._options, int(factor * widened_size(self._model)))

    def _stop_runner(self) -> None:
        if self._runner:
            self._runner.stop()
            self.peak_memory, self._runner = max(self.peak_memory, self._runner.peak), None

    def _rule_out_the_machine(self) -> None:
        """Raise the OSError behind a failure, if there is one. onnxruntime does not pass it on.

        This needs the scratch folder, some space in it, and more descriptors than a save does.
        """
        with ExitStack() as files:
            for name in ("saved.onnx", "saved.data") * 4:
                files.enter_context((self._scratch / name).open("ab")).write(bytes(BLOCK))


@contextmanager
def _meanwhile(*tasks: Callable[[], None]) -> Iterator[None]:
    """Run each task on a thread of its own during the block, and raise what any of them raised."""
    errors: list[Exception] = []

    def run(task: Callable[[], None]) -> None:
        try:
            task()
        except Exception as error:
            errors.append(error)

    with ExitStack() as threads:
        for task in tasks:
            (thread := threading.Thread(target=run, args=(task,))).start()
            threads.callback(thread.join)
        yield
    if errors:
        raise errors[0]


def _request(path: Path, entries: dict[str, str], **attributes: object) -> Request:
    settings = {"entries": entries, "attributes": {**_QUIET, **attributes}}
    return {"path": str(path), "as bytes": False, **settings}

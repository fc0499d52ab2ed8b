"""A temporary folder with models installed in it, and the jobs that open them there."""

import importlib.util
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from .._archive.content import Content, SourceFile
from .._convert.externalize import write_files
from .._convert.structure import ScannedModel
from .._release.write import loader_files
from ..runtime._shared import cache
from ..runtime._shared.disk import is_in_memory
from ..runtime._shared.errors import WeightsError
from . import workloads
from .arrays import Feed
from .worker import Job, run_once
from .workloads import Feeds


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder on disk, which is also removed when the process is told to stop."""
    parent, on_disk = Path(tempfile.gettempdir()), Path("/var/tmp")
    # Many systems keep /tmp in RAM, where the loader would refuse to fill a cache.
    if is_in_memory(parent) and os.access(on_disk, os.W_OK) and not is_in_memory(on_disk):
        parent = on_disk
    try:
        with (
            _exiting_on_sigterm(),
            tempfile.TemporaryDirectory(
                prefix="hatch-weights-", dir=parent, ignore_cleanup_errors=True
            ) as name,
        ):
            yield Path(name)
    except OSError as error:
        raise WeightsError(
            f"{error.filename or parent} cannot be written: {error.strerror}. Set TMPDIR to a "
            "folder with room for five times the model."
        ) from None


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """By default SIGTERM ends Python at once, and no `with` block cleans up."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def size_on_disk(folder: Path) -> int:
    """The bytes of all files below a folder, which need not exist."""
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def write_loader(folder: Path) -> None:
    """Put a copy of this version's loader in a folder."""
    write_files(folder, {n: Content([text]) for n, text in loader_files().items()}, "", quiet=True)


class ScratchInstall:
    """A folder to install models in, with a cache of its own. It makes the jobs that run them."""

    def __init__(self, folder: Path, loader: str = "app/_weights") -> None:
        if not importlib.util.find_spec("onnxruntime"):
            raise WeightsError("Running a model needs onnxruntime. Run `pip install onnxruntime`.")
        self.folder, self.site, self.cache = folder, folder / "site", folder / "cache"
        self.loader = loader  # The loader's folder, relative to `site`.

    def source_path(self, graph: ScannedModel) -> Path:
        """A path that onnxruntime can open. It refuses linked data, so such a model is copied."""
        assert isinstance(graph.file, SourceFile)
        path = graph.file.path.absolute()
        places = {path.parent.resolve() / name: blob for name, blob in graph.data_files.items()}
        if all(
            isinstance(blob, SourceFile) and blob.path.resolve() == at and at.stat().st_nlink < 2
            for at, blob in places.items()
        ):
            return path
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        blobs = {"source.onnx": graph.file, **graph.data_files}
        write_files(folder, {name: Content.of(b) for name, b in blobs.items()}, "", quiet=True)
        return folder / "source.onnx"

    def generate_inputs(self, graph: Path, fix: str) -> tuple[Feed | None, str]:
        """Inputs that a graph runs on, or else None and advice. `fix` says where real ones go."""
        found = run_once(self._job("generating_inputs", path=graph)).runs[0]
        if found["feed"] is not None:
            return found["feed"], ""
        return None, (
            f"no generated inputs worked ({found['problem']}). Save real ones with numpy.savez, "
            f"and {fix}. It needs: {found['needs']}"
        )

    def stock_job(self, paths: Mapping[str, Path], feeds: Feeds) -> Job:
        """A job that opens these graphs with stock onnxruntime."""
        return self._job("stock", paths=paths, feeds=feeds)

    def packaged_job(self, model: str, mode: str, feeds: Feeds) -> Job:
        """A job that opens an installed model with its loader."""
        where = {"site": str(self.site), "loader": self.loader}
        return self._job("packaged", **where, model=model, mode=mode, feeds=feeds)

    def _job(self, workload: str, **arguments: object) -> Job:
        environment = {
            cache.VARIABLE: str(self.cache),
            "HATCH_WEIGHTS_OFFLINE": "1",  # Only what was installed here is to be tested.
            "PYTHONDONTWRITEBYTECODE": "",  # The loader gets bytecode, as after `pip install`.
        }
        return Job(f"{workloads.__name__}:{workload}", arguments, environment)

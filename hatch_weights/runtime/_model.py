"""The loader's interface: `load`, `names` and `Model`.

All of the loader is imported with this module. Imported later, a part could come from another
version of the app, or be cut off by a fork.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ._files import catalog
from ._files.copies import path_of, span_of
from ._files.installed import InstalledModel, ReplacedError
from ._files.mapping import Views, prefetch
from ._files.store import Span
from ._files.tensors import Tensors
from ._ort import inventory
from ._ort.entry import Entry
from ._ort.session import open_folder, open_session
from ._shared.disk import below
from ._shared.fork import forks_delayed

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from onnxruntime import InferenceSession, SessionOptions  # type: ignore[import-untyped, unused-ignore]


def names() -> list[str]:
    """The names of the models, in the order of models.yaml."""
    with forks_delayed():
        return catalog.names()


def load(name: str) -> Model:
    """Open a model. This checks the sizes of its files and reads no weights."""
    with forks_delayed():
        return Model(catalog.find(name))


def _unpickle(name: str, fingerprint: str) -> Model:
    model = load(name)
    if model._installed.fingerprint != fingerprint:
        raise ReplacedError(name)
    return model


class Model:
    """One version of a shipped model: after an upgrade it gives its own weights or an error.

    Get one from `load`. It can be pickled, and used in a `with` block.
    """

    def __init__(self, installed: InstalledModel) -> None:
        self._installed = installed
        self._views = Views(installed)
        self._tensors: Tensors | None = None
        self._prepared: Entry | None = None

    @property
    def name(self) -> str:
        return self._installed.name

    @property
    def graphs(self) -> list[str]:
        """The names of the model's .onnx files, from its folder."""
        return list(self._installed.graphs)

    @property
    def path(self) -> Path:
        """The model's only .onnx file, with its data and the other files beside it."""
        return self.files[self._installed.choose_graph(None)]

    @property
    def files(self) -> Mapping[str, Path]:
        """Every file in the model's folder, by its name there."""
        return _Files(self._installed)

    @property
    def tensors(self) -> Mapping[str, NDArray[Any]]:
        """The initializers and Constants, as read-only arrays over the mapped files."""
        if self._tensors is None:
            index = self._installed.tensor_index()
            self._tensors = Tensors(self.name, index, self._views.by_number)
        return self._tensors

    def view(self, name: str) -> memoryview:
        """A read-only view of one of `files`. It stays valid after the model is closed."""
        return self._views.by_name(name)

    def session(
        self,
        mode: Literal["auto", "prepared", "mapped", "plain"] = "auto",
        options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
        *,
        graph: str | None = None,
    ) -> InferenceSession:
        """Make a new onnxruntime session. After a fork, make one in each child.

        Args:
            mode: `prepared` optimizes once into a cache and maps that: full speed, shared memory.
                `mapped` maps the installed files, but infers more slowly. `plain` is onnxruntime's
                defaults. For an externalized model on the CPU, `auto` takes `prepared`, or else
                whichever of the others suits the model. For anything else it takes `plain`.
            options: Honoured, and free to be used again.
            providers: As for InferenceSession. The default is the CPU.
            graph: One of `graphs`. Needless where there is only one.
        """
        chosen = self._installed.choose_graph(graph)
        with forks_delayed():
            made, self._prepared = open_session(self._installed, chosen, mode, options, providers)
        return made

    def folder(self, mode: Literal["auto", "prepared", "plain"] = "auto") -> Path:
        """A folder with the model's files, for a library that opens the graphs itself.

        No pruning of the cache removes it while this process lives. Do not write to it.

        Args:
            mode: `prepared` gives graphs whose weights any InferenceSession on the CPU shares.
                `plain` gives the files as installed. `auto` takes `prepared` for an externalized
                model, unless that cannot be had or onnxruntime has a GPU provider.
        """
        with forks_delayed():
            folder, self._prepared = open_folder(self._installed, mode)
        return folder

    def prefetch(self) -> None:
        """Page the weights in now: the prepared ones, if the last session or folder was so."""
        if self._prepared and (record := self._prepared.record()):
            folder = self._prepared.files(record)
            for name, file in record["files"].items():
                prefetch(Span(below(folder, name), 0, file["size"]))
        else:
            for name in self._installed.weights:
                self.view(name)  # Keeps the mapping, and so the pages that it is about to get.
                prefetch(span_of(self._installed, name))

    def verify(self) -> None:
        """Check the model's files and its cache entries by SHA-256, or raise WeightsError."""
        for name in self._installed.files:
            self._installed.require_size(name)
        for _ in self._installed.hashing(self._installed.files):
            pass
        inventory.verify(self._installed)

    def close(self) -> None:
        """Let go of the mappings. Each is unmapped when its last view or array is gone."""
        self._views.clear()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[[str, str], Model], tuple[str, str]]:
        return _unpickle, (self.name, self._installed.fingerprint)

    def __repr__(self) -> str:
        return f"<Model {self.name!r} in {self._installed.store.root}>"


class _Files(Mapping[str, Path]):
    def __init__(self, installed: InstalledModel) -> None:
        self._installed = installed

    def __getitem__(self, name: str) -> Path:
        with forks_delayed():
            return path_of(self._installed, name)

    def __contains__(self, name: object) -> bool:
        return name in self._installed.files  # Without extracting it.

    def __iter__(self) -> Iterator[str]:
        return iter(self._installed.files)

    def __len__(self) -> int:
        return len(self._installed.files)

    def __repr__(self) -> str:
        return f"<files {list(self)}>"

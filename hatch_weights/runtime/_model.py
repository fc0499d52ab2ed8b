"""The loader's interface: `load`, `open_model`, `names` and `Model`.

Everything but `_prepare` is imported with this module. Imported later, a part could come from
another version of the app.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from . import _catalog, _inventory
from ._copies import path_of, span_of
from ._files import ModelFiles, ReplacedError
from ._folder import open_folder
from ._mapping import Views, prefetch
from ._options import CPU, has_providers
from ._process import import_onnxruntime, is_memory_low_everywhere, require_choice
from ._session import Graph, Request, open_session
from ._shared.fork import forks_delayed
from ._store import Span
from ._tensors import Tensors
from ._unlisted import open_path

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from onnxruntime import InferenceSession, SessionOptions  # type: ignore[import-untyped, unused-ignore]


def names() -> list[str]:
    """The names of the models, in the order of models.yaml."""
    with forks_delayed():
        return _catalog.names()


def load(name: str) -> Model:
    """Open a model. This checks the sizes of its files and reads no weights."""
    with forks_delayed():
        return Model(_catalog.find(name))


def open_model(path: str | os.PathLike[str]) -> Model:
    """Open an .onnx file, or a folder of them, that no build has seen. Nothing is written there."""
    with forks_delayed():
        return Model(open_path(Path(path)))


def _unpickle(address: str | Path, fingerprint: str) -> Model:
    model = load(address) if isinstance(address, str) else open_model(address)
    if model._files.fingerprint != fingerprint:
        raise ReplacedError(model.name)
    return model


class Model:
    """One version of a model: once its files are replaced, it gives its own weights or an error.

    Get one from `load` or `open_model`. It can be pickled, and used in a `with` block.
    """

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self._views = Views(files)
        self._tensors: Tensors | None = None
        self._cached: list[Path] = []  # What the last session or folder maps from the cache.

    @property
    def name(self) -> str:
        return self._files.name

    @property
    def graphs(self) -> list[str]:
        """The names of the model's .onnx files, from its folder."""
        return list(self._files.graphs)

    @property
    def path(self) -> Path:
        """The model's only .onnx file, with its data and the other files beside it."""
        return self.files[self._files.choose_graph(None)]

    @property
    def files(self) -> Mapping[str, Path]:
        """Every file in the model's folder, by its name there."""
        return _Files(self._files)

    @property
    def tensors(self) -> Mapping[str, NDArray[Any]]:
        """The initializers and Constants, as read-only arrays over the mapped files."""
        if self._tensors is None:
            with forks_delayed():
                self._tensors = Tensors(self._files, self._views.by_name)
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
        provider_options: Sequence[dict[Any, Any]] | None = None,
        graph: str | None = None,
        memory: Literal["default", "low"] = "default",
    ) -> InferenceSession:
        """Make a new onnxruntime session. After a fork, make one in each child.

        Args:
            mode: `prepared` optimizes once into a cache and maps that: full speed, shared memory.
                `mapped` maps the installed files, but infers more slowly. `plain` is onnxruntime's
                defaults. On the CPU, `auto` takes `prepared` for a model with external data or
                with 8 MiB of weights, and falls back if it must. Otherwise it takes `plain`.
            options: Honoured, and free to be used again.
            providers: As for InferenceSession. The default is the CPU.
            provider_options: As for InferenceSession, with one item for each of `providers`.
            graph: One of `graphs`. Needless where there is only one.
            memory: With `low`, the session gives its activations back after each run.
        """
        chosen = Graph(self._files, self._files.choose_graph(graph))
        require_choice("mode", mode, "auto", "prepared", "mapped", "plain")
        require_choice("memory", memory, "default", "low")
        ort = import_onnxruntime()
        if not providers and not has_providers(options):
            providers = [CPU]

        def construct(model: object, options: SessionOptions) -> InferenceSession:
            return ort.InferenceSession(model, options, providers, provider_options)

        is_memory_low = memory == "low" or is_memory_low_everywhere(ort)
        request = Request(ort, chosen, mode, options, providers, provider_options, is_memory_low)
        session, self._cached = open_session(request, construct)
        return session

    def folder(self, mode: Literal["auto", "prepared", "plain"] = "auto") -> Path:
        """A folder with the model's files, for a library that opens the graphs itself.

        No pruning of the cache removes it while this process lives. Do not write to it.

        Args:
            mode: `prepared` gives graphs whose weights any InferenceSession on the CPU shares.
                `plain` gives the files as installed. `auto` takes `prepared` for an externalized
                model, unless that cannot be had or onnxruntime has a GPU provider.
        """
        with forks_delayed():
            folder, self._cached = open_folder(self._files, mode)
        return folder

    def prefetch(self) -> None:
        """Page the weights in now, with what the last session or folder maps from the cache."""
        for path in filter(Path.exists, self._cached):
            prefetch(Span.whole(path))
        for name in self._files.data if self._cached else self._files.weights:
            self.view(name)  # Keeps the mapping, and so the pages that it is about to get.
            prefetch(span_of(self._files, name))

    def verify(self) -> None:
        """Check the model's files and its cache entries by SHA-256, or raise WeightsError."""
        _inventory.verify(self.name, _inventory.entries_of(self._files))
        for name in self._files.files:
            self._files.require_size(name)
        self._files.check_hashes(self._files.files)

    def close(self) -> None:
        """Let go of the mappings. Each is unmapped when its last view or array is gone."""
        self._views.clear()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[..., Model], tuple[str | Path, str]]:
        return _unpickle, (self._files.path or self.name, self._files.fingerprint)

    def __repr__(self) -> str:
        return f"<Model {self.name!r} in {self._files.store.root}>"


class _Files(Mapping[str, Path]):
    """The mapping behind `Model.files`, which extracts a file from an archive only when asked."""

    def __init__(self, files: ModelFiles) -> None:
        self._files = files

    def __getitem__(self, name: str) -> Path:
        with forks_delayed():
            return path_of(self._files, name)

    def __contains__(self, name: object) -> bool:
        return name in self._files.files  # Without extracting it.

    def __iter__(self) -> Iterator[str]:
        return iter(self._files.files)

    def __len__(self) -> int:
        return len(self._files.files)

    def __repr__(self) -> str:
        return f"<files {list(self)}>"

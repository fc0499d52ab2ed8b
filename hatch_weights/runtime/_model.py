"""The loader's interface: `load`, `names` and `Model`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ._files import mapping
from ._files.shipped import Shipped, find, models_in
from ._files.store import Span, own_store
from ._files.tensors import Tensors
from ._ort import inventory
from ._ort.entry import Entry

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from onnxruntime import InferenceSession, SessionOptions  # type: ignore[import-untyped, unused-ignore]


def names() -> list[str]:
    """The names of the models, in the order of models.yaml."""
    return list(models_in(own_store()))


def load(name: str) -> Model:
    """Open a model. This checks the sizes of its files and reads no weights."""
    return Model(find(name))


class Model:
    """A shipped model. Get one from `load`. It can be pickled, and used in a `with` block."""

    def __init__(self, shipped: Shipped) -> None:
        self._shipped = shipped
        self._views = _Views(shipped)
        self._tensors: Tensors | None = None
        self._prepared: Entry | None = None

    @property
    def name(self) -> str:
        return self._shipped.name

    @property
    def path(self) -> Path:
        """The .onnx file, with its data and the other files beside it."""
        return self._shipped.path(self._shipped.entry["graphs"][0])

    @property
    def files(self) -> Mapping[str, Path]:
        """Every file in the model's folder, by its name there."""
        return _Files(self._shipped)

    @property
    def tensors(self) -> Mapping[str, NDArray[Any]]:
        """The initializers and Constants, as read-only arrays over the mapped files."""
        if self._tensors is None:
            index = self._shipped.tensor_index()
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
    ) -> InferenceSession:
        """Make a new onnxruntime session. After a fork, make one in each child.

        Args:
            mode: `prepared` optimizes once into a cache and maps that: full speed, shared memory.
                `mapped` maps the installed files and writes nothing, but infers more slowly.
                `plain` is onnxruntime's defaults. `auto` takes `prepared`, or else `mapped`, for
                an externalized model on the CPU, and `plain` for anything else.
            options: Honoured, and free to be used again.
            providers: As for InferenceSession. The default is the CPU.
        """
        from ._ort import session

        made, self._prepared = session.create(self._shipped, mode, options, providers)
        return made

    def prefetch(self) -> None:
        """Page the weights in now: those of the last session if it was a prepared one."""
        if self._prepared and (record := self._prepared.record()):
            folder = self._prepared.folder
            spans = [Span(folder / name, 0, f["size"]) for name, f in record["files"].items()]
        else:
            spans = [self._shipped.span(name) for name in self._shipped.model_files]
            for name in self._shipped.model_files:
                self.view(name)  # Keeps the mapping, and so the pages that it is about to get.
        for span in spans:
            mapping.prefetch(span)

    def verify(self) -> None:
        """Check the model's files and its cache entries by SHA-256, or raise WeightsError."""
        self._shipped.check_sizes()
        self._shipped.check_hashes(self._shipped.entry["files"])
        inventory.verify(self._shipped)

    def close(self) -> None:
        """Let go of the mappings. Each is unmapped when its last view or array is gone."""
        self._views.clear()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[[str], Model], tuple[str]]:
        return load, (self.name,)

    def __repr__(self) -> str:
        return f"<Model {self.name!r} in {self._shipped.store.root}>"


class _Views:
    """Kept apart from Model, so that `tensors` makes no cycle that would delay unmapping."""

    def __init__(self, shipped: Shipped) -> None:
        self._shipped = shipped
        self._open: dict[str, memoryview] = {}

    def by_name(self, name: str) -> memoryview:
        view = self._open.get(name)
        if view is None:
            view = self._open[name] = mapping.view(self._shipped.span(name))
        return view[:]  # The caller may release theirs.

    def by_number(self, number: int) -> memoryview:
        return self.by_name(self._shipped.model_files[number])

    def clear(self) -> None:
        self._open.clear()


class _Files(Mapping[str, Path]):
    def __init__(self, shipped: Shipped) -> None:
        self._shipped = shipped

    def __getitem__(self, name: str) -> Path:
        return self._shipped.path(name)

    def __contains__(self, name: object) -> bool:
        return name in self._shipped.entry["files"]  # Without extracting it.

    def __iter__(self) -> Iterator[str]:
        return iter(self._shipped.entry["files"])

    def __len__(self) -> int:
        return len(self._shipped.entry["files"])

    def __repr__(self) -> str:
        return f"<files {list(self)}>"

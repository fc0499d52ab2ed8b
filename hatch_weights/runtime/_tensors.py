"""A model's tensors as numpy arrays over the mapped files."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ._shared.errors import missing_dependency, unknown_name
from ._shared.fork import forks_delayed
from ._shared.log import warn_once
from ._shared.manifest import TensorEntry
from ._shared.onnx import DATA_TYPES, DataType

if TYPE_CHECKING:
    from numpy.typing import NDArray

_ML_DTYPES = ("bfloat16", "float8")


class Tensors(Mapping[str, "NDArray[Any]"]):
    """The mapping behind `Model.tensors`. `view` maps a file by its number in the index."""

    def __init__(
        self, model: str, index: Iterable[TensorEntry], view: Callable[[int], memoryview]
    ) -> None:
        self._model = model
        self._index = {entry.name: entry for entry in index}
        self._view = view

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._index:
            raise unknown_name("tensor", name, self._index, f"Model {self._model!r}")
        try:
            with forks_delayed():
                import numpy
        except ImportError as error:
            raise missing_dependency("numpy", "Reading a tensor", error) from None
        _, data_type, shape, file, offset, size = self._index[name]
        values = self._view(file)[offset : offset + size]
        kind = DATA_TYPES.get(data_type)
        if kind is None or kind.bits < 8:  # numpy cannot address less than a byte.
            return numpy.frombuffer(values, numpy.uint8)
        dtype = numpy.dtype(_scalar_type(kind))
        if not numpy.little_endian:
            dtype = dtype.newbyteorder("<")
        return numpy.frombuffer(values, dtype).reshape(shape)

    def __contains__(self, name: object) -> bool:
        return name in self._index

    def __iter__(self) -> Iterator[str]:
        return iter(self._index)

    def __len__(self) -> int:
        return len(self._index)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors of {self._model!r}>"


def _scalar_type(kind: DataType) -> Any:
    if not kind.name.startswith(_ML_DTYPES):
        return kind.name
    try:
        with forks_delayed():
            import ml_dtypes  # type: ignore[import-not-found, unused-ignore]

        return getattr(ml_dtypes, kind.name)
    except (ImportError, AttributeError):
        warn_once(
            f"{kind.name} tensors are given as their bits (uint{kind.bits}). "
            "Run `pip install --upgrade ml_dtypes` to get their values.",
        )
        return f"uint{kind.bits}"

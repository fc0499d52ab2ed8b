"""Write a model whose weights arrive one array at a time."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray

from .._archive.content import BLOCK, MemoryBlob, PieceReader, digest_of
from .._config.alignment import LayoutSettings
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.onnx import DATA_TYPES, STRING
from . import placement
from .conversion import Allocator, Report, make_report, reference_fields, rewrite
from .output import staged_output
from .placement import Placement, bytes_by_reason, inline_bytes
from .scan import scan
from .structure import Reference, Tensor
from .typed_values import pack_bits

_CODES = {kind.name: code for code, kind in DATA_TYPES.items()}


def write_model(
    model: onnx.ModelProto,
    tensors: Mapping[str, ArrayLike] | Iterable[tuple[str, ArrayLike]],
    destination: str | os.PathLike[str],
    *,
    min_tensor_size: int = 1024,
    alignment: int = 4096,
    shard_size: int | None = None,
) -> Report:
    """Write `model` with `tensors` as further initializers, as `externalize` would lay them out.

    Each array is released before the next is asked for, so the weights need not fit in memory.
    `model` is not changed. The output appears whole or not at all, and an exception from
    `tensors` passes through as it is.

    Raises:
        WeightsError: A name is repeated, an array has no ONNX type, or the output cannot be
            written or would destroy a file other than an earlier output.
    """
    settings = LayoutSettings(min_tensor_size, alignment, shard_size)
    destination = Path(destination)
    try:
        with staged_output(destination, alignment) as folder:
            writer = _ModelWriter(model, destination, folder, settings)
            source = iter(tensors.items() if isinstance(tensors, Mapping) else tensors)
            while pair := _next(source):
                writer.add(*pair)
                del pair
            return writer.finish()
    except _CallerError as wrapper:
        (failure,) = wrapper.args
    raise failure


class _CallerError(Exception):
    """Wraps an OSError from the caller's iterator, so that it is not reported as a write error."""


def _next(source: Iterator[tuple[str, ArrayLike]]) -> tuple[str, ArrayLike] | None:
    try:
        for name, array in source:
            return name, array
    except OSError as error:
        raise _CallerError(error) from None
    return None


class _ModelWriter:
    """Writes a model's tensors to data files one at a time, and then its graph."""

    def __init__(
        self, model: onnx.ModelProto, destination: Path, folder: Path, settings: LayoutSettings
    ) -> None:
        if not isinstance(model, onnx.ModelProto):
            raise WeightsError(
                f"{destination}: the model is a {type(model).__name__}. Pass an onnx.ModelProto, "
                "as onnx.helper.make_model returns."
            )
        self._destination = destination
        self._folder = folder
        self._allocator = Allocator(destination.name, settings)
        (folder / next(iter(self._allocator.sizes))).touch()  # It exists even if it stays empty.

        given = scan(
            MemoryBlob(f"The model for {destination}", model.SerializeToString()), _refuse_data_file
        )
        self._main = given.graphs[0]
        self._placement = Placement(given, settings.min_tensor_size)
        self._names = {tensor.name for tensor in given.tensors if tensor.graph is self._main}
        self._names.update(name for node in self._main.nodes for name in node.outputs)
        self._names.update(sparse.values.name for sparse in model.graph.sparse_initializer)
        places: dict[Tensor, Reference] = {}
        inline: dict[Tensor, str] = {}
        with PieceReader() as reader:
            for tensor in given.tensors:
                if reason := self._placement.reason(tensor):
                    inline[tensor] = reason
                elif tensor.values is not None:
                    places[tensor] = self._store(tensor.size, partial(reader.chunks, tensor.values))
        self._inline: Counter[str] = inline_bytes(given, inline)
        self._result = onnx.ModelProto.FromString(b"".join(rewrite(given, places).blocks()))

    def add(self, name: str, values: ArrayLike) -> None:
        if not isinstance(name, str) or not name:
            raise self._error(name, "has no usable name. Name each tensor with a string")
        if name in self._names:
            raise self._error(name, "is repeated. Give each tensor a name that is not yet in use")
        self._names.add(name)
        array = np.asarray(values)
        data_type = STRING if array.dtype.kind in "OSTU" else _CODES.get(array.dtype.name)
        if data_type is None:
            raise self._error(name, f"has the dtype {array.dtype}, which ONNX lacks. Convert it")
        tensor = self._result.graph.initializer.add(name=name, dims=array.shape)
        tensor.data_type = data_type
        if data_type == STRING:
            tensor.string_data.extend(self._strings(name, array))
            self._inline[placement.STRINGS] += sum(map(len, tensor.string_data))
            return
        size = DATA_TYPES[data_type].size(array.size)
        chunks = partial(_raw_chunks, array, data_type)
        if reason := self._placement.reason_for(self._main, name, data_type, array.shape, size):
            tensor.raw_data = b"".join(chunks())
            self._inline[reason] += size
        else:
            tensor.MergeFromString(reference_fields(self._store(size, chunks), size))

    def finish(self) -> Report:
        name = self._destination.name
        why = bytes_by_reason(self._inline, self._result.ByteSize())
        report = make_report({name: why}, self._allocator)
        (self._folder / name).write_bytes(self._result.SerializeToString())
        return report

    def _store(self, size: int, chunks: Callable[[], Iterable[bytes]]) -> Reference:
        place, padding = self._allocator.place(size, digest_of(chunks()))
        if padding is not None:
            with (self._folder / place.location).open("ab") as shard:
                shard.write(bytes(padding))
                shard.writelines(chunks())
        return place

    def _strings(self, name: str, array: NDArray[Any]) -> list[bytes]:
        items = array.ravel().tolist()
        if not all(isinstance(item, str | bytes) for item in items):
            raise self._error(name, "holds objects other than strings. Pass a numeric array")
        return [item.encode() if isinstance(item, str) else item for item in items]

    def _error(self, name: object, problem: str) -> WeightsError:
        return WeightsError(f"{self._destination}: tensor {name!r} {problem}.")


def _refuse_data_file(location: str) -> NoReturn:
    raise WeightsError(
        f"{location} cannot be found from a model in memory. Load the model with its external "
        "data, or remove the initializer and pass its values in `tensors`."
    )


def _raw_chunks(array: NDArray[Any], data_type: int) -> Iterator[bytes]:
    """Yield the values in row-major order and little-endian, whatever the array's layout."""
    bits = DATA_TYPES[data_type].bits
    chunks = (_little_endian(part).tobytes() for part in _parts(array))
    return pack_bits(chunks, bits) if bits < 8 else chunks


def _little_endian(array: NDArray[Any]) -> NDArray[Any]:
    order = array.dtype.byteorder
    return array.byteswap() if order == ">" or (order == "=" and not np.little_endian) else array


def _parts(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    if array.nbytes <= BLOCK:
        yield array
    elif rows := BLOCK // (array.nbytes // len(array)):
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
    else:
        for row in array:
            yield from _parts(row)

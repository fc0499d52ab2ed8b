"""A numpy array as the bytes of an ONNX tensor, without a copy of the whole."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._content import BLOCK
from ..runtime._shared.onnx import DATA_TYPES, STRING
from .typed import pack_bits

_CODES = {kind.name: code for code, kind in DATA_TYPES.items()}


def data_type_of(array: NDArray[Any]) -> int | None:
    """The ONNX data type of an array, or None if ONNX has none for it."""
    return STRING if array.dtype.kind in "OSTU" else _CODES.get(array.dtype.name)


def raw_size(array: NDArray[Any], data_type: int) -> int:
    """The bytes that an array takes in a data file, where small types are packed."""
    return -(-array.size * DATA_TYPES[data_type].bits // 8)


def raw_chunks(array: NDArray[Any], data_type: int) -> Iterator[bytes]:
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

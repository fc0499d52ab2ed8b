"""Compare the outputs of two runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


def difference(found: object, expected: object, tolerance: float = 0) -> str | None:
    """How two values differ by more than `tolerance * (1 + |expected|)`, if they do.

    The values may be arrays, or sequences and maps of arrays, which some graphs return.
    """
    first, second = list(_arrays(found)), list(_arrays(expected))
    if len(first) != len(second):
        return f"has {len(first)} parts instead of {len(second)}"
    for ours, theirs in zip(first, second, strict=True):
        if ours.shape != theirs.shape:
            return f"has the shape {list(ours.shape)} instead of {list(theirs.shape)}"
        if ours.dtype.kind in "fc" and theirs.dtype.kind in "fciub":
            is_close = np.isclose(ours, theirs, tolerance, tolerance, equal_nan=True)
            if not is_close.all():
                gap = np.abs(ours[~is_close] - theirs[~is_close].astype(np.result_type(ours, "d")))
                return f"differs by up to {gap.max():.3g} in {gap.size:,} of {ours.size:,} values"
        elif not np.array_equal(ours, theirs):
            return f"differs in {np.sum(ours != theirs):,} of {ours.size:,} values"
    return None


def _arrays(value: Any) -> Iterator[NDArray[Any]]:
    if isinstance(value, Mapping):
        for key in sorted(value):
            yield from _arrays(value[key])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _arrays(item)
    else:
        array = np.asarray(value)
        yield array.astype(str) if array.dtype.kind in "OS" else array

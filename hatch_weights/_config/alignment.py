"""How tensors are laid out in data files: the boundaries, and the settings that choose them."""

import operator
from dataclasses import dataclass

from ..runtime._shared.errors import WeightsError

PAGE = 4096
# onnxruntime before 1.23 maps only at multiples of 64 KiB on Windows, and copies otherwise.
# Aligning every tensor so would grow a model by up to a third, so only large ones get it.
LARGE_TENSOR = 1 << 20
LARGE_ALIGNMENT = 1 << 16
ALIGNMENTS = [1 << power for power in range(6, 31)]


@dataclass(frozen=True)
class LayoutSettings:
    """Which tensors go to data files, and how those files are laid out."""

    min_tensor_size: int = 1024
    alignment: int = PAGE
    shard_size: int | None = None

    def __post_init__(self) -> None:
        if _integer(self.min_tensor_size) < 0:
            raise _invalid("min_tensor_size", self.min_tensor_size, "a number of bytes, 0 or more")
        if _integer(self.alignment) not in ALIGNMENTS:
            raise _invalid(
                "alignment", self.alignment, "a power of two from 64 to 2**30, such as 4096"
            )
        if self.shard_size is not None and _integer(self.shard_size) < 1:
            raise _invalid("shard_size", self.shard_size, "a number of bytes above 0, or None")


def _integer(value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        return -1


def _invalid(argument: str, value: object, wanted: str) -> WeightsError:
    return WeightsError(f"{argument} is {value!r}. Give {wanted}.")

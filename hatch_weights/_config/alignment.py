"""How tensors are laid out in data files: the boundaries, and the settings that choose them."""

from dataclasses import dataclass
from numbers import Integral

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
            argument, wanted = "min_tensor_size", "a number of bytes, 0 or more"
        elif _integer(self.alignment) not in ALIGNMENTS:
            argument, wanted = "alignment", "a power of two from 64 to 2**30, such as 4096"
        elif self.shard_size is not None and _integer(self.shard_size) < 1:
            argument, wanted = "shard_size", "a number of bytes above 0, or None"
        else:
            return
        raise WeightsError(f"{argument} is {getattr(self, argument)!r}. Give {wanted}.")


def _integer(value: object) -> int:
    """The value of a Python or numpy integer, and -1 for anything else."""
    return int(value) if isinstance(value, Integral) else -1

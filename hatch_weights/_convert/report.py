"""What a conversion did."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..runtime._shared.units import format_size


@dataclass(frozen=True)
class Report:
    """Where the bytes of a written model are. `str()` gives a summary."""

    files: tuple[str, ...]
    """The names of the graph file and then of its data files, which are in the same folder."""
    external_bytes: int
    """The values in the data files, without padding."""
    inline_bytes: int
    """The size of the graph file."""
    padding_bytes: int
    duplicate_bytes: int
    """The bytes saved by storing identical tensors once."""
    inline_reasons: Mapping[str, int]
    """`inline_bytes` by the reason that they stayed, most first."""
    warning: str | None = field(init=False)
    """Set when over a tenth of the model stayed inline, and says why."""

    def __post_init__(self) -> None:
        total = self.inline_bytes + self.external_bytes + self.duplicate_bytes
        warning = None
        if self.inline_bytes * 10 > total:
            causes = ", ".join(
                f"{reason} ({format_size(size)})"
                for reason, size in self.inline_reasons.items()
                if size * 20 >= self.inline_bytes
            )
            warning = (
                f"{self.inline_bytes / total:.0%} of the model must stay inline, where processes "
                f"cannot share it: {causes or 'attributes of many kinds of node'}"
            )
        object.__setattr__(self, "warning", warning)

    def __str__(self) -> str:
        summary = (
            f"{self.files[0]}: {format_size(self.external_bytes)} external, "
            f"{format_size(self.inline_bytes)} inline, {format_size(self.padding_bytes)} padding"
        )
        if self.duplicate_bytes:
            summary += f", {format_size(self.duplicate_bytes)} of duplicates dropped"
        return f"{summary}\n{self.warning}" if self.warning else summary

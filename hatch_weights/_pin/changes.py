"""The changes that `pin` plans, and the writing of all of them or none."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .._archive.partial import replacing
from ..runtime._shared.errors import WeightsError


class Change(NamedTuple):
    """One value that is added (`old` is None), replaced, or removed (`new` is None)."""

    file: str
    key: str
    old: str | None
    new: str | None

    def __str__(self) -> str:
        if self.old and self.new:
            return f"{self.file}: {self.key}: {self.old} -> {self.new}"
        return f"{self.file}: {self.key}: {f'+ {self.new}' if self.new else f'- {self.old}'}"


@dataclass
class PinPlan:
    """Everything that pinning one project will change or report. Nothing has been written yet."""

    changes: list[Change] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # Sources that `--check` finds unpinned.
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    files: dict[Path, bytes] = field(default_factory=dict)  # The new content of each.


def rewrite_together(files: Mapping[Path, bytes]) -> None:
    """Give the files their new content. If one cannot be written, all stay as they were."""
    originals: dict[Path, bytes] = {}
    try:
        # Every new file is written before any is renamed, so a full disk leaves nothing to undo.
        with ExitStack() as renames:
            for path, content in files.items():
                renames.enter_context(replacing(path)).write_bytes(content)
                originals[path] = path.read_bytes()
    except BaseException as error:
        for written, original in originals.items():
            with suppress(OSError):
                if written.read_bytes() != original:
                    with replacing(written) as partial:
                        partial.write_bytes(original)
        if isinstance(error, OSError):
            raise WeightsError(
                f"{error.filename2 or path} cannot be written: {error.strerror}. Check it and "
                "its folder. No file was changed."
            ) from None
        raise

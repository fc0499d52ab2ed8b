"""A subcommand's report, as text and as JSON."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._release.release import BuildResult


@dataclass(frozen=True)
class Outcome:
    """What a subcommand prints, and whether it succeeded."""

    lines: list[str]  # For people.
    facts: dict[str, object]  # For --json.
    ok: bool = True

    @classmethod
    def from_builds(cls, builds: list[BuildResult], problems: list[str]) -> Outcome:
        """The report of a subcommand that writes wheels."""
        wheels = [str(path) for built in builds for path in built.artifacts]
        warnings = [warning for built in builds for warning in built.warnings]
        lines = [line for built in builds for line in (*built.notes, *map(str, built.artifacts))]
        facts: dict[str, object] = {"wheels": wheels, "warnings": warnings}
        facts.update({"error": "\n".join(problems)} if problems else {})
        return cls([*lines, *(f"warning: {text}" for text in warnings)], facts, not problems)


def bar(share: float, width: int = 20) -> str:
    """A text bar that is filled to `share`, from 0 to 1."""
    full, empty = "█·" if "utf" in (sys.stdout.encoding or "").lower() else "#."
    return (full * round(share * width)).ljust(width, empty)

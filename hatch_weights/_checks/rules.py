"""The release policy: no large model ships unless models.yaml lists it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from .._config.compose import models_section
from .._content import SourceFile
from .._convert.external import beside
from .._convert.scan import scan
from .._convert.structure import ScannedModel
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.units import format_size

PYPI_LIMIT = 100 << 20


def is_model(name: str) -> bool:
    return name.lower().endswith(".onnx")


@dataclass(frozen=True)
class Candidate:
    """A file that is about to ship without being listed as a model."""

    name: str  # In the artifact.
    source: str  # As models.yaml would list it.
    size: int
    scan: Callable[[], ScannedModel]

    @classmethod
    def on_disk(cls, name: str, file: SourceFile) -> Candidate:
        return cls(name, file.name, file.size, lambda: scan(file, beside(file)))

    def size_with_data(self) -> int:
        try:
            return self.scan().size
        except WeightsError:
            return self.size  # It is not ours to judge whether an unlisted file is a sound model.


def oversized(candidates: Iterable[Candidate], threshold: int) -> str | None:
    """What to tell the user if any of these is a model at or over the threshold."""
    found = [
        (candidate, size)
        for candidate in candidates
        if is_model(candidate.name) and (size := candidate.size_with_data()) >= threshold
    ]
    if not found:
        return None
    lines = [
        f"{candidate.name} ({format_size(size)}) is at or over the threshold of "
        f"{format_size(threshold)}, and would ship without being listed as a model."
        for candidate, size in found
    ]
    lines += ["Exclude it from the build, or add this to models.yaml:", ""]
    return "\n".join([*lines, models_section(candidate.source for candidate, _ in found)])

"""The models of a finished wheel, with each one's size, licence and origin."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from .._archive.reading import WheelFile
from .._archive.sbom import SbomFacts
from .._convert.structure import ScannedModel
from ..runtime._shared.errors import WeightsError
from . import gate, integrity, rules


@dataclass(frozen=True)
class ShippedModel:
    """One model of a wheel, as `inspect` shows it."""

    name: str  # For a graph that models.yaml does not list, its path in the wheel.
    size: int | None  # Of all its files. None if they are in a model wheel.
    license: str | None = None
    origin: str | None = None
    wheel: str | None = None  # The pin of that model wheel.


def models_in(path: Path) -> list[ShippedModel]:
    """The models of the wheel's manifests, and then any other ONNX graph in it."""
    models = []
    with WheelFile.at(path) as wheel:
        for problem in integrity.oversized_members(wheel):
            raise WeightsError(f"{path}: {problem}")
        unlisted = dict(wheel.members)
        recorded_origins = SbomFacts.from_members(wheel.members).origins
        for folder, listing in gate.find_manifests(wheel.members).items():
            for name, entry in listing["models"].items():
                # A model wheel's manifest has no origins. Its SBOM has them.
                origin = entry["origin"]["source"]
                if listing["version"]:
                    origin = recorded_origins.get(name, "not recorded")
                pin = entry["wheel"]
                size = None if pin else sum(file["size"] for file in entry["files"].values())
                required = f"{pin['name']}=={pin['version']}" if pin else None
                models.append(ShippedModel(name, size, entry["license"], origin, required))
                for member in gate.members_of(folder, name, entry).values():
                    unlisted.pop(member, None)
        for member, graph in rules.find_models(unlisted).items():
            size = graph.size if isinstance(graph, ScannedModel) else unlisted[member].size
            models.append(ShippedModel(member, size))
    return models

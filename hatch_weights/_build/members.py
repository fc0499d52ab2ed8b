"""Write the members that a plan adds: the models, the loader and the manifest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from .._archive.wheel import WheelWriter
from .._config.model import Config
from ..runtime._shared import manifest
from .placing import PlacedModel, planned_files
from .sources import is_executable

_LOADER = Path(__file__).parent.parent / "runtime"


def total_size(models: Sequence[PlacedModel]) -> int:
    """The bytes that `add_models` will write, before compression."""
    return sum(content.size for _, content, _ in planned_files(models))


def add_models(wheel: WheelWriter, models: Sequence[PlacedModel]) -> dict[str, manifest.ModelEntry]:
    """Write the models' files, and return their entries for the manifest."""
    executables = {
        each.members[name]
        for each in models
        for name, blob in each.model.resolved.companions.items()
        if any(is_executable(f.file.path) for f in each.model.resolved.local([blob]))
    }
    hashes = {
        member: wheel.add(member, content, compress=compress, executable=member in executables)
        for member, content, compress in planned_files(models)
    }
    return entries_of(models, hashes)


def entries_of(
    models: Sequence[PlacedModel], hashes: Mapping[str, str]
) -> dict[str, manifest.ModelEntry]:
    """The manifest's entries, given the SHA-256 of each member."""
    return {
        each.model.name: each.model.manifest_entry(
            {name: hashes[member] for name, member in each.members.items()}, each.paths
        )
        for each in models
    }


def loader_files() -> dict[str, bytes]:
    """The loader's source code, by each file's path from the loader's folder."""
    names = sorted(path.relative_to(_LOADER).as_posix() for path in _LOADER.rglob("*"))
    return {n: (_LOADER / n).read_bytes() for n in names if n.endswith((".py", ".typed"))}


def add_loader(
    wheel: WheelWriter, folder: str, config: Config, entries: Mapping[str, manifest.ModelEntry]
) -> None:
    """Write the loader into `folder`, with a manifest of the models in their listed order."""
    for name, text in loader_files().items():
        wheel.add_text(f"{folder}/{name}", text)
    # Installers unpack in this order, so a manifest on disk means that the rest is there.
    ordered = {model.name: entries[model.name] for model in config.models}
    wheel.add_text(f"{folder}/{manifest.NAME}", manifest.encode(manifest_of(config, ordered)))


def manifest_of(config: Config, entries: Mapping[str, manifest.ModelEntry]) -> manifest.Manifest:
    """The manifest of a wheel that holds these entries."""
    return manifest.Manifest(
        format=manifest.FORMAT,
        version=None,
        threshold=config.policy.threshold,
        alignment=config.policy.alignment,
        models=dict(entries),
    )

"""Write the files that a plan adds: the models, the loader and the manifest."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from .._archive.content import Content
from .._archive.wheel import WheelWriter
from .._config.model import Config
from .._convert.externalize import write_files
from ..runtime._shared import manifest
from .models import ModelPlan
from .placing import PlacedModel, place, planned_files

_LOADER = Path(__file__).parent.parent / "runtime"
Entries = Mapping[str, manifest.ModelEntry]  # By the model's name.


def total_size(models: Sequence[PlacedModel]) -> int:
    """The bytes that `add_models` will write, before compression."""
    return sum(file.content.size for file in planned_files(models).values())


def add_models(wheel: WheelWriter, models: Sequence[PlacedModel]) -> Entries:
    """Write the models' files, and return their entries for the manifest."""
    hashes = {
        member: wheel.add(member, content, compress=is_deflated, executable=is_executable)
        for member, (content, is_deflated, is_executable, _) in planned_files(models).items()
    }
    return entries_of(models, hashes)


def entries_of(models: Sequence[PlacedModel], hashes: Mapping[str, str]) -> Entries:
    """The manifest's entries, given the SHA-256 of each member."""
    return {
        each.model.name: each.model.manifest_entry(
            {name: hashes[member] for name, member in each.members.items()}, each.paths
        )
        for each in models
    }


def add_loader(wheel: WheelWriter, folder: str, config: Config, entries: Entries) -> None:
    """Write the loader and its manifest into a wheel's `folder`."""
    for name, text in _loader_with_manifest(config, entries).items():
        wheel.add_text(f"{folder}/{name}", text)


def write_loader_folder(folder: Path, model: ModelPlan) -> None:
    """Write the loader and one model to disk, as installing a wheel with them would."""
    config, placed = Config((model.config,), model.policy, folder.name), [place(model, ".")]
    files = {member: file.content for member, file in planned_files(placed).items()}
    entries = entries_of(placed, {member: content.sha256() for member, content in files.items()})
    for name, text in _loader_with_manifest(config, entries).items():
        files[name] = Content([text])
    write_files(folder, files, folder.name, quiet=True)


def loader_files() -> dict[str, bytes]:
    """The loader's source code, by each file's path from the loader's folder."""
    names = sorted(path.relative_to(_LOADER).as_posix() for path in _LOADER.rglob("*"))
    return {n: (_LOADER / n).read_bytes() for n in names if n.endswith((".py", ".typed"))}


def manifest_text(config: Config, entries: Entries, version: str | None = None) -> bytes:
    """The manifest of a wheel that holds these entries. Only a model wheel gives its version."""
    listing = manifest.Manifest(
        format=manifest.FORMAT,
        version=version,
        threshold=config.policy.threshold,
        alignment=config.policy.alignment,
        models=dict(entries),
    )
    return manifest.encode(listing)


def _loader_with_manifest(config: Config, entries: Entries) -> dict[str, bytes]:
    in_listed_order = {model.name: entries[model.name] for model in config.models}
    # Installers unpack in this order, so a manifest on disk means that the rest is there.
    return {**loader_files(), manifest.NAME: manifest_text(config, in_listed_order)}

"""Write a wheel that holds only models. Its version is a hash of its content."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import IO, NamedTuple
from urllib.parse import quote

from .._archive import deflate
from .._archive.listing import wheel_file_name
from .._archive.reading import SBOM
from .._archive.wheel import WheelWriter
from .._config.alignment import LARGE_ALIGNMENT, LARGE_TENSOR, PAGE
from .._config.model import Config
from .._progress import Progress
from ..runtime._shared import manifest
from . import model_metadata, sbom, write
from .models import plan_models
from .placing import PlacedModel, PlannedFile, planned_files
from .plan import plan_release
from .project import Project
from .resolve import ResolvedModel

# Part of the version's hash. Raise it when the zip writer would give other bytes for the same
# members, because one version must never name two different files.
_LAYOUT = 2
_WHEEL = b"Wheel-Version: 1.0\nGenerator: hatch-weights\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


class ModelWheel(NamedTuple):
    """A model wheel whose models have been hashed, so that its version is known."""

    version: str
    texts: Mapping[str, bytes]  # The members other than the models' files and RECORD.
    pinned: write.Entries  # For the app's manifest. They name this wheel and list no files.


def write_model_wheel(
    project: Project, name: str, models: Sequence[PlacedModel], output: IO[bytes]
) -> ModelWheel:
    """Write a model wheel to `output`. Its version, and so its file name, is known only then."""
    with Progress(name, write.total_size(models)) as progress:
        writer = WheelWriter(output, progress)
        wheel = _describe(project, name, models, write.add_models(writer, models))
    for member, text in wheel.texts.items():
        writer.add_text(member, text)
    writer.finish(f"{_dist_info(name, wheel.version)}/RECORD")
    return wheel


def pinned_entries(project: Project, models: Sequence[ResolvedModel]) -> write.Entries:
    """The app's manifest entries of the models that have wheels, without writing those wheels."""
    entries = dict(project.pinned)
    in_wheels = plan_models([m for m in models if m.config.wheel], project.config.policy)
    for name, placed in plan_release(project, in_wheels, None).model_wheels.items():
        hashes = {member: file.content.sha256() for member, file in planned_files(placed).items()}
        entries |= _describe(project, name, placed, write.entries_of(placed, hashes)).pinned
    return entries


def pins_of(config: Config, entries: write.Entries) -> list[manifest.WheelPin]:
    """The pin of each model that has a wheel, in the order of models.yaml."""
    return [pin for m in config.models if m.wheel and (pin := entries[m.name]["wheel"])]


def _describe(
    project: Project, name: str, models: Sequence[PlacedModel], entries: write.Entries
) -> ModelWheel:
    """Work out a model wheel's version, its metadata and the app's pins of it."""
    files, package = planned_files(models), manifest.package_of(name)
    version = _version_of(files, _texts(project.config, name, models, entries, "0"))
    texts, pinned = _texts(project.config, name, models, entries, version), {}

    # An sdist records the size too and writes no wheel, so it is an upper bound.
    sizes = {member: file.content.size for member, file in files.items()}
    sizes |= {member: len(text) for member, text in texts.items()}
    size = PAGE + sum(map(_most_in_archive, sizes, sizes.values()))
    digest = hashlib.sha256(texts[f"{package}/{manifest.NAME}"]).hexdigest()
    for model in (each.model.config for each in models):
        pin = manifest.WheelPin(
            name=name, version=version, extra=model.extra, app=str(project.name)
        )
        if model.download:
            url = model.download + quote(wheel_file_name(name, version))
            pin["download"] = manifest.Download(url=url, size=size, manifest_sha256=digest)
        entry = pinned[model.name] = entries[model.name].copy()
        entry.update({"graphs": [], "data": [], "files": {}, "wheel": pin})
        entry.update({"weight_bytes": 0, "free_dimensions": []})
    return ModelWheel(version, texts, pinned)


def _texts(
    config: Config, name: str, models: Sequence[PlacedModel], entries: write.Entries, version: str
) -> dict[str, bytes]:
    # Where a model lies in the project and how it is tested are in the app's manifest only, so
    # that moving a file or changing a test does not release the model again.
    own: write.Entries = {
        model: {**entry, "origin": {"source": model, "sha256": None}, "test": None}
        for model, entry in entries.items()
    }
    components = [
        sbom.model_component(each, entries[each.model.name], names_local_source=False)
        for each in models
    ]
    licenses = {model: entry["license"] for model, entry in entries.items()}
    license_files = model_metadata.license_files(models)
    package, info = manifest.package_of(name), _dist_info(name, version)
    return {
        f"{package}/__init__.py": b"",
        f"{package}/{manifest.NAME}": write.manifest_text(config, own, version),
        **{f"{info}/licenses/{p}": b"".join(c.blocks()) for p, c in license_files.items()},
        f"{info}/{SBOM}": sbom.encode(name, version, components),
        f"{info}/METADATA": model_metadata.compose(name, version, licenses, license_files),
        f"{info}/WHEEL": _WHEEL,
    }


def _version_of(planned: Mapping[str, PlannedFile], texts: Mapping[str, bytes]) -> str:
    """Hash the whole wheel. The models' files count through their hashes in the manifest."""
    files = [(member, file.is_deflated) for member, file in planned.items()]
    compressor = _compressor_fingerprint() if any(each for _, each in files) else None
    hashes = [(member, hashlib.sha256(text).hexdigest()) for member, text in texts.items()]
    digest = manifest.fingerprint(_LAYOUT, files, compressor, hashes)
    # PyPI refuses a local version such as +abc, and some tools hold each part in 32 bits.
    parts = (int(digest[at : at + 8], 16) >> 1 for at in (0, 8, 16))
    return ".".join(map(str, (0, *parts)))


def _compressor_fingerprint() -> str:
    """Identify the compressor: some Pythons use zlib-ng, whose output differs from zlib's."""
    sample = " ".join(str(number**3 % 9973) for number in range(10_000)).encode()
    return hashlib.sha256(b"".join(deflate.deflated([sample], is_portable=True))).hexdigest()


def _most_in_archive(name: str, size: int) -> int:
    """The most that a member takes, with its padding, its two headers and its line in RECORD."""
    padding = LARGE_ALIGNMENT if size >= LARGE_TENSOR else PAGE
    return size + size // 1000 + padding + 4 * len(name.encode()) + 512


def _dist_info(name: str, version: str) -> str:
    return f"{name.replace('-', '_')}-{version}.dist-info"

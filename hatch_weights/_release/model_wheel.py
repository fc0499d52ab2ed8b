"""Write a wheel that holds only models. Its version is a hash of its content."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO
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
from .placing import planned_files
from .plan import ModelWheelPlan, plan_release
from .project import Project
from .resolve import ResolvedModel

# Part of the version's hash. Raise it when the zip writer would give other bytes for the same
# members, because one version must never name two different files.
_LAYOUT = 2
_WHEEL = b"Wheel-Version: 1.0\nGenerator: hatch-weights\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


@dataclass(frozen=True)
class ModelWheel:
    """A model wheel whose models have been hashed, so that its version is known."""

    plan: ModelWheelPlan
    listing: manifest.Manifest
    entries: Mapping[str, manifest.ModelEntry]  # As they would be in the app's own wheel.
    texts: Mapping[str, bytes]  # The members other than the models' files and RECORD.

    @property
    def file_name(self) -> str:
        return wheel_file_name(self.plan.name, str(self.listing["version"]))

    def pinned_entries(self, app: str) -> dict[str, manifest.ModelEntry]:
        """The entries for the app's manifest, which name this wheel instead of listing files."""
        pinned: dict[str, manifest.ModelEntry] = {}
        for each in self.plan.models:
            name, extra = each.model.name, each.model.config.extra
            version = str(self.listing["version"])
            pin = manifest.WheelPin(name=self.plan.name, version=version, extra=extra, app=app)
            if address := each.model.config.download:
                pin["download"] = self._download(address)
            entry = pinned[name] = self.entries[name].copy()
            entry.update({"graphs": [], "data": [], "files": {}, "wheel": pin})
            entry.update({"weight_bytes": 0, "free_dimensions": []})
        return pinned

    def _download(self, address: str) -> manifest.Download:
        """What the loader needs to fetch this wheel from a folder's address, and to verify it."""
        text = self.texts[f"{manifest.package_of(self.plan.name)}/{manifest.NAME}"]
        sizes = {name: file.content.size for name, file in planned_files(self.plan.models).items()}
        sizes |= {name: len(text) for name, text in self.texts.items()}
        # An sdist records this too and writes no wheel, so the size is an upper bound.
        size = PAGE + sum(_most_in_archive(name, size) for name, size in sizes.items())
        digest = hashlib.sha256(text).hexdigest()
        url = address + quote(self.file_name)
        return manifest.Download(url=url, size=size, manifest_sha256=digest)


def write_model_wheel(config: Config, plan: ModelWheelPlan, output: IO[bytes]) -> ModelWheel:
    """Write a model wheel to `output`. Its version, and so its file name, is known only then."""
    with Progress(plan.name, write.total_size(plan.models)) as progress:
        writer = WheelWriter(output, progress)
        wheel = _with_metadata(config, plan, write.add_models(writer, plan.models))
    for member, text in wheel.texts.items():
        writer.add_text(member, text)
    writer.finish(f"{_dist_info(plan.name, str(wheel.listing['version']))}/RECORD")
    return wheel


def pinned_entries(project: Project, models: Sequence[ResolvedModel]) -> write.Entries:
    """The app's manifest entries of the models that have wheels, without writing those wheels."""
    config, entries = project.config, dict(project.pinned)
    in_wheels = plan_models([model for model in models if model.config.wheel], config.policy)
    for plan in plan_release(project, in_wheels, None).model_wheels:
        hashes = {name: file.content.sha256() for name, file in planned_files(plan.models).items()}
        wheel = _with_metadata(config, plan, write.entries_of(plan.models, hashes))
        entries.update(wheel.pinned_entries(str(project.name)))
    return entries


def pins_of(config: Config, entries: write.Entries) -> list[manifest.WheelPin]:
    """The pin of each model that has a wheel, in the order of models.yaml."""
    return [pin for m in config.models if m.wheel and (pin := entries[m.name]["wheel"])]


def _with_metadata(
    config: Config, plan: ModelWheelPlan, entries: Mapping[str, manifest.ModelEntry]
) -> ModelWheel:
    # Where a model lies in the project and how it is tested are in the app's manifest only, so
    # that moving a file or changing a test does not release the model again.
    own: dict[str, manifest.ModelEntry] = {
        name: {**entry, "origin": {"source": name, "sha256": None}, "test": None}
        for name, entry in entries.items()
    }
    listing = write.manifest_of(config, own)
    components = [
        sbom.model_component(each, entries[each.model.name], names_local_source=False)
        for each in plan.models
    ]
    licenses = {name: entry["license"] for name, entry in entries.items()}
    license_files = model_metadata.license_files(plan.models)

    def texts_for(version: str) -> dict[str, bytes]:
        package, info = manifest.package_of(plan.name), _dist_info(plan.name, version)
        return {
            f"{package}/__init__.py": b"",
            f"{package}/{manifest.NAME}": manifest.encode({**listing, "version": version}),
            **{f"{info}/licenses/{p}": b"".join(c.blocks()) for p, c in license_files.items()},
            f"{info}/{SBOM}": sbom.encode(plan.name, version, components),
            f"{info}/METADATA": model_metadata.compose(plan.name, version, licenses, license_files),
            f"{info}/WHEEL": _WHEEL,
        }

    listing["version"] = version = _version_of(plan, texts_for("0"))
    return ModelWheel(plan, listing, entries, texts_for(version))


def _version_of(plan: ModelWheelPlan, texts: Mapping[str, bytes]) -> str:
    """Hash the whole wheel. The models' files count through their hashes in the manifest."""
    files = [(member, file.is_deflated) for member, file in planned_files(plan.models).items()]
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

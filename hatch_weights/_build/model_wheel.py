"""Write a wheel that holds only models. Its version is a hash of its content."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO

from .._archive import deflate
from .._archive.sbom import PATH as SBOM_PATH
from .._archive.wheel import WheelWriter
from .._checks.gate import wheel_file_name
from .._config.model import Config
from .._progress import Progress
from ..runtime._shared import manifest
from . import members, model_metadata, sbom
from .placing import planned_files
from .plan import ModelWheelPlan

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
            entry = pinned[name] = self.entries[name].copy()
            entry.update({"graphs": [], "data": [], "files": {}, "wheel": pin})
            entry.update({"tensors": [], "free_dimensions": []})
        return pinned


def write_model_wheel(config: Config, plan: ModelWheelPlan, output: IO[bytes]) -> ModelWheel:
    """Write a model wheel to `output`. Its version, and so its file name, is known only then."""
    with Progress(plan.name, members.total_size(plan.models)) as progress:
        writer = WheelWriter(output, progress)
        wheel = _with_metadata(config, plan, members.add_models(writer, plan.models))
    for member, text in wheel.texts.items():
        writer.add_text(member, text)
    writer.finish(f"{_dist_info(plan.name, str(wheel.listing['version']))}/RECORD")
    return wheel


def describe_model_wheel(config: Config, plan: ModelWheelPlan) -> ModelWheel:
    """Compute a model wheel's version and manifest without writing the wheel."""
    hashes = {member: content.sha256() for member, content, _ in planned_files(plan.models)}
    return _with_metadata(config, plan, members.entries_of(plan.models, hashes))


def _with_metadata(
    config: Config, plan: ModelWheelPlan, entries: Mapping[str, manifest.ModelEntry]
) -> ModelWheel:
    # Where a model lies in the project and how it is tested are in the app's manifest only, so
    # that moving a file or changing a test does not release the model again.
    own: dict[str, manifest.ModelEntry] = {
        name: {**entry, "origin": {"source": name, "sha256": None}, "test": None}
        for name, entry in entries.items()
    }
    listing = members.manifest_of(config, own)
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
            f"{info}/{SBOM_PATH}": sbom.encode(plan.name, version, components),
            f"{info}/METADATA": model_metadata.compose(plan.name, version, licenses, license_files),
            f"{info}/WHEEL": _WHEEL,
        }

    listing["version"] = version = _version_of(plan, texts_for("0"))
    return ModelWheel(plan, listing, entries, texts_for(version))


def _version_of(plan: ModelWheelPlan, texts: Mapping[str, bytes]) -> str:
    """Hash the whole wheel. The models' files count through their hashes in the manifest."""
    files = [(member, is_deflated) for member, _, is_deflated in planned_files(plan.models)]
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


def _dist_info(name: str, version: str) -> str:
    return f"{name.replace('-', '_')}-{version}.dist-info"

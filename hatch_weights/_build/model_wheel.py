"""A wheel that holds only models. Its bytes, and so its version, depend on nothing but them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO

from .._archive import metadata
from .._archive.wheel import WheelWriter
from .._checks.gate import wheel_file_name
from .._config.model import Config
from .._progress import Progress
from ..runtime._shared import manifest
from . import members
from .placing import planned_files
from .plan import ModelWheelPlan

# Raise this when the same models would give other bytes, since a version is never used twice.
_LAYOUT = 1
_WHEEL = b"Wheel-Version: 1.0\nGenerator: hatch-weights\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


@dataclass(frozen=True)
class ModelWheel:
    plan: ModelWheelPlan
    listing: manifest.Manifest
    entries: Mapping[str, manifest.ModelEntry]  # As they would be in the app's own wheel.

    @property
    def file_name(self) -> str:
        return wheel_file_name(self.plan.name, str(self.listing["version"]))

    def pinned_entries(self, app: str) -> dict[str, manifest.ModelEntry]:
        """What the app's manifest says of these models."""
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
    package = manifest.package_of(plan.name)
    with Progress(plan.name, members.size_of(plan.models)) as progress:
        writer = WheelWriter(output, progress)
        wheel = _describe(config, plan, members.add_models(writer, plan.models))
    version = str(wheel.listing["version"])
    writer.add_text(f"{package}/__init__.py", b"")
    writer.add_text(f"{package}/{manifest.NAME}", manifest.encode(wheel.listing))
    licences = dict.fromkeys(e["license"] for e in wheel.entries.values() if e["license"])
    fields = [("Summary", f"ONNX models: {', '.join(wheel.entries)}")]
    if licences:
        fields.append(("License", ", ".join(licences)))
    info = f"{plan.name.replace('-', '_')}-{version}.dist-info"
    writer.add_text(f"{info}/METADATA", metadata.compose(plan.name, version, fields))
    writer.add_text(f"{info}/WHEEL", _WHEEL)
    writer.finish(f"{info}/RECORD")
    return wheel


def describe_model_wheel(config: Config, plan: ModelWheelPlan) -> ModelWheel:
    """What `write_model_wheel` would return, for the cost of hashing alone."""
    hashes = {member: content.sha256() for member, content, _ in planned_files(plan.models)}
    return _describe(config, plan, members.entries_of(plan.models, hashes))


def _describe(
    config: Config, plan: ModelWheelPlan, entries: Mapping[str, manifest.ModelEntry]
) -> ModelWheel:
    # Where a model came from and how it is tested are the app's affair, and stay in its manifest.
    own: dict[str, manifest.ModelEntry] = {
        name: {**entry, "origin": {"source": name, "sha256": None}, "test": None}
        for name, entry in entries.items()
    }
    listing = members.manifest_of(config, own)
    deflated = [member for member, _, compress in planned_files(plan.models) if compress]
    digest = manifest.fingerprint(_LAYOUT, plan.name, listing, deflated)
    # PyPI refuses a local version such as +abc, and some tools hold each part in 32 bits.
    parts = (int(digest[at : at + 8], 16) >> 1 for at in (0, 8, 16))
    listing["version"] = ".".join(map(str, (0, *parts)))
    return ModelWheel(plan, listing, entries)

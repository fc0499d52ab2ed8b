"""What a finished wheel says of its models, in its manifests and in its SBOM."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..runtime._shared import manifest
from ..runtime._shared.errors import WeightsError
from .content import Blob, read_all
from .reading import REBUILD, SBOM, installed_path

# The names of the CycloneDX properties that are read back from an SBOM.
ALLOWED_LICENSES = "hatch-weights:policy:licenses"
ORIGIN = "hatch-weights:origin"


class ListedModel(NamedTuple):
    """One model of a manifest."""

    name: str
    entry: manifest.ModelEntry
    members: Mapping[str, str]  # The wheel's member for each of the model's files.
    alignment: int
    origin: str

    @property
    def graphs(self) -> list[str]:
        return [self.members[graph] for graph in self.entry["graphs"]]


@dataclass(frozen=True)
class Listing:
    """The models that a wheel lists. It is empty for a wheel that hatch-weights did not build."""

    manifests: Mapping[str, manifest.Manifest] = field(default_factory=dict)  # By folder.
    models: list[ListedModel] = field(default_factory=list)
    allowed_licenses: tuple[str, ...] | None = None  # The `policy.licenses` of its build.

    @classmethod
    def read(cls, members: Mapping[str, Blob]) -> Listing:
        manifests, models = find_manifests(members), []
        allowed_licenses, origins = _read_sbom(members)
        for folder, each in manifests.items():
            for name, entry in each["models"].items():
                if "sources" in entry:
                    raise WeightsError(
                        "This is an editable wheel, which only points at the models. Build a "
                        "standard wheel."
                    )
                origin = entry["origin"]["source"]
                if each["version"]:  # A model wheel's manifest has no origins. Its SBOM has them.
                    origin = origins.get(name) or "not recorded"
                places = members_of(folder, name, entry)
                models.append(ListedModel(name, entry, places, each["alignment"], origin))
        return cls(manifests, models, allowed_licenses)

    @property
    def members(self) -> set[str]:
        """The members of every listed model, with its companion files."""
        return {member for model in self.models for member in model.members.values()}

    @property
    def pins(self) -> list[manifest.WheelPin]:
        """The pins of the models that are in model wheels."""
        return [pin for model in self.models if (pin := model.entry["wheel"])]

    @property
    def is_model_wheel(self) -> bool:
        return any(each["version"] for each in self.manifests.values())

    @property
    def loader(self) -> str | None:
        """The loader's folder in an app's wheel, relative to site-packages."""
        folders = (folder for folder, each in self.manifests.items() if not each["version"])
        return next(map(installed_path, folders), None)


def find_manifests(members: Mapping[str, Blob]) -> dict[str, manifest.Manifest]:
    """The manifests of a wheel by folder: the app's `_weights`, or a model wheel's package."""
    found = {}
    for member, blob in members.items():
        folder, name = posixpath.split(member)
        if name == manifest.NAME and re.fullmatch(r".*/_weights|(_[^/]*)?_weights", folder):
            found[folder] = manifest.decode(read_all(blob), member, REBUILD)
    return found


def members_of(folder: str, model: str, entry: manifest.ModelEntry) -> dict[str, str]:
    """The wheel's member for each of a model's files."""
    places = ((name, manifest.member_of(model, entry, name)) for name in entry["files"])
    return {name: posixpath.normpath(f"{folder}/{place}") for name, place in places}


def wheel_file_name(project: str, version: str) -> str:
    """The file name of a model wheel."""
    return f"{project.replace('-', '_')}-{version}-py3-none-any.whl"


def _read_sbom(members: Mapping[str, Blob]) -> tuple[tuple[str, ...] | None, dict[str, str | None]]:
    """The allowed licences, and each model's origin. Wheels before 0.3 have no SBOM."""
    member = next(
        (name for name in members if re.fullmatch(rf"[^/]+\.dist-info/{SBOM}", name)), None
    )
    if member is None:
        return None, {}
    try:
        document = json.loads(read_all(members[member]))
        policy = _property(document["metadata"], ALLOWED_LICENSES)
        origins = {each["name"]: _property(each, ORIGIN) for each in document["components"]}
        return None if policy is None else tuple(map(str, json.loads(policy))), origins
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise WeightsError(f"{member} is damaged ({error!r}). {REBUILD}") from None


def _property(holder: Any, name: str) -> str | None:
    values = (each["value"] for each in holder.get("properties", ()) if each["name"] == name)
    return next(map(str, values), None)

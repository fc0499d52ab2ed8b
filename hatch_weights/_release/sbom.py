"""The CycloneDX 1.6 SBOM of a wheel: its models with their licences, origins and hashes.

It has no timestamp, and its serial number is a hash, so the same build gives the same bytes.
"""

import json
import posixpath
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, urlsplit

from .._archive.content import Blob, Content
from .._archive.listing import ALLOWED_LICENSES, ORIGIN
from .._archive.metadata import Metadata
from .._archive.reading import SBOM
from .._checks import rules
from .._checks.licenses import spdx_expression
from .._config.model import Policy
from .._config.urls import without_logins
from .._config.values import hub_address
from .._convert.structure import ScannedModel
from ..runtime._shared.manifest import ModelEntry
from . import source_hashes
from .models import ModelPlan
from .placing import PlacedModel

Component = dict[str, Any]
_MODEL = "machine-learning-model"
_TOOL = "hatch-weights"


def app_sbom(
    metadata: Metadata,
    loader: str,
    models: Sequence[PlacedModel],
    entries: Mapping[str, ModelEntry],
    kept: Mapping[str, Blob],
    policy: Policy,
) -> tuple[str, bytes]:
    """The member and the text of the SBOM in an app's wheel.

    `models` are those in that wheel, and `entries` also has the models of its model wheels.
    `kept` are the backend's members that stay, among which there may be unlisted graphs.
    """
    from importlib.metadata import version

    release = version(_TOOL)
    listed = {member for placed in models for member in placed.members.values()}
    others = {member: blob for member, blob in kept.items() if member not in listed}
    components = [
        *(model_component(each, entries[each.model.name]) for each in models),
        *(
            _unlisted_model(member, graph)
            for member, graph in rules.find_models(others).items()
            if isinstance(graph, ScannedModel)
        ),
        *_model_wheels(entries),
        {
            "type": "library",
            "bom-ref": "loader",
            "name": _TOOL,
            "version": release,
            "description": "The loader of hatch-weights, copied into the wheel.",
            "evidence": {"occurrences": [{"location": loader}]},
        },
    ]
    member = f"{posixpath.dirname(metadata.member)}/{SBOM}"
    return member, encode(metadata.name, metadata.version, components, policy.licenses, release)


def encode(
    name: str,
    version: str,
    components: Sequence[Component],
    allowed_licenses: Sequence[str] | None = None,
    tool_version: str | None = None,
) -> bytes:
    """Serialize the SBOM of one wheel.

    A model wheel gives no `tool_version`, or each upgrade of hatch-weights would release it again.
    """
    project = _package(name, version)
    tool = {"type": "application", "name": _TOOL}
    if tool_version:
        tool["version"] = tool_version
    metadata: Component = {"tools": {"components": [tool]}, "component": project}
    if allowed_licenses is not None:  # `check` reads this when it runs outside the project.
        allowed = list(map(without_logins, allowed_licenses))
        metadata |= _property(ALLOWED_LICENSES, json.dumps(allowed))
    serial_number = uuid.uuid5(uuid.NAMESPACE_URL, json.dumps([metadata, components]))
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": serial_number.urn,  # GitHub's attestations need one.
        "version": 1,
        "metadata": metadata,
        "components": components,
        "dependencies": [
            {"ref": project["bom-ref"], "dependsOn": [each["bom-ref"] for each in components]}
        ],
    }
    return json.dumps(document, indent=1).encode() + b"\n"


def model_component(
    placed: PlacedModel, entry: ModelEntry, *, names_local_source: bool = True
) -> Component:
    """Describe a listed model: its files as components, and its source files as ancestors."""
    model = placed.model
    component = _model(model.name, entry)
    if model.config.source.kind == "path" and not names_local_source:
        component |= _property(ORIGIN, "a local source")
    hashes = {name: file["sha256"] for name, file in entry["files"].items()}
    if len(entry["graphs"]) == 1:
        component |= _hashes(hashes[entry["graphs"][0]])
    component["components"] = [_file(placed.members[name], hashes[name]) for name in hashes]
    component["pedigree"] = {"ancestors": list(_source_files(model, hashes))}
    return component


def _source_files(model: ModelPlan, shipped_hashes: Mapping[str, str]) -> Iterator[Component]:
    """The graphs and data as they were before any conversion, by their names in the model."""
    resolved = model.resolved
    graphs = {name: graph.file for name, graph in resolved.graphs.items()}
    for name, blob in {**graphs, **resolved.data}.items():
        fetched = resolved.fetched.get(blob)
        known = shipped_hashes[name] if model.action == "copied" else fetched and fetched.sha256
        yield _file(name, known or source_hashes.sha256_of(blob))


def _unlisted_model(member: str, graph: ScannedModel) -> Component:
    hashes = {b.name: Content.of(b).sha256() for b in (graph.file, *graph.data_files.values())}
    return {
        "type": _MODEL,
        "bom-ref": f"unlisted-model:{member}",
        "name": member,
        "description": "A model of the package that models.yaml does not list. It ships unchanged.",
        **_hashes(hashes[graph.file.name]),
        "components": [_file(name, sha256) for name, sha256 in hashes.items()],
    }


def _model_wheels(entries: Mapping[str, ModelEntry]) -> list[Component]:
    """The model wheels that the app requires. The hashes of their models are in their own SBOMs."""
    wheels: dict[str, Component] = {}
    for name, entry in sorted(entries.items()):
        if pin := entry["wheel"]:
            wheel = wheels.setdefault(pin["name"], _package(pin["name"], pin["version"]))
            wheel.setdefault("components", []).append(_model(name, entry))
            if download := pin.get("download"):
                wheel |= _distribution(download["url"])
    return list(wheels.values())


def _model(name: str, entry: ModelEntry) -> Component:
    component: Component = {"type": _MODEL, "bom-ref": f"model:{name}", "name": name}
    if license := entry["license"]:
        expression = spdx_expression(license)
        stated = {"expression": expression} if expression else {"license": {"name": license}}
        component["licenses"] = [stated]
    origin = entry["origin"]["source"]
    if origin.lower().startswith(("http://", "https://")):
        component |= _distribution(origin)
    elif origin.startswith("hf://"):
        component |= _hub_identity(origin)
    return component | _property(ORIGIN, origin)


def _hub_identity(address: str) -> Component:
    """The web address of a source on Hugging Face, and for a model repository its purl."""
    place = hub_address(address)
    revision, path = quote(place.revision or "main", safe=""), quote(place.path.rstrip("/"))
    repository = place.repo if place.kind == "model" else f"{place.kind}s/{place.repo}"
    view = "tree" if place.is_folder else "resolve"
    # The hub's own address and never HF_ENDPOINT, so that a mirror does not change the wheel.
    found = _distribution(f"https://huggingface.co/{repository}/{view}/{revision}/{path}")
    if place.kind == "model":
        found["purl"] = f"pkg:huggingface/{place.repo}@{revision}#{path}".removesuffix("#")
    return found


def _distribution(url: str) -> Component:
    """Where a component can be downloaded. CycloneDX takes only a URL that is fully escaped."""

    def escaped(text: str) -> str:
        text = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", text)
        return quote(text, safe="%/:?&=@+,;", errors="surrogateescape")

    parts = urlsplit(url)  # The host stays as it is, since an IPv6 address has brackets.
    url = parts._replace(path=escaped(parts.path), query=escaped(parts.query)).geturl()
    return {"externalReferences": [{"type": "distribution", "url": url}]}


def _package(name: str, version: str) -> Component:
    purl = f"pkg:pypi/{name}@{quote(version)}"
    return {"type": "library", "bom-ref": purl, "name": name, "version": version, "purl": purl}


def _file(name: str, sha256: str) -> Component:
    return {"type": "file", "name": name, **_hashes(sha256)}


def _hashes(sha256: str) -> Component:
    return {"hashes": [{"alg": "SHA-256", "content": sha256}]}


def _property(name: str, value: str) -> Component:
    return {"properties": [{"name": name, "value": value}]}

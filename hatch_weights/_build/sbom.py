"""The CycloneDX 1.6 SBOM of a wheel: its models with their licences, origins and hashes.

It has no timestamp and no serial number, so that the same build gives the same bytes.
"""

from __future__ import annotations

import json
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from .._archive import sbom
from .._archive.metadata import Metadata
from .._checks import rules
from .._checks.licenses import spdx_expression
from .._config.model import Policy
from .._content import Blob, Content
from .._convert.structure import ScannedModel
from ..runtime._shared.manifest import ModelEntry
from .models import ModelPlan
from .placing import PlacedModel

Component = dict[str, Any]
_MODEL = "machine-learning-model"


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
            "name": "hatch-weights",
            "version": version("hatch-weights"),
            "description": "The loader of hatch-weights, copied into the wheel.",
            "evidence": {"occurrences": [{"location": loader}]},
        },
    ]
    member = f"{posixpath.dirname(metadata.member)}/{sbom.PATH}"
    return member, encode(metadata.name, metadata.version, components, policy.licenses)


def encode(
    name: str,
    version: str,
    components: Sequence[Component],
    allowed_licenses: Sequence[str] | None = None,
) -> bytes:
    """Serialize the SBOM of one wheel."""
    project = _package(name, version)
    metadata: Component = {"component": project}
    if allowed_licenses is not None:  # `check` reads this when it runs outside the project.
        metadata |= _property(sbom.ALLOWED_LICENSES, json.dumps(list(allowed_licenses)))
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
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
        component |= _property(sbom.ORIGIN, "a local source")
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
        yield _file(name, known or Content.of(blob).sha256())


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
    return list(wheels.values())


def _model(name: str, entry: ModelEntry) -> Component:
    component: Component = {"type": _MODEL, "bom-ref": f"model:{name}", "name": name}
    if license := entry["license"]:
        expression = spdx_expression(license)
        stated = {"expression": expression} if expression else {"license": {"name": license}}
        component["licenses"] = [stated]
    origin = entry["origin"]["source"]
    if origin.lower().startswith(("http://", "https://")):
        url = quote(origin, safe="%/:?&=@+,;[]", errors="surrogateescape")
        component["externalReferences"] = [{"type": "distribution", "url": url}]
    return component | _property(sbom.ORIGIN, origin)


def _package(name: str, version: str) -> Component:
    purl = f"pkg:pypi/{name}@{quote(version)}"
    return {"type": "library", "bom-ref": purl, "name": name, "version": version, "purl": purl}


def _file(name: str, sha256: str) -> Component:
    return {"type": "file", "name": name, **_hashes(sha256)}


def _hashes(sha256: str) -> Component:
    return {"hashes": [{"alg": "SHA-256", "content": sha256}]}


def _property(name: str, value: str) -> Component:
    return {"properties": [{"name": name, "value": value}]}

"""Decide what ships for each model."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from .. import _names
from .. import _paths
from .._config.load import report
from .._config.model import Policy
from .._content import Content
from .._convert.conversion import plan_conversion
from .._checks.rules import Candidate, oversized
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.manifest import FileEntry
from ..runtime._shared.manifest import ModelEntry
from ..runtime._shared.manifest import Origin
from ..runtime._shared.manifest import TensorEntry
from ..runtime._shared.units import format_size
from .index import tensor_index
from .resolve import Resolved


@dataclass(frozen=True)
class ModelPlan:
    resolved: Resolved
    action: Literal["externalized", "repacked", "copied"]
    graph: str
    data: list[str]
    files: Mapping[str, Content]  # Everything in the model's folder.
    tensors: list[TensorEntry]
    external_bytes: int
    warnings: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.resolved.config.name

    @property
    def inline_bytes(self) -> int:
        return self.files[self.graph].size

    @property
    def origin(self) -> Origin:
        source = self.resolved.config.source
        is_anchored = source.kind == "path" and _paths.is_anchored(source.address)
        shown = posixpath.basename(source.address) if is_anchored else source.public
        return Origin(source=shown, sha256=self.resolved.graph.sha256)

    def summary(self) -> str:
        action = "copied as it is" if self.action == "copied" else self.action
        sizes = self.resolved.model.size, self.external_bytes, self.inline_bytes
        size, external, inline = map(format_size, sizes)
        return f"{self.name}: {size}, {action} ({external} external, {inline} inline)"

    def manifest_entry(self, hashes: Mapping[str, str]) -> ModelEntry:
        config = self.resolved.config
        return ModelEntry(
            graphs=[self.graph],
 paths={}, wheel=None, test=None,
            data=self.data,
            files={n: FileEntry(size=c.size, sha256=hashes[n]) for n, c in self.files.items()},
            origin=self.origin,
            license=config.license,
            externalize=config.externalize,
            reason=config.reason,
            free_dimensions=self.resolved.model.free_dimensions,
            tensors=self.tensors,
        )


def plan_models(models: list[Resolved], policy: Policy) -> list[ModelPlan]:
    plans, problems = [], []
    for resolved in models:
        try:
            plans.append(_plan(resolved, policy))
        except WeightsError as error:
            problems.append((resolved.config.where, str(error)))
    if problems:
        raise report(problems)
    return plans


def _plan(resolved: Resolved, policy: Policy) -> ModelPlan:
    config, model = resolved.config, resolved.model
    graph = f"{config.name}.onnx"
    warnings = resolved.warnings
    is_wanted = config.externalize == "always" or model.size >= policy.threshold
    action: Literal["externalized", "repacked", "copied"]
    if config.externalize != "never" and (is_wanted or model.data_files):
        action = "externalized" if is_wanted else "repacked"
        conversion = plan_conversion(model, graph, policy.settings)
        weights = list(conversion.files.items())
        places, external = conversion.places, conversion.report.external_bytes
        if conversion.report.warning:
            warnings += (f"{config.name}: {conversion.report.warning}",)
    else:
        action = "copied"
        weights = [(n, Content.of(b)) for n, b in [(graph, model.file), *model.data_files.items()]]
        places = {tensor: tensor.reference for tensor in model.tensors if tensor.reference}
        external = model.size - model.file.size

    companions = [(name, Content.of(fetched.file)) for name, fetched in resolved.companions.items()]
    _require_distinct([name for name, _ in weights + companions])
    _refuse_hidden_models(resolved, policy)
    data = [name for name, _ in weights[1:]]
    index = tensor_index(model, weights[0][1], data, places)
    files = dict(weights + companions)
    return ModelPlan(resolved, action, graph, data, files, index, external, warnings)


def _require_distinct(names: list[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if problem := _names.unsafe_path(name):
            raise WeightsError(f"{name!r} is unsafe as a file name: {problem}. Rename it.")
        if (key := _names.folded(name)) in seen:
            raise _clash(seen[key], name)
        seen[key] = name
    for key, name in seen.items():
        while key := posixpath.dirname(key):
            if key in seen:
                raise _clash(seen[key], name)


def _clash(first: str, second: str) -> WeightsError:
    return WeightsError(
        f"{first!r} and {second!r} would clash in the model's folder, where case is ignored. "
        "Give the one under `files` another `name`."
    )


def _refuse_hidden_models(resolved: Resolved, policy: Policy) -> None:
    candidates = [Candidate.on_disk(n, fetched.file) for n, fetched in resolved.companions.items()]
    if error := oversized(candidates, policy.threshold):
        raise WeightsError(f"files: {error}")

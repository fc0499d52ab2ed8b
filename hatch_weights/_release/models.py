"""Decide the files of each model: convert it, or copy it as it is."""

import os
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Literal

from .._archive.content import Blob, Content
from .._archive.deflate import is_worth_deflating
from .._checks import licenses, rules
from .._config import urls
from .._config.load import config_error
from .._config.model import ModelConfig, Policy
from .._config.names import case_folded, path_problem
from .._config.paths import is_anchored
from .._convert.conversion import plan_conversion
from .._convert.structure import Reference, Tensor
from ..runtime._shared.errors import WeightsError, format_size
from ..runtime._shared.manifest import FileEntry, ModelEntry, Origin, TestEntry
from .ignored import ignored_file_problems
from .project import Project
from .resolve import ResolvedModel, resolve

Action = Literal["externalized", "repacked", "copied"]


@dataclass(frozen=True)
class ModelPlan:
    """Every file that one model ships as, and how it was made from the source."""

    resolved: ResolvedModel
    policy: Policy
    action: Action
    data: list[str]
    files: Mapping[str, Content]  # Everything in the model's folder, the graphs first.
    places: Mapping[Tensor, Reference]
    external_bytes: int
    warnings: tuple[str, ...]

    @property
    def config(self) -> ModelConfig:
        return self.resolved.config

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def graphs(self) -> list[str]:
        return list(self.resolved.graphs)

    @property
    def inline_bytes(self) -> int:
        return sum(self.files[graph].size for graph in self.graphs)

    @property
    def layout(self) -> rules.Layout:
        scans = list(self.resolved.graphs.values())
        name = self.config.source.public if self.resolved.is_folder else scans[0].file.name
        sizes = [self.files[name].size for name in self.data]
        return rules.Layout(
            name, scans, self.places, self.inline_bytes, sizes, self.config.keep_path
        )

    @cached_property
    def deflated(self) -> frozenset[str]:
        """The files that are worth compressing in a wheel."""
        names = {n for n, c in self.files.items() if is_worth_deflating(c, self.policy.compression)}
        if (
            sum(self.files[name].size for name in self.data if name not in names)
            > self.inline_bytes
        ):
            # Most of the model is stored uncompressed. Store the graphs too, so that the loader
            # can map the whole model from the archive.
            names -= set(self.graphs)
        return frozenset(names)

    def summary(self) -> str:
        """The line that a build prints for this model."""
        action = "copied as it is" if self.action == "copied" else self.action
        sizes = self.resolved.size, self.external_bytes, self.inline_bytes
        size, external, inline = map(format_size, sizes)
        return f"{self.name}: {size}, {action} ({external} external, {inline} inline)"

    def manifest_entry(self, hashes: Mapping[str, str], paths: Mapping[str, str]) -> ModelEntry:
        """The model's entry in the manifest, given the SHA-256 of each of its files."""
        entry = _entry_without_files(self.resolved)
        entry["data"], entry["paths"] = self.data, dict(paths)
        entry["files"] = {
            name: FileEntry(size=content.size, sha256=hashes[name])
            for name, content in self.files.items()
        }
        return entry


def source_entry(model: ResolvedModel) -> ModelEntry:
    """The model's entry in the manifest of an editable install, which points at its sources."""
    files = {**{name: graph.file for name, graph in model.graphs.items()}, **model.companions}
    sources = {name: os.path.abspath(model.fetched[blob].file.path) for name, blob in files.items()}
    return {**_entry_without_files(model), "sources": sources}


def _entry_without_files(model: ResolvedModel) -> ModelEntry:
    config, source, test = model.config, model.config.source, None
    if config.test:
        budget, has_inputs = config.test.max_private_memory, bool(config.test.inputs)
        test = TestEntry(max_private_memory=budget, has_inputs=has_inputs)
    is_absolute = source.kind == "path" and is_anchored(source.address)
    shown = posixpath.basename(source.address.rstrip("/")) if is_absolute else source.public
    fetched = None if model.is_folder else model.fetched.get(model.weights[0])
    dimensions = (each for graph in model.graphs.values() for each in graph.free_dimensions)
    tensors = (tensor for graph in model.graphs.values() for tensor in graph.tensors)
    return ModelEntry(
        graphs=list(model.graphs),
        data=[],
        files={},
        paths={},
        wheel=None,
        origin=Origin(source=shown, sha256=fetched.sha256 if fetched else None),
        license=config.license and urls.without_logins(config.license),
        externalize=config.externalize,
        reason=config.reason and urls.without_logins(config.reason),
        test=test,
        free_dimensions=list(dict.fromkeys(dimensions)),
        weight_bytes=sum(tensor.size for tensor in tensors if tensor.graph and tensor.values),
    )


def plan_project(project: Project, models: Iterable[ModelConfig] | None = None) -> list[ModelPlan]:
    """Fetch, scan and plan the models of a release, by default all that the project can build.

    This needs no wheel, so a bad model fails a build early.
    """
    licenses.require_allowed(project.config.models, project.config.policy.licenses)
    resolved = resolve(project, models)
    if problems := list(ignored_file_problems(project, resolved)):
        raise config_error(problems)
    return plan_models(resolved, project.config.policy)


def plan_models(models: Iterable[ResolvedModel], policy: Policy) -> list[ModelPlan]:
    """Plan each model, and raise WeightsError if any plan breaks the policy."""
    plans, problems = [], []
    for resolved in models:
        config = resolved.config
        try:
            plans.append(plan := plan_model(resolved, policy))
        except WeightsError as error:
            problems.append((config.where, str(error)))
            continue
        listing = rules.ListedSettings(config.externalize, config.reason, policy.alignment)
        broken = rules.layout_problems(plan.layout, policy.threshold, listing)
        problems += [(config.where, problem) for problem in broken]
    if problems:
        raise config_error(problems)
    return plans


def _action_for(resolved: ResolvedModel, policy: Policy) -> Action:
    config = resolved.config
    if config.externalize == "never":
        return "copied"
    if config.externalize == "always" or rules.reaches_threshold(resolved.size, policy.threshold):
        return "externalized"
    if config.keep_path:
        # A small kept model is copied, unless a subgraph has external tensors: onnxruntime refuses
        # to read those from a hard-linked file, and uv installs by hard link.
        tensors = (tensor for graph in resolved.graphs.values() for tensor in graph.tensors)
        return "repacked" if any(t.reference and t.is_nested for t in tensors) else "copied"
    return "repacked" if resolved.data else "copied"


def plan_model(resolved: ResolvedModel, policy: Policy) -> ModelPlan:
    """Decide one model's files, without checking them against the policy."""
    config, action = resolved.config, _action_for(resolved, policy)
    graphs = {name: Content.of(graph.file) for name, graph in resolved.graphs.items()}
    data: list[tuple[str, Content]] = []
    places: dict[Tensor, Reference] = {}
    warnings, external = [], 0
    if action == "copied":
        data = [(name, Content.of(blob)) for name, blob in resolved.data.items()]
        places.update(rules.Layout.unconverted(list(resolved.graphs.values())).places)
        external = sum(content.size for _, content in data)
    # onnxruntime refuses a location with `..`, so only graphs in one folder can share their data.
    for folder in dict.fromkeys(map(posixpath.dirname, graphs)) if action != "copied" else ():
        group = {
            posixpath.basename(name): graph
            for name, graph in resolved.graphs.items()
            if posixpath.dirname(name) == folder
        }
        stem = next(iter(group)) if len(group) == 1 else f"{config.name}.onnx"
        conversion = plan_conversion(group, stem, policy.settings, nested_inline=config.keep_path)
        graphs.update((posixpath.join(folder, n), c) for n, c in conversion.graphs.items())
        data += [(posixpath.join(folder, n), c) for n, c in conversion.data.items()]
        places.update(conversion.places)
        external += conversion.report.external_bytes
        if conversion.report.warning:
            warnings.append(f"{config.name}: {conversion.report.warning}")

    # A graph under `files` may use a data file that is being copied already.
    copied = resolved.data if action == "copied" else {}
    companions = [(n, Content.of(b)) for n, b in resolved.companions.items() if copied.get(n) != b]
    files = [*graphs.items(), *data, *companions]
    _require_distinct([name for name, _ in files], resolved.companions)
    names = [name for name, _ in data]
    return ModelPlan(
        resolved, policy, action, names, dict(files), places, external, tuple(warnings)
    )


def _require_distinct(names: list[str], companions: Mapping[str, Blob]) -> None:
    """Refuse names that some file system would not take, or would take for the same file."""
    seen: dict[str, str] = {}
    for name in sorted(names, key=lambda name: name.count("/")):  # A file before those below it.
        if problem := path_problem(name):
            raise WeightsError(f"{name!r} is unsafe as a file name: {problem}. Rename it.")
        path = PurePosixPath(case_folded(name))
        if other := next((seen[str(p)] for p in (path, *path.parents) if str(p) in seen), None):
            source = companions[name].name if name in companions else name
            raise WeightsError(
                f"{source} would clash with the model's own {other!r}, where case is ignored. "
                "Rename one of them, leave it out with `exclude`, or give it another `name`."
            )
        seen[str(path)] = name

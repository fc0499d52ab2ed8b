"""The release policy. Each rule is written once, in terms of the files of a wheel.

The build, `plan`, `repair` and `check` all call these rules, on planned or on finished files.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .._archive.content import Blob
from .._archive.metadata import Metadata
from .._archive.reading import is_package_member
from .._config.alignment import PAGE, LayoutSettings
from .._config.compose import Proposal, models_section
from .._config.model import Config
from .._config.names import project_name
from .._convert import formats
from .._convert.external import DataFinder
from .._convert.placement import Placement, misaligned_tensors
from .._convert.scan import scan_if_model
from .._convert.structure import Reference, ScannedModel, Tensor
from ..runtime._shared.errors import WeightsError, format_size

LOADER_REQUIREMENTS = {"numpy": "tensors", "onnxruntime": "sessions"}
_PYPI_LIMIT = 100 << 20
_NO_REASONS = {"", "false", "no", "n", "off", "0", "none", "null"}
_CONVERT = "List it in models.yaml and build with the hook, or run `hatch-weights convert`."
_LOWER_MINIMUM = "Lower `min-tensor-size` and build with this threshold, or give a `reason`."


class ListedSettings(NamedTuple):
    """The settings in models.yaml or a manifest that decide how a model must be stored."""

    externalize: str
    reason: str | None
    alignment: int


@dataclass
class Findings:
    """What the rules found: a problem fails a build or a check, and a warning does not."""

    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    models: list[str] = field(default_factory=list)  # The graphs that were checked.


def raise_if_any(problems: Iterable[str], file: Path | None = None) -> None:
    """Raise one WeightsError with a line for each problem, which starts with `file` if given."""
    if lines := [f"{file}: {problem}" if file else problem for problem in problems]:
        raise WeightsError("\n".join(lines))


class Layout(NamedTuple):
    """How a model's tensors are divided between its graphs and its data files."""

    name: str
    graphs: Sequence[ScannedModel]
    places: Mapping[Tensor, Reference]  # Of the tensors that ship in a data file.
    graph_bytes: int
    data_sizes: Sequence[int]
    is_kept: bool = False

    @classmethod
    def unconverted(cls, graphs: Sequence[ScannedModel]) -> Layout:
        """The layout that these graphs have now, without any conversion."""
        data = {blob.name: blob.size for graph in graphs for blob in graph.data_files.values()}
        places = {tensor: place for graph in graphs for tensor, place in graph.places.items()}
        name = ", ".join(graph.file.name for graph in graphs)
        graph_bytes = sum(graph.file.size for graph in graphs)
        return cls(name, graphs, places, graph_bytes, list(data.values()))

    @property
    def size(self) -> int:
        return self.graph_bytes + sum(self.data_sizes)

    def movable_bytes(self) -> int:
        """The inline weights that the default settings would move out."""
        total = 0
        for graph in self.graphs:
            placement = Placement(graph, LayoutSettings.min_tensor_size, nested_inline=self.is_kept)
            inline = (tensor for tensor in graph.tensors if tensor not in self.places)
            total += sum(tensor.size for tensor in inline if not placement.reason(tensor))
        return total


def is_reason(reason: str | None) -> bool:
    """Whether the text gives a reason, which `false` and the like do not."""
    return (reason or "").strip().lower() not in _NO_REASONS


def reaches_threshold(size: int, threshold: int) -> bool:
    """Whether the policy applies to something of this size."""
    return size >= threshold


def layout_problems(
    layout: Layout, threshold: int, listing: ListedSettings | None
) -> Iterator[str]:
    """Check that a model at or over the threshold is external and aligned, or has a `reason`.

    `listing` is None for a model outside a wheel, or in a wheel that has no manifest.
    """
    if not reaches_threshold(layout.size, threshold):
        return
    size, limit = format_size(layout.size), format_size(threshold)
    over = f"{layout.name} is {size}, at or over the threshold of {limit}"
    has_reason = listing is not None and is_reason(listing.reason)
    if listing and listing.externalize == "never":
        if not has_reason:
            yield (
                f"{over}, so `externalize: never` needs a `reason`. "
                "Add one, or let the model be externalized."
            )
        return
    if not has_reason and (movable := _excess_inline(layout, threshold)):
        fix = _LOWER_MINIMUM if listing else _CONVERT
        yield f"{over}, and has {format_size(movable)} of weights inline. {fix}"
    alignment = listing.alignment if listing else PAGE
    if misaligned := misaligned_tensors(layout.places, alignment):
        yield (
            f"{layout.name} has external tensors that are not aligned to {alignment} bytes: "
            f"{len(misaligned):,}, the first of them {misaligned[0].name!r}. {_CONVERT}"
        )


def _excess_inline(layout: Layout, threshold: int) -> int:
    """The bytes of inline weights that could be external, or 0 if the policy allows them.

    A model that has a data file may keep weights inline, if they total less than the threshold
    and no more than half of the model.
    """

    def is_excess(size: int) -> bool:
        return (
            not layout.data_sizes or size > layout.size // 2 or reaches_threshold(size, threshold)
        )

    movable = layout.movable_bytes() if is_excess(layout.graph_bytes) else 0
    return movable if is_excess(movable) else 0


def data_finder(members: Mapping[str, Blob], graph: str) -> DataFinder:
    """Return a function that finds a graph's data files among a wheel's members."""

    def find(location: str) -> Blob:
        member = posixpath.join(posixpath.dirname(graph), location)
        if member not in members:
            raise WeightsError(f"{member} is missing from the wheel. Ship it too.")
        return members[member]

    return find


def find_models(
    members: Mapping[str, Blob], listed: Mapping[str, Blob] | None = None
) -> dict[str, ScannedModel | WeightsError]:
    """Find the ONNX models by content. Each maps to its scan, or to the error if it is faulty.

    A graph may also read its data from the `listed` models' members.
    """
    readable = {**(listed or {}), **members}
    found: dict[str, ScannedModel | WeightsError] = {}
    for name, blob in members.items():
        try:
            if model := scan_if_model(blob, data_finder(readable, name)):
                found[name] = model
        except WeightsError as error:
            found[name] = error
    return found


def unlisted_files(
    members: Mapping[str, Blob],
    threshold: int,
    *,
    listed: Mapping[str, Blob] | None = None,
    has_manifest: bool = True,
    source_of: Callable[[str], str] = str,
    companions: Container[str] = (),
    taken: Iterable[str] = (),
) -> Findings:
    """Check the members other than the `listed` models' graphs and data.

    For the lines to paste, `source_of` gives a member's path as models.yaml would have it, and
    `taken` are the names of the models that it lists.
    """
    models, to_list = find_models(members, listed), []
    findings = Findings(models=list(models))
    for name, blob in members.items():
        model = models.get(name)
        if model is None:
            _check_non_model(name, blob, threshold, findings)
        elif isinstance(model, WeightsError):
            findings.problems.append(str(model))
        elif not has_manifest:
            findings.problems += layout_problems(Layout.unconverted([model]), threshold, None)
        elif reaches_threshold(model.size, threshold):
            problem = _unlisted(name, model, threshold)
            if name in companions:
                problem += " Take it out of `files`, and list it or its folder under `models`."
            elif not is_package_member(name):
                problem += " Move it into a package and list it, or exclude it from the wheel."
            else:  # The app's code may open it where it is, so it must not move.
                to_list.append(Proposal(source_of(name), keep_path=True))
            findings.problems.append(problem)
    if to_list:
        lines = models_section(to_list, taken)
        findings.problems.append(
            f"Exclude it from the build, or add this to models.yaml:\n\n{lines}"
        )
    return findings


def sdist_warnings(members: Mapping[str, Blob], threshold: int) -> Iterator[str]:
    """Warn of the large unlisted models in an sdist. They break nothing, as it is not installed."""
    for name, model in find_models(members).items():
        if isinstance(model, ScannedModel) and reaches_threshold(model.size, threshold):
            yield f"in the sdist, {_unlisted(name, model, threshold)} Exclude it from the sdist."


def _unlisted(name: str, model: ScannedModel, threshold: int) -> str:
    return (
        f"{name} ({format_size(model.size)}) is at or over the threshold of "
        f"{format_size(threshold)}, and would ship without being listed as a model."
    )


def _check_non_model(name: str, blob: Blob, threshold: int, findings: Findings) -> None:
    """Refuse what stands in for a file, such as a Git LFS pointer or a failed download."""
    head = formats.head_of(blob)
    if problem := formats.lfs_pointer_problem(head):
        findings.problems.append(f"{name} {problem}")
    elif formats.is_ort(head):
        if reaches_threshold(blob.size, threshold):
            findings.warnings.append(
                f"{name} ({format_size(blob.size)}) is an onnxruntime .ort file, whose weights "
                "cannot be externalized or shared. List the .onnx file that it was made from in "
                "models.yaml."
            )
    elif formats.has_onnx_name(name) and "/._" not in name:  # macOS keeps attributes in `._NAME`.
        problem = formats.wrong_format_problem(head) or (
            "is not an ONNX model, so onnxruntime cannot open it. Replace it, or give it another "
            "extension if it is encrypted or compressed on purpose."
        )
        findings.problems.append(f"{name} {problem}")


def check_size(config: Config, name: str, size: int, wheel: str | None = None) -> list[str]:
    """Apply the limits to the app's wheel or to the model `wheel`, and return the warnings."""
    raise_if_any(wheel_size_problems(config, name, size))
    if wheel and any(model.download for model in config.models if model.wheel == wheel):
        return []  # It does not go to PyPI.
    return list(pypi_size_warnings(name, size))


def wheel_size_problems(config: Config, name: str, size: int) -> Iterator[str]:
    """Refuse a wheel that is larger than `max-wheel-size`."""
    limit = config.policy.max_wheel_size
    if limit and size > limit:
        yield (
            f"{config.file}: policy.max-wheel-size: {name} would be {format_size(size)} "
            f"({size:,} bytes), over the limit of {format_size(limit)} ({limit:,} bytes). "
            "Ship smaller models, try `compression: deflate`, or raise the limit."
        )


def pypi_size_warnings(name: str, size: int) -> Iterator[str]:
    """Warn of a file that PyPI would refuse."""
    if size > _PYPI_LIMIT:
        yield (
            f"{name} is {format_size(size)}, over PyPI's default limit of 100 MiB for a file, "
            "which PyPI rarely raises past 200 MiB for a model. To publish on PyPI, the model "
            "needs a `wheel` and a `download` address in models.yaml."
        )


def loader_requirement_warnings(metadata: Metadata) -> Iterator[str]:
    """Warn where the app's metadata would let it be installed without what the loader needs."""
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    declared = set(map(project_name, metadata.requirements))
    for name, purpose in LOADER_REQUIREMENTS.items():
        # Variants such as onnxruntime-gpu provide the same module.
        if not any(item == name or item.startswith(f"{name}-") for item in declared):
            yield (
                f"pyproject.toml does not declare {name}, which the loader needs for {purpose}. "
                "Add it to [project] dependencies."
            )
    try:
        admitted = SpecifierSet(metadata.requires_python)
    except InvalidSpecifier:
        return
    named = re.findall(r"\b3\.\d\.\d+", metadata.requires_python)
    too_old = [*named, *(f"3.{minor}.{patch}" for minor in range(10) for patch in (0, 99))]
    if metadata.requires_python and any(map(admitted.contains, too_old)):
        yield (
            f"requires-python is {metadata.requires_python!r}, and the loader needs Python 3.10 "
            'or later. Set requires-python = ">=3.10".'
        )

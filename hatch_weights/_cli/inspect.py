"""`hatch-weights inspect`: where a model's bytes are, or which models a wheel has."""

import heapq
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .._archive.listing import Listing
from .._archive.reading import WheelFile
from .._checks import rules
from .._convert.placement import byte_breakdown, misaligned_tensors
from .._convert.structure import ScannedModel, Tensor
from .._release.standalone import scan_graphs
from ..runtime._shared.errors import format_size
from ..runtime._shared.onnx import DATA_TYPES
from .printing import Outcome, bar

_LABEL_WIDTH = 36
_TENSORS_SHOWN = 10


class _ShippedModel(NamedTuple):
    """One model of a wheel, with the fields of `--json`."""

    name: str  # For a graph that models.yaml does not list, its path in the wheel.
    size: int | None  # Of all its files. None if they are in a model wheel.
    license: str | None = None
    origin: str | None = None
    wheel: str | None = None  # The pin of that model wheel.
    download: str | None = None  # The address that the loader gets that model wheel from.


def run(arguments: Namespace) -> Outcome:
    """Describe a model, each graph of a folder, or the models of a wheel."""
    path: Path = arguments.model
    if path.suffix == ".whl" and not path.is_dir():
        return _inspect_wheel(path)
    graphs = scan_graphs(path).items()
    outcomes = {name: _inspect_graph(model, arguments.min_tensor_size) for name, model in graphs}
    if not path.is_dir():
        return outcomes[path.name]
    lines = [line for outcome in outcomes.values() for line in ("", *outcome.lines)]
    return Outcome(lines[1:], {"graphs": {name: each.facts for name, each in outcomes.items()}})


def _inspect_wheel(path: Path) -> Outcome:
    with WheelFile.at(path) as wheel:
        models = list(_models_in(wheel))
    rows = [("model", "size", "licence", "origin")] if models else []
    for model in models:
        size = f"in {model.wheel}" if model.size is None else format_size(model.size)
        origin = model.origin or "not listed in models.yaml"
        rows.append((model.name, size, model.license or "none stated", origin))
    cells = [[_printable(text) for text in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [f"{path.name}: models: {len(models)}", *([""] if models else [])]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    if downloads := [f"{m.name} is downloaded from {m.download}" for m in models if m.download]:
        lines += ["", *map(_printable, downloads)]
    return Outcome(lines, {"models": [model._asdict() for model in models]})


def _models_in(wheel: WheelFile) -> Iterator[_ShippedModel]:
    """The models of the wheel's manifests, and then any other ONNX graph in it."""
    listing = Listing.read(wheel.members)
    for model in listing.models:
        license, pin = model.entry["license"], model.entry["wheel"]
        if pin:
            required = f"{pin['name']}=={pin['version']}"
            address = pin["download"]["url"] if "download" in pin else None
            yield _ShippedModel(model.name, None, license, model.origin, required, address)
        else:
            size = sum(file["size"] for file in model.entry["files"].values())
            yield _ShippedModel(model.name, size, license, model.origin)
    listed = listing.members
    others = {name: member for name, member in wheel.members.items() if name not in listed}
    for name, graph in rules.find_models(others).items():
        yield _ShippedModel(name, (graph if isinstance(graph, ScannedModel) else others[name]).size)


def _inspect_graph(model: ScannedModel, min_tensor_size: int) -> Outcome:
    file, found = model.file, byte_breakdown(model, min_tensor_size)
    largest = heapq.nlargest(_TENSORS_SHOWN, model.tensors, key=lambda tensor: tensor.size)
    misaligned = len(misaligned_tensors(model.places))

    def row(label: str, size: int, note: str = "") -> str:
        share = size / model.size
        figures = f"{format_size(size):>9} {share:>6.1%} {bar(share)}"
        return f"  {_shorten(label):<{_LABEL_WIDTH}} {figures} {note}".rstrip()

    lines = [
        f"{file.name}: {format_size(model.size)}, {len(model.tensors):,} tensors, "
        f"data files: {len(model.data_files):,}",
        "",
        row("external", found.external_bytes),
        row("padding and unused data", found.padding_bytes),
        row("inline", file.size),
        *(row(f"  {reason}", size) for reason, size in found.inline_reasons.items()),
    ]
    if largest:
        lines += ["", "Largest tensors"]
    for tensor in largest:
        place = "external" if tensor.reference else "inline"
        lines.append(row(tensor.name, tensor.size, f"{place} {_type(tensor)}{list(tensor.dims)}"))
    if misaligned:
        lines += ["", f"External tensors not page-aligned: {misaligned:,}. `convert` aligns them."]
    facts: dict[str, object] = {
        "size": model.size,
        "tensors": len(model.tensors),
        "data_files": {location: blob.size for location, blob in model.data_files.items()},
        "external_bytes": found.external_bytes,
        "padding_bytes": found.padding_bytes,
        "inline_bytes": file.size,
        "inline_reasons": found.inline_reasons,
        "misaligned_tensors": misaligned,
        "largest_tensors": [
            {
                "name": tensor.name,
                "type": _type(tensor),
                "shape": tensor.dims,
                "size": tensor.size,
                "external": bool(tensor.reference),
                "inline_reason": found.inline.get(tensor),
            }
            for tensor in largest
        ],
    }
    return Outcome(lines, facts)


def _type(tensor: Tensor) -> str:
    kind = DATA_TYPES.get(tensor.data_type)
    return kind.name if kind else f"type{tensor.data_type}"


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _shorten(label: str) -> str:
    label = _printable(label)
    return label if len(label) <= _LABEL_WIDTH else f"...{label[3 - _LABEL_WIDTH :]}"

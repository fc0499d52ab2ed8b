"""`hatch-weights convert`."""

import os
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from .._archive.atomic import staged
from .._config.alignment import LayoutSettings
from .._convert.externalize import convert, write_files
from ..runtime._shared.errors import WeightsError
from .printing import Outcome


def run(arguments: Namespace) -> Outcome:
    """Convert one file or a whole folder."""
    settings = LayoutSettings(arguments.min_tensor_size, arguments.alignment, arguments.shard_size)
    if arguments.source.is_dir():
        return _convert_folder(arguments.source, Path(arguments.destination), settings)
    if not os.path.basename(arguments.destination):  # A Path would lose the slash at its end.
        raise WeightsError(f"{arguments.destination} is a folder. Name the .onnx file to write.")
    report = convert(arguments.source, Path(arguments.destination), settings, quiet=False)
    return Outcome([str(report)], asdict(report))


def _convert_folder(source: Path, destination: Path, settings: LayoutSettings) -> Outcome:
    """Write a folder as a wheel would have it. It appears whole or not at all."""
    from .._release.standalone import plan_alone

    if os.path.lexists(destination) and (not destination.is_dir() or any(destination.iterdir())):
        raise WeightsError(f"{destination} already exists. Name a new or an empty folder.")
    target = destination.resolve()
    if target.is_relative_to(source.resolve()):
        raise WeightsError(f"{destination} is inside the source. Choose another destination.")
    model = plan_alone(source, settings, graphs_only=False)
    with staged(target) as folder:
        write_files(folder / target.name, model.files, target.name, quiet=False)
    facts: dict[str, object] = {"files": list(model.files), "warnings": model.warnings}
    facts.update(external_bytes=model.external_bytes, inline_bytes=model.inline_bytes)
    return Outcome([model.summary(), *model.warnings], facts)

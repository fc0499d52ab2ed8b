"""Convert a model file."""

import os
from collections.abc import Mapping
from pathlib import Path

from .._archive.content import Content
from .._config.alignment import LayoutSettings
from .._progress import Progress
from .conversion import Report, plan_conversion
from .output import staged_output
from .scan import scan_file


def externalize(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    min_tensor_size: int = 1024,
    alignment: int = 4096,
    shard_size: int | None = None,
) -> Report:
    """Write `source` as `destination` and `<destination>.data`, with its weights aligned.

    Only the storage of tensors changes, and memory use does not grow with their size.

    Args:
        source: An ONNX model, with or without external data. It is never changed.
        destination: The graph file to write. The output appears whole or not at all.
        min_tensor_size: Tensors of fewer bytes stay in the graph.
        alignment: Every offset is a multiple of this, and of 64 KiB for tensors from 1 MiB.
        shard_size: The largest data file. A larger tensor gets a file to itself.

    Raises:
        WeightsError: The model is not valid, or the output cannot be written or would destroy a
            file other than an earlier output.
    """
    settings = LayoutSettings(min_tensor_size, alignment, shard_size)
    return convert(Path(source), Path(destination), settings, quiet=True)


def convert(source: Path, destination: Path, settings: LayoutSettings, *, quiet: bool) -> Report:
    """Do what `externalize` does, with a progress display unless it is `quiet`."""
    model = scan_file(source)
    conversion = plan_conversion({destination.name: model}, destination.name, settings)
    sources = [model.file, *model.data_files.values()]
    with staged_output(destination, settings.alignment, sources) as folder:
        write_files(folder, conversion.files, destination.name, quiet=quiet)
    return conversion.report


def write_files(folder: Path, files: Mapping[str, Content], label: str, *, quiet: bool) -> None:
    """Write planned files below a folder. `label` names the progress display."""
    with Progress(label, sum(content.size for content in files.values()), quiet=quiet) as progress:
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as output:
                for block in content.blocks():
                    output.write(block)
                    progress.advance(len(block))

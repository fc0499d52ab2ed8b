"""`hatch-weights convert`."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict

from .._config.alignment import LayoutSettings
from .._convert.externalize import convert
from .printing import Outcome


def run(arguments: Namespace) -> Outcome:
    """Convert one file or a whole folder."""
    settings = LayoutSettings(arguments.min_tensor_size, arguments.alignment, arguments.shard_size)
    if arguments.source.is_dir():
        from .._build.standalone import convert_folder

        model = convert_folder(arguments.source, arguments.destination, settings)
        facts: dict[str, object] = {"files": list(model.files), "warnings": model.warnings}
        facts.update(external_bytes=model.external_bytes, inline_bytes=model.inline_bytes)
        return Outcome([model.summary(), *model.warnings], facts)
    report = convert(arguments.source, arguments.destination, settings, quiet=False)
    return Outcome([str(report)], asdict(report))

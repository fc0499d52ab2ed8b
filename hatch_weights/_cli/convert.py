"""`hatch-weights convert`."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict

from .._alignment import Settings
from .._convert.externalize import convert
from .printing import Outcome


def run(arguments: Namespace) -> Outcome:
    settings = Settings(arguments.min_tensor_size, arguments.alignment, arguments.shard_size)
    report = convert(arguments.source, arguments.destination, settings, quiet=False)
    return Outcome([str(report)], asdict(report))

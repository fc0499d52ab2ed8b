"""`python -m <package>._weights`: fill, check, show or empty the cache, or print a folder."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from ._files.catalog import MissingExtraError, find, names
from ._files.installed import InstalledModel
from ._model import Model, load
from ._ort import inventory
from ._shared import cache
from ._shared.errors import WeightsError
from ._shared.units import format_size


def _prepare(model: InstalledModel) -> str:
    if not model.entry["data"]:
        return "not externalized, so there is nothing to prepare"
    for graph in model.graphs:
        Model(model).session("prepared", graph=graph)
    return "prepared"


def _verify(model: InstalledModel) -> str:
    Model(model).verify()
    return "ok"


def _info(model: InstalledModel) -> str:
    entry = model.entry
    lines = [
        f"{format_size(model.size)}, {'externalized' if entry['data'] else 'inline'}",
        *(f"  graph:   {model.where(graph)}" for graph in model.graphs),
        f"  origin:  {entry['origin']['source']}",
        f"  license: {entry['license'] or 'not stated'}",
    ]
    items = [
        f"{item.entry} ({item.kind}, {format_size(sum(f['size'] for f in item.files.values()))})"
        for item in inventory.cached(model)
    ]
    lines += [f"  cache:   {text}" for text in items or [f"nothing in {cache.root()}"]]
    return "\n".join(lines)


def _clear(model: InstalledModel) -> str:
    return _remove([item.entry for item in inventory.cached(model)])


def _remove(entries: list[Path]) -> str:
    problems = []
    for entry in entries:
        try:
            inventory.remove(entry)
        except WeightsError as error:
            problems.append(str(error))
    if problems:
        raise WeightsError("\n".join(problems))
    return f"cache entries removed: {len(entries)}"


_COMMANDS = {
    "prepare": (_prepare, "optimize and prepack the externalized models into the cache"),
    "verify": (_verify, "check the models and their cache entries by SHA-256"),
    "info": (_info, "show the models and what the cache holds for them"),
    "clear": (_clear, "remove the models' cache entries"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m {__package__}", epilog=f"{cache.VARIABLE} moves the cache."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for command, (_, summary) in _COMMANDS.items():
        sub = commands.add_parser(command, help=summary, description=summary)
        sub.add_argument("models", nargs="*", metavar="MODEL", help="default: all")
        if command == "clear":
            sub.add_argument("--all", action="store_true", help="those of every app and version")
    summary = "print a folder with the model's files, for another program to open"
    path = commands.add_parser("path", help=summary, description=summary)
    path.add_argument("model", metavar="MODEL")
    path.add_argument("--mode", choices=("auto", "prepared", "plain"), default="auto")
    return parser


def _for_each(command: str, models: Iterable[str], *, are_named: bool) -> int:
    status = 0
    for name in models:
        try:
            print(f"{name}: {_COMMANDS[command][0](find(name))}")
        except WeightsError as error:
            print(error, file=sys.stderr)
            if are_named or not isinstance(error, MissingExtraError):
                status = 1
    return status


def main() -> int:
    arguments = _parser().parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A pipe on Windows is not Unicode.
    try:
        if arguments.command == "path":
            folder = load(arguments.model).folder(arguments.mode)
            sys.stdout.buffer.write(os.fsencode(folder) + b"\n")  # UTF-8 on Windows.
        elif arguments.command == "clear" and arguments.all:
            print(_remove(inventory.all_entries()))
        else:
            named = arguments.models
            return _for_each(arguments.command, named or names(), are_named=bool(named))
    except WeightsError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

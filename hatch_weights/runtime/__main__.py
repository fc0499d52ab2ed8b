"""`python -m <package>._weights`: fill, check, show or empty the cache, or print a folder."""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import _inventory as inventory
from ._catalog import ListedModel, MissingExtraError, find, names
from ._model import Model, load
from ._options import Options
from ._prepared import Preparation, is_worth_preparing, unprepared
from ._process import import_onnxruntime, loader_at_work
from ._shared import cache
from ._shared.errors import CacheUnavailableError, WeightsError
from ._shared.units import format_size
from ._unlisted import remembered_hashes


def _prepare(model: ListedModel) -> str:
    if not is_worth_preparing(model):
        return "not externalized and under 8 MiB, so there is nothing to prepare"
    try:
        with loader_at_work(ort := import_onnxruntime()):
            preparation = Preparation(model, Options(ort), insists=True)
            for graph in model.graphs:
                preparation.entry([graph])
    except CacheUnavailableError as error:
        raise unprepared(model, error) from None
    return "prepared"


def _verify(model: ListedModel) -> str:
    Model(model).verify()
    return "ok"


def _facts(model: ListedModel) -> dict[str, Any]:
    cached = [
        {
            "path": str(item.entry),
            "kind": item.kind,
            "size": sum(f["size"] for f in item.files.values()),
        }
        for item in inventory.cached(model)
    ]
    return {
        "name": model.name,
        "size": model.size,
        "externalized": bool(model.data),
        "graphs": [str(model.where(graph)) for graph in model.graphs],
        "origin": model.entry["origin"]["source"],
        "license": model.entry["license"],
        "cache": cached,
    }


def _info(model: ListedModel) -> str:
    facts = _facts(model)
    items = [
        f"{each['path']} ({each['kind']}, {format_size(each['size'])})" for each in facts["cache"]
    ]
    lines = [
        f"{format_size(model.size)}, {'externalized' if model.data else 'inline'}",
        *(f"  graph:   {graph}" for graph in facts["graphs"]),
        f"  origin:  {facts['origin']}",
        f"  license: {facts['license'] or 'not stated'}",
        *(f"  cache:   {text}" for text in items or [f"nothing in {cache.root()}"]),
    ]
    return "\n".join(lines)


def _clear(model: ListedModel) -> str:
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
    "prepare": (_prepare, "optimize and prepack the models into the cache"),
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
        if command == "info":
            sub.add_argument("--json", action="store_true", help="print JSON, for a program")
    summary = "print a folder with the model's files, for another program to open"
    path = commands.add_parser("path", help=summary, description=summary)
    path.add_argument("model", metavar="MODEL")
    path.add_argument("--mode", choices=("auto", "prepared", "plain"), default="auto")
    return parser


def _for_each(command: str, models: Iterable[str], are_named: bool, is_json: bool) -> int:
    status, found = 0, []
    for name in models:
        try:
            if is_json:
                found.append(_facts(find(name)))
            else:
                print(f"{name}: {_COMMANDS[command][0](find(name))}")
        except WeightsError as error:
            print(error, file=sys.stderr)
            if are_named or not isinstance(error, MissingExtraError):
                status = 1
    if is_json:
        print(json.dumps({"models": found}, indent=2))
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
            for memo in remembered_hashes():
                with suppress(OSError):
                    memo.unlink()
            print(_remove(inventory.all_entries()))
        else:
            named = arguments.models
            is_json = getattr(arguments, "json", False)
            return _for_each(arguments.command, named or names(), bool(named), is_json)
    except WeightsError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

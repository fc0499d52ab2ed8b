"""`python -m <package>._weights`: fill, check, show or empty the cache."""

from __future__ import annotations

import argparse
import sys

from ._files.shipped import Shipped, find
from ._model import Model, names
from ._ort import inventory
from ._shared import cache
from ._shared.errors import WeightsError
from ._shared.units import format_size


def _prepare(shipped: Shipped) -> str:
    if not shipped.entry["data"]:
        return "not externalized, so there is nothing to prepare"
    Model(shipped).session("prepared")
    return "prepared"


def _verify(shipped: Shipped) -> str:
    Model(shipped).verify()
    return "ok"


def _info(shipped: Shipped) -> str:
    entry = shipped.entry
    lines = [
        f"{format_size(shipped.size)}, {'externalized' if entry['data'] else 'inline'}",
        f"  folder:  {shipped.store.root / shipped.name}",
        f"  origin:  {entry['origin']['source']}",
        f"  license: {entry['license'] or 'not stated'}",
    ]
    held = [
        f"{item.folder} ({item.kind}, {format_size(sum(f['size'] for f in item.files.values()))})"
        for item in inventory.cached(shipped)
    ]
    lines += [f"  cache:   {text}" for text in held or [f"nothing in {cache.root()}"]]
    return "\n".join(lines)


def _clear(shipped: Shipped) -> str:
    items = list(inventory.cached(shipped))
    for item in items:
        inventory.remove(item)
    return f"cache entries removed: {len(items)}"


_COMMANDS = {
    "prepare": (_prepare, "optimize and prepack the externalized models into the cache"),
    "verify": (_verify, "check the models and their cache entries by SHA-256"),
    "info": (_info, "show the models and what the cache holds for them"),
    "clear": (_clear, "remove the models' cache entries"),
}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog=f"python -m {__package__}", epilog=f"{cache.VARIABLE} moves the cache."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for command, (_, summary) in _COMMANDS.items():
        subparser = commands.add_parser(command, help=summary, description=summary)
        subparser.add_argument("models", nargs="*", metavar="MODEL", help="default: all")
    arguments = parser.parse_args()
    status = 0
    try:
        chosen = arguments.models or names()
    except WeightsError as error:
        parser.exit(1, f"{error}\n")
    for name in chosen:
        try:
            print(f"{name}: {_COMMANDS[arguments.command][0](find(name))}")
        except WeightsError as error:
            print(error, file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())

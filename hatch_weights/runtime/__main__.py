"""`python -m <package>._weights`: fill, check, show or empty the cache, or print a folder."""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from . import _catalog, _download, _entry, _inventory
from ._catalog import MissingExtraError, NotDownloadedError
from ._files import ModelFiles
from ._inventory import Entries
from ._key import architecture
from ._model import Model, load
from ._options import Options
from ._prepared import Preparation, is_worth_preparing, unprepared
from ._process import import_onnxruntime, loader_at_work
from ._shared import cache
from ._shared.errors import CacheUnavailableError, WeightsError
from ._shared.manifest import Download
from ._shared.units import format_size


def _prepare(name: str) -> str:
    if not is_worth_preparing(model := _catalog.find(name)):
        return "not externalized and under 8 MiB, so there is nothing to prepare"
    try:
        with loader_at_work(ort := import_onnxruntime()):
            preparation = Preparation(model, Options(ort), insists=True)
            found = [preparation.graph(graph) for graph in model.graphs]
    except CacheUnavailableError as error:
        raise unprepared(model, error) from None
    for each in found:
        _entry.note_use(each.entry.path, preparation.user, on_any_host=True)
    is_portable = not any(each.outcome["cpu"] for each in found)
    return f"prepared for {_cpus(is_portable)}"


def _cpus(is_portable: bool) -> str:
    return f"every {architecture()} CPU" if is_portable else "one kind of CPU only"


def _verify(name: str) -> str:
    if not (model := _if_present(name)):
        return "not downloaded"
    Model(model).verify()
    return "ok"


def _clear(name: str) -> str:
    entries = _entries_of(name, _if_present(name))
    if download := _download_of(name):
        # A download that is unfinished or damaged is not among the entries.
        path = _download.path_of(download)
        _inventory.clear([each for each in _entry.all_paths() if cache.key_of(each) == path.name])
    return _clear_entries(name, entries)


def _facts(name: str) -> dict[str, Any]:
    model, listed, download = _if_present(name), _catalog.entry_of(name), _download_of(name)
    return {
        "name": name,
        "size": model.size if model else None,
        "externalized": bool(model.data) if model else None,
        "graphs": [str(model.where(graph)) for graph in model.graphs] if model else [],
        "origin": listed["origin"]["source"],
        "license": listed["license"],
        "download": {**download, "present": model is not None} if download else None,
        "cache": _cache_facts(_entries_of(name, model)),
    }


def _info(name: str) -> str:
    facts = _facts(name)
    download, layout = facts["download"], "externalized" if facts["externalized"] else "inline"
    if download and not download["present"]:
        summary = f"not downloaded ({format_size(download['size'])})"
    else:
        summary = f"{format_size(facts['size'])}, {layout}"
    lines = [
        summary,
        *(f"  graph:   {graph}" for graph in facts["graphs"]),
        f"  origin:  {facts['origin']}",
        *([f"  address: {download['url']}"] if download else []),
        f"  license: {facts['license'] or 'not stated'}",
    ]
    return "\n".join(lines + _cache_lines(facts["cache"]))


def _if_present(name: str) -> ModelFiles | None:
    """The model, unless it would have to be downloaded."""
    try:
        return _catalog.find(name, may_download=False)
    except NotDownloadedError:
        return None


def _download_of(name: str) -> Download | None:
    pin = _catalog.entry_of(name)["wheel"]
    return pin.get("download") if pin else None


def _entries_of(name: str, model: ModelFiles | None) -> Entries:
    entries = _inventory.entries_of(model) if model else {}
    if (download := _download_of(name)) and (entry := _download.find(download)):
        entries[entry.path] = entry.record
    return entries


def _verify_entries(path: str, entries: Entries) -> str:
    _inventory.verify(path, entries)
    return "ok"


def _clear_entries(_: str, entries: Entries) -> str:
    _inventory.clear(entries)
    return f"cache entries removed: {len(_cache_facts(entries))}"


def _show_entries(_: str, entries: Entries) -> str:
    return "\n".join(["opened by its path", *_cache_lines(_cache_facts(entries))])


def _cache_facts(entries: Entries) -> list[dict[str, Any]]:
    found = []
    for path, record in entries.items():
        kind, is_portable = record["kind"], None
        if kind == "prepared":
            details = record["details"]
            outcome = "prepared for" if details["made"] else "refused by"
            kind = f"{outcome} onnxruntime {details['onnxruntime']}"
            is_portable = not any(graph["cpu"] for graph in details["graphs"].values())
        if kind != "scanned":  # Such an entry has only a few hashes.
            size = sum(file["size"] for file in record["files"].values())
            found.append({"path": str(path), "kind": kind, "size": size, "portable": is_portable})
    return found


def _cache_lines(entries: list[dict[str, Any]]) -> list[str]:
    lines = []
    for each in entries:
        cpus = "" if each["portable"] is None else f" and {_cpus(each['portable'])}"
        lines.append(f"{each['path']} ({each['kind']}{cpus}, {format_size(each['size'])})")
    return [f"  cache:   {line}" for line in lines or [f"nothing in {cache.root()}"]]


# What each command does for a listed model, and for the entries of a file that was opened by path.
_COMMANDS = {
    "prepare": (_prepare, None, "download, optimize and prepack the models into the cache"),
    "verify": (_verify, _verify_entries, "check the models and their cache entries by SHA-256"),
    "info": (_info, _show_entries, "show the models and what the cache holds for them"),
    "clear": (_clear, _clear_entries, "remove the models' cache entries"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m {__package__}", epilog=f"{cache.VARIABLE} moves the cache."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for command, (*_, summary) in _COMMANDS.items():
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


def _for_each(command: str, named: list[str], is_json: bool) -> int:
    """Run a command for the named models, or for all. One failure does not stop the others."""
    for_model, for_path, _ = _COMMANDS[command]
    names = named or (_catalog.names() if _catalog.has_manifest() else [])
    tasks: list[tuple[str, Callable[[], object]]] = [
        (name, partial(_facts if is_json else for_model, name)) for name in names
    ]
    by_path = _inventory.entries_by_path() if for_path and not named else {}
    if for_path and not is_json:
        tasks += [(path, partial(for_path, path, entries)) for path, entries in by_path.items()]
    status, models = 0, []
    for name, task in tasks:
        try:
            if is_json:
                models.append(task())
            else:
                print(f"{name}: {task()}")
        except WeightsError as error:
            print(error, file=sys.stderr)
            if named or not isinstance(error, MissingExtraError):
                status = 1
    if is_json:
        unlisted = [{"path": path, "cache": _cache_facts(each)} for path, each in by_path.items()]
        print(json.dumps({"models": models, "unlisted": unlisted}, indent=2))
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
            _inventory.clear(paths := _entry.all_paths())
            print(f"cache entries removed: {len(paths)}")
        else:
            return _for_each(arguments.command, arguments.models, getattr(arguments, "json", False))
    except WeightsError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""`python -m <package>._weights`: fill, check, show or empty the cache, or print a folder."""

import argparse
import io
import json
import os
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from . import _catalog, _download, _entry, _inventory
from ._catalog import MissingExtraError, NotDownloadedError
from ._files import ModelFiles
from ._inventory import Entries
from ._key import architecture
from ._model import load
from ._options import Options
from ._prepared import Preparation, is_worth_preparing, unprepared
from ._process import import_onnxruntime, loader_at_work
from ._shared import cache
from ._shared.errors import CacheUnavailableError, WeightsError, format_size
from ._shared.manifest import Download


class _Subject(NamedTuple):
    """What a command acts on: a model of the manifest, or a file that was opened by its path."""

    name: str
    entries: Entries
    model: ModelFiles | None = None  # Only of a listed model, and not before it is downloaded.
    download: Download | None = None


def _download_of(name: str) -> Download | None:
    pin = _catalog.entry_of(name)["wheel"]
    return pin.get("download") if pin else None


def _listed(name: str) -> _Subject:
    model, download = None, _download_of(name)
    with suppress(NotDownloadedError):
        model = _catalog.find(name, may_download=False)
    entries = _inventory.entries_of(model) if model else {}
    if download:
        entries |= _inventory.records(_download.key_of(download))
    return _Subject(name, entries, model, download)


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
        _entry.note_use(each.entry.path, preparation.user)
    return f"prepared for {_cpus(not any(each.outcome['cpu'] for each in found))}"


def _cpus(is_portable: bool) -> str:
    return f"every {architecture()} CPU" if is_portable else "one kind of CPU only"


def _verify(subject: _Subject) -> str:
    _inventory.verify(subject.name, subject.entries)
    if subject.model:
        subject.model.check_hashes(subject.model.files)
    return "not downloaded" if subject.download and not subject.model else "ok"


def _clear(subject: _Subject) -> str:
    entries, drafts = subject.entries, []
    if subject.download:
        # Without the download, nothing could tell which entries the wheel's other models have.
        for name in _catalog.names():
            if _download_of(name) == subject.download:
                entries |= _listed(name).entries
        drafts = cache.entries(_download.key_of(subject.download))
    _inventory.clear({*entries, *drafts})
    _entry.prune(None)  # This removes the download of the app's previous version.
    return f"cache entries removed: {len(_cache_facts(entries))}"


def _facts(subject: _Subject) -> dict[str, Any]:
    name, entries, model, download = subject
    listed = _catalog.entry_of(name)
    return {
        "name": name,
        "size": model.size if model else None,
        "externalized": bool(model.data) if model else None,
        "graphs": [str(model.where(graph)) for graph in model.graphs] if model else [],
        "origin": listed["origin"]["source"],
        "license": listed["license"],
        "download": {**download, "present": model is not None} if download else None,
        "cache": _cache_facts(entries),
    }


def _info(subject: _Subject) -> str:
    name, entries, model, download = subject
    summary, lines = "opened by its path", []
    if model:
        summary = f"{format_size(model.size)}, {'externalized' if model.data else 'inline'}"
        lines += [f"graph:   {model.where(graph)}" for graph in model.graphs]
    elif download:
        summary = f"not downloaded ({format_size(download['size'])})"
    if model or download:
        listed = _catalog.entry_of(name)
        lines += [f"address: {download['url']}"] if download else []
        lines.append(f"origin:  {listed['origin']['source']}")
        lines.append(f"license: {listed['license'] or 'not stated'}")
    cached = [_describe(**facts) for facts in _cache_facts(entries)]
    lines += [f"cache:   {line}" for line in cached or [f"nothing in {cache.root()}"]]
    return "\n  ".join([summary, *lines])


def _describe(path: str, kind: str, size: int, portable: bool | None) -> str:
    cpus = "" if portable is None else f" and {_cpus(portable)}"
    return f"{path} ({kind}{cpus}, {format_size(size)})"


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


_SUMMARIES = {
    "prepare": "download, optimize and prepack the models into the cache",
    "verify": "check the models and their cache entries by SHA-256",
    "info": "show the models and what the cache holds for them",
    "clear": "remove the models' cache entries",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m {__package__}", epilog=f"{cache.VARIABLE} moves the cache."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for command, summary in _SUMMARIES.items():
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
    names = named or (_catalog.names() if _catalog.has_manifest() else [])
    by_path = {} if named or command == "prepare" else _inventory.entries_by_path()
    status, models = 0, []
    for name in names if is_json else [*names, *by_path]:
        try:
            if command == "prepare":
                print(f"{name}: {_prepare(name)}")
            elif is_json:
                models.append(_facts(_listed(name)))
            else:
                run = {"verify": _verify, "info": _info, "clear": _clear}[command]
                subject = _Subject(name, by_path[name]) if name in by_path else _listed(name)
                print(f"{name}: {run(subject)}")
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
    _entry.markers_name_the_host = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A pipe on Windows is not Unicode.
    try:
        if arguments.command == "path":
            folder = load(arguments.model).folder(arguments.mode)
            sys.stdout.buffer.write(os.fsencode(folder) + b"\n")  # UTF-8 on Windows.
        elif arguments.command == "clear" and arguments.all:
            _inventory.clear(paths := cache.entries())
            print(f"cache entries removed: {len(paths)}")
        else:
            return _for_each(arguments.command, arguments.models, getattr(arguments, "json", False))
    except WeightsError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

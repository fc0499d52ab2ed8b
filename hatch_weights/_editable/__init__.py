"""What only an editable install carries: it finds the models' files in the project at each `load`.

The build copies this package into the loader, so it imports only the standard library.
"""

import json
import os
import posixpath
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TypedDict

from .matching import Search, is_included, matches

RECORD = "install.json"


class ModelRecord(TypedDict):
    """How the build found one model's files."""

    searches: list[tuple[Search, list[str]]]  # Each with the names that it found.
    include: list[str]
    exclude: list[str]
    data: dict[str, str]  # The paths of the data files, which need not lie beside their graphs.
    downloads: list[str]  # The paths of remote files, in a cache.


class InstallRecord(TypedDict):
    """The content of install.json."""

    package: str
    project: str
    root: str
    config: str  # The path of models.yaml.
    release_keys: list[str]  # The keys of models.yaml that have no effect on this install.
    words: list[str]  # The other words of models.yaml.
    models: dict[str, ModelRecord]


def significant_words(raw: bytes, release_keys: Collection[str]) -> list[str]:
    """The words of a models.yaml, without its comments and the lines that only a release reads.

    The app may not have a YAML parser, so this stands in for comparing two lists of models.
    """
    words = []
    for line in raw.decode(json.detect_encoding(raw), "replace").splitlines():
        code = re.sub(r"""("[^"]*"|'[^']*')|(^|\s)#.*""", r"\1", line)
        if code.partition(":")[0].strip() not in release_keys:
            words += re.findall(r"""[^\s"']+""", code)
    return words


def reason_to_reinstall(model: str) -> str | None:
    """What to tell the user, if the install may no longer know where a model's files are."""
    record = _read_record()
    config = Path(record["config"])
    downloads = record["models"][model]["downloads"] if model in record["models"] else []
    if gone := [path for path in (str(config), *downloads) if not os.path.isfile(path)]:
        problem = f"{gone[0]} has been removed"
    elif significant_words(config.read_bytes(), record["release_keys"]) != record["words"]:
        problem = f"The list of models in {config} has changed"
    else:
        return None
    return (
        f"{problem} since {record['project']} was installed in editable mode. "
        "Install it again, with the tool that you used:\n"
        f'  pip install -e "{record["root"]}"\n'
        f"  uv sync --reinstall-package {record['project']}\n"
        "  hatch env remove"
    )


def current_files(
    model: str, sources: dict[str, str], graphs: Iterable[str]
) -> tuple[dict[str, str], list[str]]:
    """The path of each file of a model and the names of its graphs, given those of the build.

    Since then, a file may have joined or left a folder or a glob.
    """
    record, graphs = _read_record()["models"][model], list(graphs)
    files = {name: path for name, path in record["data"].items() if os.path.isfile(path)} | sources
    for fields, earlier in record["searches"]:
        search = Search(*fields)
        found = search.run()
        gone = {os.path.abspath(Path(search.folder, name)) for name in set(earlier) - set(found)}
        files = {name: path for name, path in files.items() if path not in gone}
        for name in sorted(set(found) - set(earlier)):
            path = os.path.abspath(Path(search.folder, name))
            if search.prefix is not None:
                files.setdefault(posixpath.normpath(posixpath.join(search.prefix, name)), path)
            elif _is_chosen(name, record):
                files[name] = path
                graphs += [name] if name.lower().endswith(".onnx") else []
    # If no graph is left, name the missing ones, so that the loader reports them.
    if remaining := sorted({graph for graph in graphs if graph in files}):
        return files, remaining
    return sources, graphs


def _is_chosen(name: str, record: ModelRecord) -> bool:
    is_excluded = any(matches(name, pattern) for pattern in record["exclude"])
    return is_included(name, record["include"]) and not is_excluded


def _read_record() -> InstallRecord:
    record: InstallRecord = json.loads(Path(__file__).with_name(RECORD).read_bytes())
    return record

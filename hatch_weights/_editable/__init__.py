"""What only an editable install carries: it finds the models' files in the project at each `load`.

The build copies this package into the loader, along with the parser of models.yaml. So it imports
nothing else but the standard library.
"""

import json
import os
import posixpath
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path
from typing import Any, TypedDict

from .matching import Search, is_included, matches

RECORD = "install.json"
# The keys of a model that matter only to a release, and not to which files the model has.
_RELEASE_KEYS = {"externalize", "reason", "license", "ignore-uses", "test"}
_RELEASE_KEYS |= {"wheel", "extra", "download"}


class ModelRecord(TypedDict):
    """How the build found one model's files."""

    searches: list[tuple[Search, list[str]]]  # Each with the names that it found.
    include: list[str]
    exclude: list[str]
    data: dict[str, str]  # The paths of the data files, which need not lie beside their graphs.
    downloads: list[str]  # The paths of remote files, in a cache.


class InstallRecord(TypedDict):
    """The content of install.json."""

    project: str
    root: str
    config: str  # The path of models.yaml.
    config_hash: str  # Of its bytes, so that a file that was not edited needs no parsing.
    list_hash: str
    models: dict[str, ModelRecord]


def list_hash(raw: bytes, file: str) -> str:
    """A hash of the models that a models.yaml lists, and of the files that it gives each one."""
    from .._config import document

    data = document.parse(document.decode(raw, file), file).data()
    if isinstance(data, dict) and isinstance(data.get("models"), dict):
        models = {name: _normal_form(entry) for name, entry in data["models"].items()}
        data = data.get("package"), models
    return sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def _normal_form(value: Any) -> list[Any]:
    """A model's entry or one of its values, in a form that is the same for every way to write it.

    One item equals a list of that item, and a bare address equals a mapping with only `source`.
    """
    if isinstance(value, list):
        return [item for each in value for item in _normal_form(each)]
    if isinstance(value, dict):
        kept = {k: _normal_form(v) for k, v in value.items() if v and k not in _RELEASE_KEYS}
        return kept["source"] if kept.keys() == {"source"} else [kept]
    return [str(value).strip().replace("\\", "/").removeprefix("./")]


def reason_to_reinstall(model: str) -> str | None:
    """What to tell the user, if the install may no longer know where a model's files are."""
    record = _read_record()
    config = Path(record["config"])
    downloads = record["models"][model]["downloads"] if model in record["models"] else []
    if gone := [path for path in (str(config), *downloads) if not os.path.isfile(path)]:
        problem = f"{gone[0]} has been removed"
    else:
        raw = config.read_bytes()
        is_unedited = sha256(raw).hexdigest() == record["config_hash"]
        if is_unedited or list_hash(raw, str(config)) == record["list_hash"]:
            return None
        problem = f"The list of models in {config} has changed"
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

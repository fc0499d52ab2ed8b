"""The keys of models.yaml. `python -m hatch_weights._config.schema` prints the JSON Schema."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import get_args

from . import values
from .kinds import Key, ListOf, NameMap, OneOrMap, Table, Text, choice
from .model import Compression, Externalize


def _size(convert: Callable[[str], int]) -> Text:
    return Text(convert, {"type": ["string", "number"], "pattern": r"^\s*\+?[0-9.]", "minimum": 0})


_ADDRESS = Text(values.address, is_path=True)
_HASH = Text(
    values.sha256, {"type": ["string", "number"], "pattern": "^(sha256:)?[0-9a-fA-F]{64}$"}
)
_SHA256 = Key(
    "sha256", _HASH, "The file's SHA-256. Required for https://, and for hf:// without a commit."
)
_SWITCHES = {word: "always" if is_on else "never" for word, is_on in values.SWITCHES.items()}

_POLICY = Table(
    [
        Key(
            "threshold",
            _size(values.size),
            "A model whose graph plus data is at least this is externalized. Default: 100MB.",
        ),
        Key(
            "alignment",
            _size(values.alignment),
            "Every external tensor starts at a multiple of this. Default: 4KiB.",
        ),
        Key(
            "min-tensor-size",
            _size(values.size),
            "Smaller tensors stay in the graph. Default: 1KiB.",
        ),
        Key(
            "shard-size",
            _size(values.positive_size),
            "The largest data file. A larger tensor gets a file to itself. Default: no limit.",
        ),
        Key(
            "compression",
            choice(get_args(Compression)),
            "auto deflates a file only when a sample of it shrinks by a sixth. Default: auto.",
        ),
        Key(
            "max-wheel-size",
            _size(values.positive_size),
            "The build fails if the wheel is larger. Default: no limit.",
        ),
        Key(
            "licenses",
            ListOf(Text(values.license_identifier, is_name=True)),
            "The SPDX identifiers of the licences that a model may have. Default: any, or none.",
        ),
    ]
)

_FILE = Table(
    [
        Key("source", _ADDRESS, "A file, glob or folder, or an https:// or hf:// address.", True),
        _SHA256,
        Key(
            "name",
            Text(values.file_name, is_path=True, is_name=True),
            "What to call the file or folder in the wheel. Default: its own name.",
        ),
    ],
    shorthand="source",
)

_SWITCH = {"type": "boolean"}
_PROJECT = Text(values.project, is_name=True)
_PATH = Text(values.local_path, is_path=True)
_ARRAYS = OneOrMap(_PATH, NameMap(values.file_name, _PATH))
_PATTERNS = ListOf(Text(values.pattern, is_path=True))

_TEST = Table(
    [
        Key(
            "inputs",
            _ARRAYS,
            "An .npz file of inputs, or one for each graph. Default: generated from the graph.",
        ),
        Key(
            "outputs",
            _ARRAYS,
            "An .npz file of expected outputs, or one for each graph. Default: the source's.",
        ),
        Key(
            "tolerance",
            Text(values.tolerance, {"type": ["number", "string"], "minimum": 0}),
            "Used as both atol and rtol when outputs are compared. Default: 1e-4.",
        ),
        Key(
            "max-private-memory",
            _size(values.positive_size),
            "The most private memory that loading and running may add. Default: no limit.",
        ),
    ]
)

_MODEL = Table(
    [
        Key(
            "source",
            _ADDRESS,
            "An .onnx file or a folder: its path, or its https:// or hf:// address.",
            True,
        ),
        _SHA256,
        Key(
            "data-sha256",
            NameMap(values.file_name, _HASH),
            "The SHA-256 of each of the source's external data files, by location.",
        ),
        Key(
            "externalize",
            choice(get_args(Externalize), _SWITCHES),
            "auto converts a model at or over the threshold. Default: auto.",
        ),
        Key("reason", Text(), "Why a model at or over the threshold has `externalize: never`."),
        Key(
            "license",
            Text(is_name=True),
            "The model's licence, as an SPDX expression or free text.",
        ),
        Key(
            "files",
            ListOf(_FILE),
            "Other files that ship in the model's folder, such as a tokenizer.",
        ),
        Key("include", _PATTERNS, "The files of a folder that ship. Default: all but hidden ones."),
        Key("exclude", _PATTERNS, "The files of a folder that do not ship."),
        Key(
            "keep-path",
            Text(values.switch, _SWITCH),
            "Ship the model at its path in the package, not under `_weights`. Default: false.",
        ),
        Key(
            "ignore-uses",
            Text(values.switch, _SWITCH),
            "Convert a kept model although the package seems to depend on its original file.",
        ),
        Key(
            "wheel",
            _PROJECT,
            "The name of a separate wheel, which the app then requires.",
        ),
        Key("extra", _PROJECT, "Require that wheel only for this extra of the app."),
        Key(
            "download",
            Text(values.download_folder),
            "The address of the folder that serves that wheel. The app downloads it on first use.",
        ),
        Key(
            "test",
            OneOrMap(Text(lambda text: {} if values.switch(text) else None, _SWITCH), _TEST),
            "Run the packaged model in every wheel build.",
        ),
    ],
    shorthand="source",
)

DOCUMENT = Table(
    [
        Key(
            "package",
            Text(values.package, is_name=True),
            "The package that gets `_weights`. Optional when the wheel has just one.",
        ),
        Key("policy", _POLICY, "The rules for every model."),
        Key("models", NameMap(values.model_name, _MODEL), "Each model, under its name.", True),
    ],
    holds_anchors=True,
)


def json_schema() -> str:
    """The text of models.schema.json."""
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "models.yaml"}
    return json.dumps({**header, **DOCUMENT.schema()}, indent=2)


if __name__ == "__main__":
    print(json_schema())

"""The format of manifest.json. Every later release must go on reading every earlier format."""

# The annotations are not postponed here, because `_check_type` reads them.
import hashlib
import json
import re
from typing import Any, TypedDict, get_args, get_origin, is_typeddict

from .errors import WeightsError

NAME = "manifest.json"
FORMAT = 3


class FileEntry(TypedDict):
    """What identifies the content of one file."""

    size: int
    sha256: str


class Origin(TypedDict):
    """Where the build got a model from."""

    source: str
    sha256: str | None


class Download(TypedDict):
    """Where the loader gets a model wheel that is not installed, and how it verifies it."""

    url: str  # The address of the wheel itself.
    size: int  # The wheel has at most this many bytes.
    manifest_sha256: str  # Of the wheel's manifest, which has the hash of every other file.


# Python 3.10 has no NotRequired, so keys that may be absent are declared in a base class.
class _OptionalPinKeys(TypedDict, total=False):
    download: Download


class WheelPin(_OptionalPinKeys):
    """The model wheel that holds a model."""

    name: str
    version: str
    extra: str | None
    app: str  # The project that requires it.


class TestEntry(TypedDict):
    """What `check --run` needs to know of a model's `test` where there is no models.yaml."""

    max_private_memory: int | None
    has_inputs: bool


class _OptionalModelKeys(TypedDict, total=False):
    # In an editable install: the absolute path of each graph and companion, by its shipped name.
    # `files` and `data` are then empty, and the loader reads them from these files.
    sources: dict[str, str]


class ModelEntry(_OptionalModelKeys):
    """Everything that the manifest says of one model."""

    graphs: list[str]
    data: list[str]
    files: dict[str, FileEntry]  # Everything in the model's folder.
    paths: dict[str, str]  # With keep-path: where each file lies, from the manifest's folder.
    wheel: WheelPin | None  # If set, the files are listed in that wheel's manifest and not here.
    origin: Origin
    license: str | None
    externalize: str
    reason: str | None
    test: TestEntry | None
    free_dimensions: list[tuple[str, str]]
    weight_bytes: int  # The size of its initializers and Constants.


class Manifest(TypedDict):
    """The content of manifest.json."""

    format: int
    version: str | None  # Of the model wheel, if this is the manifest of one.
    threshold: int
    alignment: int
    models: dict[str, ModelEntry]


def member_of(model: str, entry: ModelEntry, name: str) -> str:
    """The path of one of a model's files, from the manifest's folder."""
    return entry["paths"].get(name) or f"{model}/{name}"


def package_of(project: str) -> str:
    """The top-level package in which a model wheel or an editable install keeps its models."""
    return f"_{re.sub(r'[^a-z0-9]+', '_', project.lower())}_weights"


def encode(manifest: Manifest) -> bytes:
    """The bytes of manifest.json."""
    return json.dumps(manifest, separators=(",", ":")).encode() + b"\n"


def decode(text: bytes, where: str, fix: str) -> Manifest:
    """Read a manifest of any format. An error names `where` it is, and ends with `fix`."""
    try:
        manifest: Manifest = json.loads(text)
        if manifest["format"] > FORMAT:
            raise WeightsError(
                f"{where} has format {manifest['format']}, and this release reads up to "
                f"{FORMAT}. Upgrade hatch-weights."
            )
        if manifest["format"] == 1:
            _migrate_format_1(manifest)
        for model in manifest["models"].values() if manifest["format"] <= 2 else ():
            migrate_entry_of_format_2(model)
        _check_type(NAME, manifest, Manifest)
        for model in manifest["models"].values():
            files = model.get("sources") or model["files"]
            if absent := {*model["graphs"], *model["data"]} - files.keys():
                raise KeyError(min(absent))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise WeightsError(f"{where} is damaged ({error!r}). {fix}") from None
    return manifest


def _migrate_format_1(manifest: Any) -> None:
    manifest["version"] = None
    for model in manifest["models"].values():
        model.update(graphs=[model.pop("graph")], paths={}, wheel=None, test=None)


def migrate_entry_of_format_2(model: Any) -> None:
    """Format 2 listed each tensor's place, which the loader now reads from the graph."""
    places = {tuple(tensor[3:]) for tensor in model.pop("tensors")}
    model["weight_bytes"] = sum(size for _file, _offset, size in places)


def _check_type(key: str, value: Any, kind: Any) -> None:
    """Raise unless a JSON value has the declared type. Lists can be long, and are not entered."""
    if type(None) in get_args(kind):
        if value is not None:
            _check_type(key, value, get_args(kind)[0])
    elif not isinstance(value, dict if is_typeddict(kind) else get_origin(kind) or kind):
        raise TypeError(key)
    elif is_typeddict(kind):
        for name, declared in kind.__annotations__.items():
            if name in value or name in kind.__required_keys__:
                _check_type(name, value[name], declared)
    elif isinstance(value, dict):
        for name, item in value.items():
            _check_type(name, item, get_args(kind)[1])


def fingerprint(*facts: object) -> str:
    """A short, stable name for some JSON values."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]

"""The contents of models.yaml. A field with a `Key` is a key of the file, read and described there.

The keys are found in the annotations, so this module does not postpone their evaluation.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, get_args

from . import urls, values
from .alignment import LayoutSettings
from .kinds import Key, by_name, choice, keys_of, list_of, one_or_map, table, text
from .kinds import Where as Where

Compression = Literal["auto", "store", "deflate"]
Externalize = Literal["auto", "always", "never"]

_SIZE, _LIMIT, _ALIGNMENT = (
    text(read, type=["string", "number"], pattern=r"^\s*\+?[0-9.]", minimum=0)
    for read in (values.size, values.positive_size, values.alignment)
)
_HASH = text(values.sha256, type=["string", "number"], pattern="^(sha256:)?[0-9a-fA-F]{64}$")
_SWITCH = text(values.switch, type="boolean")
_FILE_NAME = text(values.file_name, is_path=True, is_name=True)
_NAME = text(is_name=True)
_PROJECT = text(values.project, is_name=True)
_PATTERNS = list_of(text(values.pattern, is_path=True))


@dataclass(frozen=True)
class Policy:
    """The `policy` table: the rules for every model."""

    threshold: Annotated[
        int,
        Key(_SIZE, "A model of this size or more is converted. Default: 100MB."),
    ] = 100_000_000
    alignment: Annotated[
        int, Key(_ALIGNMENT, "Tensors start at a multiple of this. Default: 4KiB.")
    ] = 4096
    min_tensor_size: Annotated[
        int, Key(_SIZE, "Smaller tensors stay in the graph. Default: 1KiB.")
    ] = 1024
    shard_size: Annotated[
        int | None, Key(_LIMIT, "The largest data file. A larger tensor gets a file to itself.")
    ] = None
    compression: Annotated[
        Compression,
        Key(choice(get_args(Compression)), "auto, the default, deflates what shrinks by a sixth."),
    ] = "auto"
    max_wheel_size: Annotated[int | None, Key(_LIMIT, "A larger wheel fails the build.")] = None
    licenses: Annotated[
        tuple[str, ...] | None,
        Key(list_of(_NAME), "The licences that a model may have. Default: any, or none."),
    ] = None

    @property
    def settings(self) -> LayoutSettings:
        return LayoutSettings(self.min_tensor_size, self.alignment, self.shard_size)


@dataclass(frozen=True)
class Source:
    """Where a model or a companion comes from."""

    kind: Literal["path", "url", "hf"]
    address: str = field(repr=False)  # A URL may hold credentials.
    where: Where
    sha256: Annotated[
        str | None,
        Key(_HASH, "The file's SHA-256. Required for https://, and for hf:// without a commit."),
    ] = None
    name: Annotated[str | None, Key(_FILE_NAME, "What to call it in the wheel.")] = None

    @property
    def public(self) -> str:
        return urls.public(self.address) if self.kind == "url" else self.address


_ADDRESS = text(values.address, is_path=True).then(lambda a, where: Source(a[0], a[1], where))
_FILE_SOURCE = Key(_ADDRESS, "A file, glob or folder: a path, https:// or hf://.", required=True)
_FILE = table({"source": _FILE_SOURCE, **keys_of(Source)}, shorthand="source").then(
    lambda given, _: replace(given.pop("source"), **given)
)


@dataclass(frozen=True)
class ArrayFile:
    """An .npz file with a test's inputs or outputs."""

    graph: str | None  # None for the model's only graph.
    path: str
    where: Where


def _with_place(value: object, where: Where) -> tuple[object, Where]:
    return value, where


def _array_files(found: Any, _: Where) -> tuple[ArrayFile, ...]:
    by_graph = found if isinstance(found, dict) else {None: found}
    return tuple(ArrayFile(graph, *file) for graph, file in by_graph.items())


_PATH = text(values.local_path, is_path=True).then(_with_place)
_ARRAYS = one_or_map(_PATH, by_name(values.file_name, _PATH)).then(_array_files)
_TOLERANCE = text(values.tolerance, type=["number", "string"], minimum=0)


@dataclass(frozen=True)
class ModelTestConfig:
    """A model's `test` table."""

    where: Where
    inputs: Annotated[
        tuple[ArrayFile, ...],
        Key(_ARRAYS, "An .npz file of inputs, or one for each graph. Default: generated ones."),
    ] = ()
    outputs: Annotated[
        tuple[ArrayFile, ...],
        Key(_ARRAYS, "An .npz file of outputs, or one for each graph. Default: the source's."),
    ] = ()
    tolerance: Annotated[
        float, Key(_TOLERANCE, "Both atol and rtol when outputs are compared. Default: 1e-4.")
    ] = 1e-4
    max_private_memory: Annotated[
        int | None, Key(_LIMIT.then(_with_place), "The most private memory that a run may add.")
    ] = None
    budget_where: Where | None = None


def _test(given: Any, where: Where) -> ModelTestConfig | None:
    if isinstance(given, bool):
        return ModelTestConfig(where) if given else None
    budget, place = given.pop("max_private_memory", (None, None))
    return ModelTestConfig(where, **given, max_private_memory=budget, budget_where=place)


_TEST = one_or_map(_SWITCH, table(keys_of(ModelTestConfig))).then(_test)
_EXTERNALIZE = choice(
    get_args(Externalize),
    {word: "always" if is_on else "never" for word, is_on in values.SWITCHES.items()},
)


@dataclass(frozen=True)
class ModelConfig:
    """One entry under `models`. Its `sha256` key is read into its source."""

    name: str
    where: Where
    source: Annotated[
        Source, Key(_ADDRESS, "An .onnx file or a folder: a path, https:// or hf://.", True)
    ]
    data_sha256: Annotated[
        Mapping[str, str],
        Key(by_name(values.file_name, _HASH), "The SHA-256 of each external data file, by name."),
    ] = field(default_factory=dict)
    externalize: Annotated[
        Externalize, Key(_EXTERNALIZE, "auto, the default, converts a model from the threshold.")
    ] = "auto"
    reason: Annotated[str | None, Key(text(), "Why a large model is not converted.")] = None
    license: Annotated[str | None, Key(_NAME, "An SPDX expression, or free text.")] = None
    files: Annotated[
        tuple[Source, ...],
        Key(list_of(_FILE), "Files that ship with it, such as a tokenizer."),
    ] = ()
    include: Annotated[
        tuple[str, ...], Key(_PATTERNS, "A folder's files that ship. Default: all but hidden ones.")
    ] = ()
    exclude: Annotated[tuple[str, ...], Key(_PATTERNS, "A folder's files that do not ship.")] = ()
    keep_path: Annotated[
        bool, Key(_SWITCH, "Ship the model at its path in the package, not under `_weights`.")
    ] = False
    ignore_uses: Annotated[
        bool, Key(_SWITCH, "Convert it although the package seems to depend on the original file.")
    ] = False
    wheel: Annotated[str | None, Key(_PROJECT, "The name of a separate wheel for it.")] = None
    extra: Annotated[str | None, Key(_PROJECT, "Require that wheel only for this extra.")] = None
    download: Annotated[
        str | None,
        Key(text(values.download_folder), "The URL of the folder to download that wheel from."),
    ] = None
    test: Annotated[
        ModelTestConfig | None, Key(_TEST, "Run the packaged model in every wheel build.")
    ] = None


def _model(given: dict[str, Any], where: Where) -> ModelConfig:
    given["source"] = replace(given["source"], sha256=given.pop("sha256", None))
    return ModelConfig(str(where.path[-1]), where, **given)


_MODEL = table({**keys_of(ModelConfig), "sha256": keys_of(Source)["sha256"]}, shorthand="source")
_MODELS = by_name(values.model_name, _MODEL.then(_model)).then(lambda m, _: tuple(m.values()))
_POLICY = table(keys_of(Policy)).then(lambda given, _: Policy(**given))
_PACKAGE = text(values.package, is_name=True)


@dataclass(frozen=True)
class Config:
    """The models of one wheel, and the settings that they are built with."""

    models: Annotated[tuple[ModelConfig, ...], Key(_MODELS, "Each model, under its name.", True)]
    policy: Annotated[Policy, Key(_POLICY, "The rules for every model.")]
    file: str  # What messages name: models.yaml from the project's root, or a repaired wheel.
    package: Annotated[
        str | None, Key(_PACKAGE, "The package that gets `_weights`, if the wheel has several.")
    ] = None
    package_line: int = 0
    raw: bytes = field(default=b"", repr=False)  # The bytes of models.yaml, if there is one.

    @property
    def package_where(self) -> Where:
        return Where(self.file, self.package_line, "package" if self.package_line else "")

    @property
    def extras(self) -> list[str]:
        return [model.extra for model in self.models if model.extra]

    @property
    def sources(self) -> list[Source]:
        return [source for model in self.models for source in (model.source, *model.files)]


DOCUMENT = table(keys_of(Config))

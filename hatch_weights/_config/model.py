"""The contents of models.yaml."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from . import urls
from .alignment import LayoutSettings

Compression = Literal["auto", "store", "deflate"]
Externalize = Literal["auto", "always", "never"]


@dataclass(frozen=True)
class Where:
    """A line and key of models.yaml, which an error message starts with."""

    file: str
    line: int  # 0 if there is no line to point to.
    key: str = ""

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return f"{place}: {self.key}" if self.key else place

    def below(self, key: str, line: int) -> Where:
        """The place of a key that is nested in this one."""
        shown = key if key.isprintable() and len(key) <= 80 else repr(key[:80])
        return Where(self.file, line, f"{self.key}.{shown}" if self.key else shown)


@dataclass(frozen=True)
class Source:
    """Where a model or a companion comes from."""

    kind: Literal["path", "url", "hf"]
    address: str = field(repr=False)  # A URL may hold credentials.
    where: Where
    sha256: str | None = None
    name: str | None = None  # What to call one of `files` in the wheel.

    @property
    def public(self) -> str:
        return urls.public(self.address) if self.kind == "url" else self.address


@dataclass(frozen=True)
class Policy:
    """The `policy` table: the rules for every model."""

    threshold: int = 100_000_000
    alignment: int = 4096
    min_tensor_size: int = 1024
    shard_size: int | None = None
    compression: Compression = "auto"
    max_wheel_size: int | None = None
    licenses: tuple[str, ...] | None = None  # None allows any licence, and a model with none.

    @property
    def settings(self) -> LayoutSettings:
        return LayoutSettings(self.min_tensor_size, self.alignment, self.shard_size)


@dataclass(frozen=True)
class ArrayFile:
    """An .npz file with a test's inputs or outputs."""

    graph: str | None  # None for the model's only graph.
    path: str
    where: Where


@dataclass(frozen=True)
class ModelTestConfig:
    """A model's `test` table."""

    where: Where
    inputs: tuple[ArrayFile, ...] = ()
    outputs: tuple[ArrayFile, ...] = ()
    tolerance: float = 1e-4
    max_private_memory: int | None = None
    budget_where: Where | None = None


@dataclass(frozen=True)
class ModelConfig:
    """One entry under `models`."""

    name: str
    where: Where
    source: Source
    data_sha256: Mapping[str, str] = field(default_factory=dict)
    externalize: Externalize = "auto"
    reason: str | None = None
    license: str | None = None
    files: tuple[Source, ...] = ()
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    keep_path: bool = False
    ignore_uses: bool = False
    wheel: str | None = None  # Normalized, as `extra` is.
    extra: str | None = None
    download: str | None = None  # The address of a folder, with a slash at its end.
    test: ModelTestConfig | None = None


@dataclass(frozen=True)
class Config:
    """The models of one wheel, and the settings that they are built with."""

    models: tuple[ModelConfig, ...]
    policy: Policy
    file: str  # What messages name: models.yaml from the project's root, or a repaired wheel.
    package: str | None = None
    package_line: int = 0

    @property
    def package_where(self) -> Where:
        return Where(self.file, self.package_line, "package" if self.package_line else "")

    @property
    def extras(self) -> list[str]:
        return [model.extra for model in self.models if model.extra]

    @property
    def sources(self) -> list[Source]:
        return [source for model in self.models for source in (model.source, *model.files)]


@dataclass(frozen=True, kw_only=True)
class ConfigFile(Config):
    """A config that was read from models.yaml, with the file's bytes and text."""

    raw: bytes = field(repr=False)
    text: str = field(repr=False)

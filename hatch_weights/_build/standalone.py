"""Treat a file or a folder as a project's one model, for the commands that need no models.yaml."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

from .._config.alignment import LayoutSettings
from .._config.model import ModelConfig, Policy, Source, Where
from .._convert.structure import ScannedModel
from .project import Project
from .resolve import resolve

MODEL = "model"


def project_for(path: Path, settings: LayoutSettings, *, graphs_only: bool) -> Project:
    """A project that externalizes the model at a path, whatever its size."""
    where = Where(str(path), 0)
    source = Source("path", path.as_posix(), where)
    include = ("*.onnx",) if graphs_only and path.is_dir() and any(path.rglob("*.onnx")) else ()
    model = ModelConfig(MODEL, where, source, externalize="always", include=include)
    return Project.in_memory([model], Policy(**asdict(settings)), path.name)


def scan_folder(path: Path) -> dict[str, ScannedModel]:
    """The graphs of a folder, by their names in it."""
    (model,) = resolve(project_for(path, LayoutSettings(), graphs_only=True))
    return dict(model.graphs)

"""Plan or convert a model given by its path, for the commands that need no models.yaml."""

from __future__ import annotations

import os
from pathlib import Path

from .._archive.partial import replacing
from .._archive.publish import explain_write_errors
from .._config.alignment import LayoutSettings
from .._config.load import config_error
from .._config.model import ModelConfig, Policy, Source, Where
from .._config.paths import ProjectFolder
from .._convert.externalize import write_files
from .._convert.structure import ScannedModel
from ..runtime._shared.disk import flush
from ..runtime._shared.errors import WeightsError
from .models import ModelPlan, plan_model
from .resolve import ResolvedModel, resolve_in

MODEL = "model"


def plan_path(path: Path, settings: LayoutSettings, *, graphs_only: bool) -> ModelPlan:
    """Plan a file or a folder as one externalized model. No release policy applies to it."""
    policy = Policy(
        alignment=settings.alignment,
        min_tensor_size=settings.min_tensor_size,
        shard_size=settings.shard_size,
        compression="store",
    )
    resolved = _resolve_path(path, graphs_only=graphs_only)
    try:
        return plan_model(resolved, policy)
    except WeightsError as error:
        raise config_error([(resolved.config.where, str(error))]) from None


def scan_folder(path: Path) -> dict[str, ScannedModel]:
    """The graphs of a folder, by their names in it."""
    return dict(_resolve_path(path, graphs_only=True).graphs)


def _resolve_path(path: Path, *, graphs_only: bool) -> ResolvedModel:
    where = Where(str(path), 0)
    source = Source("path", path.as_posix(), where)
    include = ("*.onnx",) if graphs_only and path.is_dir() and any(path.rglob("*.onnx")) else ()
    model = ModelConfig(MODEL, where, source, externalize="always", include=include)
    return resolve_in(ProjectFolder(Path.cwd(), may_be_sdist=False), "", [model])[0]


def convert_folder(source: Path, destination: Path, settings: LayoutSettings) -> ModelPlan:
    """Write a folder as a wheel would have it. It appears whole or not at all."""
    if os.path.lexists(destination) and (not destination.is_dir() or any(destination.iterdir())):
        raise WeightsError(f"{destination} already exists. Name a new or an empty folder.")
    if destination.resolve().is_relative_to(source.resolve()):
        raise WeightsError(f"{destination} is inside the source. Choose another destination.")
    model = plan_path(source, settings, graphs_only=False)
    with explain_write_errors(destination), replacing(destination) as partial:
        write_files(partial, model.files, destination.name, quiet=False)
        for name in model.files:
            flush(partial / name)
    return model

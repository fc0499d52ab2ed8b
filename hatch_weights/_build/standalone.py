"""A file or folder that no models.yaml lists, for the commands that take a model's path."""

from __future__ import annotations

import os
from pathlib import Path

from .._alignment import Settings
from .._archive.partial import replacing
from .._archive.publish import writing
from .._config.model import Config, ModelConfig, Policy, Source, Where
from .._convert.externalize import write_files
from .._convert.structure import ScannedModel
from .._paths import ProjectFolder
from ..runtime._shared.disk import flush
from ..runtime._shared.errors import WeightsError
from .models import ModelPlan, plan_models
from .project import Project
from .resolve import resolve

MODEL = "model"


def standalone_project(path: Path, settings: Settings, *, graphs_only: bool) -> Project:
    """A project whose one model is this, always externalized."""
    where = Where(str(path), 0)
    source = Source("path", path.as_posix(), where)
    include = ("*.onnx",) if graphs_only and path.is_dir() and any(path.rglob("*.onnx")) else ()
    model = ModelConfig(MODEL, where, source, externalize="always", include=include)
    # Nothing is released, so the threshold is set where the policy refuses nothing.
    layout = settings.alignment, settings.min_tensor_size, settings.shard_size
    policy = Policy(1 << 62, *layout, compression="store")
    folder = ProjectFolder(Path.cwd(), may_be_sdist=False)
    return Project(folder, Config.made_up([model], policy, ""), None)


def scan_folder(path: Path) -> dict[str, ScannedModel]:
    project = standalone_project(path, Settings(), graphs_only=True)
    return dict(resolve(project, project.config.models)[0].graphs)


def convert_folder(source: Path, destination: Path, settings: Settings) -> ModelPlan:
    """Write a folder as a wheel would have it. It appears whole or not at all."""
    if os.path.lexists(destination) and (not destination.is_dir() or any(destination.iterdir())):
        raise WeightsError(f"{destination} already exists. Name a new or an empty folder.")
    if destination.resolve().is_relative_to(source.resolve()):
        raise WeightsError(f"{destination} is inside the source. Choose another destination.")
    project = standalone_project(source, settings, graphs_only=False)
    (model,) = plan_models(resolve(project, project.config.models), project.config.policy)
    with writing(destination), replacing(destination) as partial:
        write_files(partial, model.files, destination.name, quiet=False)
        for name in model.files:
            flush(partial / name)
    return model

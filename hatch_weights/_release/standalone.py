"""Treat a file or a folder as a project's one model, for the commands that need no models.yaml."""

from dataclasses import asdict
from pathlib import Path

from .._config.alignment import LayoutSettings
from .._config.model import ModelConfig, Policy, Source, Where
from .._convert.scan import scan_file
from .._convert.structure import ScannedModel
from .models import ModelPlan, plan_model
from .project import Project
from .resolve import resolve

MODEL = "model"


def plan_alone(path: Path, settings: LayoutSettings, *, graphs_only: bool) -> ModelPlan:
    """Plan to externalize the model at a path, whatever its size."""
    project = _project_for(path, settings, graphs_only=graphs_only)
    return plan_model(resolve(project)[0], project.config.policy)


def scan_graphs(path: Path) -> dict[str, ScannedModel]:
    """The graph at a path, or the graphs of a folder, by name."""
    if not path.is_dir():
        return {path.name: scan_file(path)}
    return resolve(_project_for(path, LayoutSettings(), graphs_only=True))[0].graphs


def _project_for(path: Path, settings: LayoutSettings, *, graphs_only: bool) -> Project:
    where = Where(str(path), 0)
    source = Source("path", path.as_posix(), where)
    include = ("*.onnx",) if graphs_only and path.is_dir() and any(path.rglob("*.onnx")) else ()
    model = ModelConfig(MODEL, where, source, externalize="always", include=include)
    return Project.in_memory([model], Policy(**asdict(settings)), path.name)

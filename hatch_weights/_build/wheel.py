# TEMPORARY
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .._archive.reading import WheelFile
from .._config.model import Config
from .models import ModelPlan
from .models import plan_project as plan_project
from .project import Project
from .release import BuildResult as BuildResult
from .release import build_release

TestStep = Any


def build_wheel(
    models: Sequence[ModelPlan],
    config: Config,
    base: WheelFile,
    origins: Mapping[str, Path],
    target: Path,
    project: Project | None = None,
    test: TestStep = None,
) -> BuildResult:
    project = project or Project.in_memory(config.models, config.policy, config.file)
    return build_release(project, models, target, base, origins)

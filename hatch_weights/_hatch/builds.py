"""Hand one of Hatchling's builds over to the planner: a wheel, an editable wheel or an sdist.

Each class plans the models as it is made, and has a `summary` with a line for each model.
`withheld` names the members that Hatchling should skip, since compressing them only wastes time.
`write` makes the artifact from Hatchling's, given the project's file behind each member.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._archive.reading import BaseWheel, WheelFile
from .._config.names import project_name
from .._release import sdist
from .._release.credentials import public_config, require_named_files
from .._release.editable import build_editable_wheel
from .._release.fates import leaving, wheel_fates
from .._release.models import plan_project
from .._release.placing import kept_members
from .._release.plan import plan_release
from .._release.project import Project
from .._release.release import BuildResult, build_release
from .._release.resolve import resolve
from ..runtime._shared.errors import WeightsError
from . import selection
from .project import TABLE, config_file, hook_settings
from .uv_cache import rebuild_unless_watched


class WheelBuild:
    """A wheel for a release."""

    def __init__(self, project: Project, builder: Any) -> None:
        require_hook_on_sdist(project, builder)
        self._project, self._builder = project, builder
        self._models = plan_project(project)
        self._resolved = [model.resolved for model in self._models]
        self.summary = [model.summary() for model in self._models]

    def withheld(self, origins: Mapping[str, Path]) -> set[str]:
        base = BaseWheel({}, origins)
        kept = kept_members(self._models, base)
        return leaving(wheel_fates(self._project, self._resolved, base, kept))

    def write(self, base: Path, origins: Mapping[str, Path], target: Path) -> BuildResult:
        rebuild_unless_watched(self._project)
        with WheelFile.at(base) as wheel:
            stem = wheel.record.filename.removesuffix(".dist-info/RECORD")
            origins = {**origins, **selection.shared_files(self._builder, stem)}
            return build_release(self._project, self._models, target, wheel, origins)


class EditableBuild:
    """An editable wheel, which is not a release."""

    def __init__(self, project: Project, builder: Any) -> None:
        self._project, self._resolved = project, resolve(project)
        self.summary: list[str] = []

    def withheld(self, origins: Mapping[str, Path]) -> set[str]:
        return leaving(wheel_fates(self._project, self._resolved, BaseWheel({}, origins), {}))

    def write(self, base: Path, origins: Mapping[str, Path], target: Path) -> BuildResult:
        with WheelFile.at(base) as wheel:
            return build_editable_wheel(self._project, self._resolved, wheel, origins, target)


class SdistBuild:
    """An sdist, which must be able to build its wheel."""

    def __init__(self, project: Project, builder: Any) -> None:
        self._project, self._builder = project, builder
        wheel_builder = _sibling(builder, "wheel")
        if not _has_hook(wheel_builder, project):
            raise WeightsError(
                f"pyproject.toml: the hook reads {project.config.file} only for the sdist, so the "
                f"wheel would lack those models. Set it up for every target with {TABLE}."
            )
        require_named_files(project.config)
        self._models = plan_project(project)
        self._resolved = [model.resolved for model in self._models]
        self.summary = list(map(sdist.summary, self._resolved))
        self._named = selection.named_files(wheel_builder)
        try:
            self._wheel = selection.base_wheel(wheel_builder)
        except ValueError:  # Hatchling finds no package. Another hook may be about to make it.
            self._wheel = selection.empty_wheel(wheel_builder)
        # Fail where the wheel would, unless other hooks make it too different to tell.
        if self._wheel.origins and set(wheel_builder.config.hook_config) <= {"weights"}:
            plan_release(project, self._models, self._wheel)

    def withheld(self, origins: Mapping[str, Path]) -> set[str]:
        return leaving(self._plan(origins).fates)

    def write(self, base: Path, origins: Mapping[str, Path], target: Path) -> BuildResult:
        built = sdist.build_sdist(self._project, self._resolved, self._plan(origins), base, target)
        return replace(built, warnings=[*built.warnings, *_local_path_warnings(self._builder)])

    def _plan(self, origins: Mapping[str, Path]) -> sdist.SdistPlan:
        return sdist.plan_sdist(self._project, self._resolved, origins, self._wheel, self._named)


Build = WheelBuild | EditableBuild | SdistBuild


def require_hook_on_sdist(project: Project, wheel_builder: Any) -> None:
    """Refuse a project whose sdist Hatchling alone would build, with what must not be in it."""
    builder, config = _sibling(wheel_builder, "sdist"), project.config
    has_hook = _has_hook(builder, project)
    is_always_on = has_hook and (hook_settings(builder) or {}).get("enable-by-default", True)
    if not is_always_on and public_config(config) != config.raw:
        leak = f"the credentials in {config.file}"
    elif not has_hook and any(m.wheel and m.source.kind == "path" for m in config.models):
        leak = "the models that have wheels of their own"
    else:
        return
    raise WeightsError(
        f"pyproject.toml: an sdist would be built without the hook, and could publish {leak}. "
        f"Turn the hook on for every build with {TABLE}."
    )


def _has_hook(builder: Any, project: Project) -> bool:
    """Whether a builder's target has the hook, with this project's models.yaml."""
    settings = hook_settings(builder)
    return settings is not None and config_file(settings) == project.config.file


def _sibling(builder: Any, target: str) -> Any:
    """The same project's builder for another target."""
    kind = builder.plugin_manager.builder.get(target)
    return kind(builder.root, builder.plugin_manager, metadata=builder.metadata)


def _local_path_warnings(builder: Any) -> list[str]:
    """Warn if the sdist's build needs a copy of hatch-weights that only this machine has."""
    config = builder.metadata.config
    places = [
        requirement.partition("@")[2].strip()
        for requirement in config.get("build-system", {}).get("requires", [])
        if project_name(requirement) == "hatch-weights"
    ]
    local = [place for place in places if place and ("file:" in place or "://" not in place)]
    source = config.get("tool", {}).get("uv", {}).get("sources", {}).get("hatch-weights")
    if isinstance(source, dict) and "path" in source:
        local.append(source["path"])
    return [
        f"pyproject.toml requires hatch-weights from {place}, so the sdist builds only where that "
        "path exists. Before you publish the sdist, require it by a git URL instead."
        for place in local
    ]

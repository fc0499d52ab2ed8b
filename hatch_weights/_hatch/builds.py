"""Hand one of Hatchling's builds over to the planner: a wheel, an editable wheel or an sdist."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .._archive.reading import BaseWheel, WheelFile
from .._config.names import project_name
from .._release.credentials import public_config, require_named_files
from .._release.fates import leaving, wheel_fates
from .._release.models import plan_project
from .._release.placing import kept_members
from .._release.project import Project
from .._release.release import BuildResult, build_release
from .._release.resolve import resolve
from ..runtime._shared.errors import WeightsError
from . import selection
from .project import TABLE, config_file, hook_settings

Origins = Mapping[str, Path]  # The project's file behind each member of Hatchling's artifact.


class Build(NamedTuple):
    """A build whose models have been planned, and its steps that wait for Hatchling."""

    summary: list[str]  # A line for each model.
    withheld: Callable[[Origins], set[str]]  # The members that Hatchling need not compress.
    write: Callable[[Path, Origins, Path], BuildResult]  # From Hatchling's artifact to the target.


def wheel_build(project: Project, builder: Any) -> Build:
    """A wheel for a release."""
    require_hook_on_sdist(project, builder)
    models = plan_project(project)

    def withheld(origins: Origins) -> set[str]:
        base, resolved = BaseWheel({}, origins), [model.resolved for model in models]
        return leaving(wheel_fates(project, resolved, base, kept_members(models, base)))

    def write(base: Path, origins: Origins, target: Path) -> BuildResult:
        if "UV" in os.environ:  # uv sets that for what it runs.
            from .uv_cache import rebuild_unless_watched

            rebuild_unless_watched(project)
        with WheelFile.at(base) as wheel:
            stem = wheel.record.filename.removesuffix(".dist-info/RECORD")
            origins = {**origins, **selection.shared_files(builder, stem)}
            return build_release(project, models, target, wheel, origins)

    return Build([model.summary() for model in models], withheld, write)


def editable_build(project: Project, builder: Any) -> Build:
    """An editable wheel, which is not a release."""
    from .._release.editable import build_editable_wheel

    resolved = resolve(project)

    def withheld(origins: Origins) -> set[str]:
        return leaving(wheel_fates(project, resolved, BaseWheel({}, origins), {}))

    def write(base: Path, origins: Origins, target: Path) -> BuildResult:
        with WheelFile.at(base) as wheel:
            return build_editable_wheel(project, resolved, wheel, origins, target)

    return Build([], withheld, write)


def sdist_build(project: Project, builder: Any) -> Build:
    """An sdist, which must be able to build its wheel."""
    from .._release import sdist

    wheel_builder = _sibling(builder, "wheel")
    if not _has_hook(wheel_builder, project):
        raise WeightsError(
            f"pyproject.toml: the hook reads {project.config.file} only for the sdist, so the "
            f"wheel would lack those models. Set it up for every target with {TABLE}."
        )
    require_named_files(project.config)
    models, named = plan_project(project), selection.named_files(wheel_builder)
    resolved = [model.resolved for model in models]
    try:
        wheel = selection.base_wheel(wheel_builder)
    except ValueError:  # Hatchling finds no package. Another hook may be about to make it.
        wheel = selection.empty_wheel(wheel_builder)

    def withheld(origins: Origins) -> set[str]:
        return leaving(sdist.plan_sdist(project, resolved, origins, wheel, named).fates)

    def write(base: Path, origins: Origins, target: Path) -> BuildResult:
        plan = sdist.plan_sdist(project, resolved, origins, wheel, named)
        if wheel.origins and not selection.has_other_hooks(wheel_builder):
            sdist.require_buildable(project, models, plan, wheel)
        built = sdist.build_sdist(project, resolved, plan, base, target)
        built.warnings.extend(_local_path_warnings(builder))
        return built

    return Build(list(map(sdist.summary, resolved)), withheld, write)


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
        f"Turn the hook on for every build with {TABLE}, and delete any such sdist."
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

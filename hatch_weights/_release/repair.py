"""Do to a finished wheel, from any build backend, what the hook does to Hatchling's."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .._archive.atomic import Draft, explain_write_errors, set_aside
from .._archive.content import identity_of
from .._archive.listing import Listing
from .._archive.metadata import Metadata
from .._archive.reading import WheelFile, installed_path, is_package_member
from .._checks import integrity, rules
from .._checks.gate import check_wheel
from .._config.compose import model_names
from .._config.model import ModelConfig, Policy, Source, Where
from .._convert.structure import ScannedModel
from ..runtime._shared.errors import WeightsError
from .models import ModelPlan, plan_models, plan_project
from .project import Project
from .release import BuildResult, build_release
from .resolve import ResolvedModel


def repair(
    path: Path, folder: Path, project: Project | None, threshold: int | None, *, ignore_uses: bool
) -> BuildResult:
    """Write the repaired wheel to `folder`. `project` is the one that it was built from, if any."""
    target = folder / path.name
    if identity_of(target) == identity_of(path):
        raise WeightsError(
            f"Writing {target} would change the input. Choose another folder with -w."
        )
    try:
        with WheelFile.at(path) as wheel:
            return _repair(wheel, target, project, threshold, ignore_uses)
    except WeightsError as error:
        if target.is_file():
            raise WeightsError(f"{error}\n{set_aside(target)}") from None
        raise


def _repair(
    wheel: WheelFile,
    target: Path,
    project: Project | None,
    threshold: int | None,
    ignore_uses: bool,
) -> BuildResult:
    rules.raise_if_any(integrity.unsafe_members(wheel), Path(wheel.name))
    rules.raise_if_any(integrity.record_problems(wheel), Path(wheel.name))
    name, listing = Metadata.from_members(wheel.members).name, Listing.read(wheel.members)
    policy = project.config.policy if project else Policy()
    if threshold is not None:
        policy = replace(policy, threshold=threshold)

    if project and project.name in (None, name) and not listing.is_model_wheel:
        listed = (
            replace(m, ignore_uses=m.ignore_uses or ignore_uses) for m in project.config.models
        )
        config = replace(project.config, policy=policy, models=tuple(listed))
        project = replace(project, config=config, name=name)
        models = plan_project(project)
        origins = _guess_origins(project, models, wheel)
    elif not listing.manifests and (found := _large_models(wheel, policy.threshold, ignore_uses)):
        project = Project.in_memory([model.config for model in found], policy, target.name)
        models, origins = plan_models(found, policy), {}
    else:
        result = check_wheel(wheel, threshold, project.config if project else None)
        rules.raise_if_any(result.problems, Path(wheel.name))
        return BuildResult([_copy(wheel, target)], result.warnings, ["Nothing needed repair."])
    built = build_release(project, models, target, wheel, origins)
    return built._replace(notes=[*(model.summary() for model in models), *built.notes])


def _copy(wheel: WheelFile, target: Path) -> Path:
    with explain_write_errors(target), Draft(target.parent) as draft:
        wheel.copy_to(draft.file)
        return draft.publish(target.name)


def _large_models(wheel: WheelFile, threshold: int, ignore_uses: bool) -> list[ResolvedModel]:
    """The wheel's models at or over the threshold, as if each were listed with `keep-path`."""
    groups = [
        group
        for group in _grouped_by_data(wheel)
        if rules.reaches_threshold(rules.Layout.unconverted(list(group.values())).size, threshold)
    ]
    where, models = Where(Path(wheel.name).name, 0), []
    for name, group in zip(model_names(next(iter(g)) for g in groups), groups, strict=True):
        first = next(iter(group))
        if not is_package_member(first):
            raise WeightsError(
                f"{wheel.name}: {first} is at or over the threshold and lies outside any package, "
                "where the loader cannot serve it. Move it into a package, and build again."
            )
        home = posixpath.commonpath([posixpath.dirname(member) for member in group])
        graphs = {member.removeprefix(f"{home}/"): model for member, model in group.items()}
        source = Source("path", first, where)
        config = ModelConfig(name, where, source, keep_path=True, ignore_uses=ignore_uses)
        models.append(ResolvedModel(config, graphs))
    return models


def _grouped_by_data(wheel: WheelFile) -> list[dict[str, ScannedModel]]:
    """Group the wheel's graphs into models. Graphs that share a data file form one model."""
    groups: list[dict[str, ScannedModel]] = []
    for member, model in rules.find_models(wheel.members).items():
        if isinstance(model, WeightsError):
            continue  # The rules report it.
        data, group = set(model.data_files.values()), {member: model}
        for other in list(groups):
            if any(data.intersection(graph.data_files.values()) for graph in other.values()):
                groups.remove(other)
                group = {**other, **group}
        groups.append(group)
    return groups


def _guess_origins(
    project: Project, models: Sequence[ModelPlan], wheel: WheelFile
) -> dict[str, Path]:
    """Guess the project's file behind each member, since only the backend knew for sure."""
    installed = {path: name for name in wheel.members if (path := installed_path(name))}
    installed = {path: name for path, name in installed.items() if "/_weights/" not in path}
    sources = [fetched for model in models for fetched in model.resolved.fetched.values()]
    tops = {path.split("/")[0] for path in installed}
    # A source such as src/app/m.onnx shows that the package `app` was taken from src.
    folders = (above for each in sources if each.local for above in each.file.path.parents)
    root = project.folder.root
    shown = (folder.parent for folder in folders if folder.name in tops and root in folder.parents)
    sites = [root, root / "src", *dict.fromkeys(shown)]
    origins = {
        name: site / path
        for site in sites
        for path, name in installed.items()
        if (site / path).is_file()
    }
    # A backend can also copy a model in from any other path, so match the rest by content.
    known, unknown_by_size = set(origins.values()), defaultdict(list)
    for name in set(installed.values()) - origins.keys():
        unknown_by_size[wheel.members[name].size].append(name)
    for model in models:
        for fetched in model.resolved.local(model.resolved.weights):
            file = fetched.file
            alike = sorted(unknown_by_size[file.size])
            if alike and file.size and file.path not in known:
                digest = file.sha256()
                origins.update((n, file.path) for n in alike if wheel.digest(n).hex() == digest)
    return origins

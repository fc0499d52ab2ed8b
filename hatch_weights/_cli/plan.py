"""`hatch-weights plan`."""

from argparse import Namespace
from collections.abc import Sequence

from .._checks import rules
from .._hatch.builds import require_hook_on_sdist
from .._hatch.project import BACKEND, TABLE
from .._hatch.workspace import apps_at
from .._release.model_wheel import pinned_entries, pins_of
from .._release.models import plan_project
from .._release.pins import check_declared_pins
from .._release.placing import PlacedModel, planned_files
from .._release.plan import plan_release
from ..runtime._shared.errors import WeightsError, format_size
from .printing import Outcome


def run(arguments: Namespace) -> Outcome:
    """Show what a wheel build would do, without writing anything."""
    root = arguments.project.resolve()
    pyproject, *others = apps_at(root)
    if others and pyproject.root != root:
        folders = ", ".join(str(app.root) for app in (pyproject, *others))
        raise WeightsError(f"Several members of this workspace have models. Name one: {folders}.")
    project = pyproject.project()
    if pyproject.settings is not None:
        require_hook_on_sdist(project, pyproject.builder)
    planned = plan_project(project)
    plan = plan_release(project, planned, pyproject.base_wheel())
    entries = pinned_entries(project, [model.resolved for model in planned])
    check_declared_pins(project, pins_of(project.config, entries))  # A stale pin fails the build.
    assert plan.app
    warnings = plan.warnings
    wheels: dict[str | None, Sequence[PlacedModel]] = {None: plan.app.models}
    wheels.update(plan.model_wheels.items())
    for name, models in wheels.items():
        # What compression will save is not known until the wheel is written.
        files = planned_files(models).values()
        size = sum(file.content.size for file in files if not file.is_deflated)
        title = f"what {name or plan.app.metadata.name} stores uncompressed"
        warnings += rules.check_size(project.config, title, size, name)
    if pyproject.settings is None and pyproject.backend == BACKEND:
        warnings.append(f"pyproject.toml has no {TABLE}. Run `hatch-weights init`.")

    placed = {each.model.name: each for models in wheels.values() for each in models}
    lines: list[str] = []
    described = [_describe(placed[model.name], lines) for model in project.models_to_build]
    lines += [f"warning: {warning}" for warning in warnings]
    facts: dict[str, object] = {
        "package": plan.app.package,
        "threshold": project.config.policy.threshold,
    }
    return Outcome(lines, {**facts, "models": described, "warnings": warnings})


def _describe(placed: PlacedModel, lines: list[str]) -> dict[str, object]:
    model, wheel = placed.model, placed.model.config.wheel
    lines.append(model.summary() + (f", in the wheel {wheel}" if wheel else ""))
    files = []
    for name, member in placed.members.items():
        size, method = model.files[name].size, "deflate" if name in model.deflated else "store"
        lines.append(f"  {format_size(size):>9}  {method:<7}  {member}")
        files.append({"path": member, "size": size, "compression": method})
    return {
        "name": model.name,
        "source": model.config.source.public,
        "size": model.resolved.size,
        "action": model.action,
        "graphs": model.graphs,
        "wheel": wheel,
        "external_bytes": model.external_bytes,
        "inline_bytes": model.inline_bytes,
        "files": files,
    }

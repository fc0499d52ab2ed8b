"""`hatch-weights plan`."""

from __future__ import annotations

from argparse import Namespace

from .._build.members import deflated_files, folder_of
from .._checks.rules import PYPI_LIMIT
from .._hatch.builds import WheelBuild
from .._hatch.project import TABLE, open_project, read_config
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.units import format_size
from .outcome import Outcome


def run(arguments: Namespace) -> Outcome:
    builder, settings = open_project(arguments.project.resolve())
    build = WheelBuild(builder, *read_config(builder.root, settings or {}))
    try:
        build.select()
    except (ValueError, TypeError) as error:  # Hatchling's way to refuse a file selection.
        raise WeightsError(f"pyproject.toml: {error}") from None
    policy = build.config.policy
    lines, models = [], []
    stored = 0
    for plan in build.plans:
        deflated = deflated_files(plan, policy)
        lines.append(plan.summary())
        files = []
        for name, content in plan.files.items():
            member = f"{folder_of(build.package)}/{plan.name}/{name}"
            method = "deflate" if name in deflated else "store"
            stored += 0 if name in deflated else content.size
            lines.append(f"  {format_size(content.size):>9}  {method:<7}  {member}")
            files.append({"path": member, "size": content.size, "compression": method})
        models.append(
            {
                "name": plan.name,
                "source": plan.resolved.config.source.public,
                "size": plan.resolved.model.size,
                "action": plan.action,
                "external_bytes": plan.external_bytes,
                "inline_bytes": plan.inline_bytes,
                "files": files,
            }
        )
    build.check_size("the stored files alone", stored)
    if stored > PYPI_LIMIT:
        build.warnings.append("the wheel will be over PyPI's default limit of 100 MiB for a file.")
    if settings is None:
        build.warnings.append(f"pyproject.toml has no {TABLE}. Run `hatch-weights init`.")
    lines += [f"warning: {warning}" for warning in build.warnings]
    facts: dict[str, object] = {"package": build.package, "threshold": policy.threshold}
    return Outcome(lines, {**facts, "models": models, "warnings": build.warnings})

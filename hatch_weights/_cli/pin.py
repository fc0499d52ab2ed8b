"""`hatch-weights pin`."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path

from .._config.names import project_name
from .._config.paths import ProjectFolder
from .._hatch.project import Pyproject, config_file
from .._hatch.workspace import apps_at
from .._pin.changes import PinPlan, rewrite_together
from .._pin.requirements import pin_model_wheels
from .._pin.sources import SourcePinner
from .printing import Outcome


def run(arguments: Namespace) -> Outcome:
    """Work out the pins of each project, and write them unless `--check` is given."""
    root: Path = arguments.project.resolve()
    plans = {app.root: _plan(app, arguments.upgrade, arguments.check) for app in apps_at(root)}
    changes, missing, warnings, files = [], [], [], {}
    for folder, plan in plans.items():
        # At the root of a workspace, each file is named with its member's folder.
        prefix = "" if folder == root else f"{Path(os.path.relpath(folder, root)).as_posix()}/"
        changes += [change._replace(file=prefix + change.file) for change in plan.changes]
        missing += [prefix + text for text in plan.missing]
        warnings += [prefix + text for text in plan.warnings]
        files.update(plan.files)

    is_current = not changes and not missing
    lines = [*missing, *map(str, changes), *(f"warning: {text}" for text in warnings)]
    if is_current:
        lines.append("Every pin is up to date.")
    elif arguments.check:
        command = "hatch-weights pin --upgrade" if arguments.upgrade else "hatch-weights pin"
        lines.append(f"A pin is missing or stale. Run `{command}`.")
    else:
        rewrite_together(files)
        lines += [note for plan in plans.values() for note in plan.notes]
    facts: dict[str, object] = {
        "changes": [change._asdict() for change in changes],
        "missing": missing,
        "warnings": warnings,
    }
    return Outcome(lines, facts, ok=is_current or not arguments.check)


def _plan(app: Pyproject, upgrade: bool, check: bool) -> PinPlan:
    """Pin the sources first, since a model wheel's version depends on its files and its licence."""
    plan = PinPlan()
    file, name = config_file(app.settings or {}), app.name and project_name(app.name)
    sources = SourcePinner(ProjectFolder(app.root), file, name, plan)
    plan.missing = sources.missing_pins() if check else []
    if not plan.missing:
        project = sources.pin(upgrade=upgrade, with_licences=not check)
        pin_model_wheels(app, project, plan, check=check)
    return plan

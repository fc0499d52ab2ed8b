"""`hatch-weights init`."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from .._build.packages import PackagePaths
from .._config.compose import models_section
from .._config.discover import discover, is_in_a_package
from .._hatch.project import BACKEND, TABLE, Pyproject, config_file
from .._hatch.pyproject import edits_for_hook, own_requirement
from ..runtime._shared.errors import WeightsError
from .printing import Outcome

_HEADER = "# The ONNX models that ship in the wheel. `hatch-weights plan` shows what a build does."
_EXAMPLE = "models: {}\n# models:\n#   voice:\n#     source: models/voice.onnx"
_REPAIR = "hatch-weights repair dist/*.whl"


def run(arguments: Namespace) -> Outcome:
    root: Path = arguments.project.resolve()
    pyproject = Pyproject.at(root)
    has_hatchling = pyproject.backend == BACKEND
    if has_hatchling and not pyproject.name:
        raise WeightsError(f"{root / 'pyproject.toml'} has no [project] with a name. Add one.")
    name = config_file(pyproject.settings or {})
    requirement = arguments.requirement or own_requirement()
    lines, written, found = [], [], []
    try:
        edits = edits_for_hook(pyproject, requirement) if has_hatchling else {}
        if os.path.lexists(config := root / name):
            lines.append(f"{name} exists, and is left as it is.")
        else:
            models = discover(root, config.parent, _package_test(pyproject))
            config.parent.mkdir(parents=True, exist_ok=True)
            with config.open("x", encoding="utf-8") as file:
                file.write(f"{_HEADER}\n{models_section(models) if models else _EXAMPLE}\n")
            written.append(name)
            paths = (os.path.relpath(config.parent / model.source, root) for model in models)
            found = [Path(path).as_posix() for path in paths]
            listed = [f"  {path}" for path in found] or ["  no models yet, as none were found"]
            lines += [f"Wrote {name} with:", *listed]
        for file_name, text in edits.items():
            _replace(root / file_name, text.encode())
            written.append(file_name)
    except OSError as error:
        raise WeightsError(f"{error.filename or root}: {error.strerror}. Check it.") from None

    if not has_hatchling:
        lines.append(f"This project builds with {pyproject.backend}, which cannot run the hook.")
        lines += ["Build the wheel as you do now, and then run:", f"  {_REPAIR}"]
    else:
        added = f"Added {TABLE} and its build requirement to {' and '.join(edits)}."
        lines.append(added if edits else "The project already has the hook.")
        if edits and "@" not in requirement:
            lines.append(
                "warning: hatch-weights is not on PyPI. Build with an index of your own, or "
                "change the requirement to `hatch-weights @ <git URL>`."
            )
        lines.append("Next, run `hatch build`.")
    command = "hatch build" if has_hatchling else _REPAIR
    return Outcome(lines, {"written": written, "models": found, "next": command})


def _package_test(pyproject: Pyproject) -> Callable[[Path], bool]:
    """Tells whether a file is inside a package of the wheel. Only Hatchling can be asked."""
    if pyproject.backend == BACKEND:
        try:
            paths = PackagePaths(pyproject.selected_files())
            return lambda file: paths.member_for(file) is not None
        except WeightsError:
            pass  # The build will say what is wrong with the selection.
    return lambda file: is_in_a_package(pyproject.root, file)


def _replace(path: Path, content: bytes) -> None:
    """Rewrite a file so that a full disk cannot leave half of it."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.partial")
    try:
        draft.write_bytes(content)
        draft.chmod(path.stat().st_mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

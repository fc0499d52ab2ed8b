"""`hatch-weights init`."""

from __future__ import annotations

import os
import posixpath
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from .._checks.rules import is_model
from .._config.compose import models_section
from .._hatch.project import TABLE, config_file, open_project
from .._hatch.pyproject import own_requirement, with_hook
from ..runtime._shared.errors import WeightsError
from .outcome import Outcome

_SKIPPED = {"__pycache__", "build", "dist", "node_modules", "site-packages"}
_HEADER = "# The ONNX models that ship in the wheel. `hatch-weights plan` shows what a build does."


def run(arguments: Namespace) -> Outcome:
    root: Path = arguments.project.resolve()
    _, settings = open_project(root)
    name = config_file(settings or {})
    config, pyproject = root / name, root / "pyproject.toml"
    requirement = arguments.requirement or own_requirement()
    lines, written, models = [], [], []
    try:
        before = pyproject.read_bytes()
        after = with_hook(before.decode(), requirement).encode()
        if os.path.lexists(config):
            lines.append(f"{name} exists, and is left as it is.")
        else:
            models = list(_find_models(root))
            config.parent.mkdir(parents=True, exist_ok=True)
            with config.open("x", encoding="utf-8") as file:
                file.write(_config_text(models, config.parent))
            written.append(name)
            listed = [f"  {model.relative_to(root).as_posix()}" for model in models]
            lines += [f"Wrote {name} with:", *(listed or ["  no models yet, as none were found"])]
        if after == before:
            lines.append("pyproject.toml already has the hook.")
        else:
            _replace(pyproject, after)
            written.append("pyproject.toml")
            lines.append(f"Added {TABLE} and its build requirement to pyproject.toml.")
            if "@" not in requirement:
                lines.append(
                    "warning: hatch-weights is not on PyPI. Build with an index of your own, or "
                    "change the requirement to `hatch-weights @ <git URL>`."
                )
    except OSError as error:
        raise WeightsError(f"{error.filename or root}: {error.strerror}. Check it.") from None
    lines.append("Next, run `hatch build`.")
    found = [model.relative_to(root).as_posix() for model in models]
    return Outcome(lines, {"written": written, "models": found})


def _find_models(root: Path) -> Iterator[Path]:
    seen = set()
    for folder, folders, files in os.walk(root):
        folders[:] = sorted(name for name in folders if _is_searched(Path(folder, name)))
        for path in (Path(folder, name) for name in sorted(files)):
            is_candidate = is_model(path.name) and not path.name.startswith(".") and path.is_file()
            if is_candidate and path.resolve() not in seen:
                seen.add(path.resolve())
                yield path


def _is_searched(folder: Path) -> bool:
    is_environment = any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))
    return not (folder.name.startswith(".") or folder.name in _SKIPPED or is_environment)


def _config_text(models: list[Path], folder: Path) -> str:
    if not models:
        return f"{_HEADER}\nmodels: {{}}\n# models:\n#   voice:\n#     source: models/voice.onnx\n"
    sources = [Path(os.path.relpath(model, folder)).as_posix() for model in models]
    settings = (f"{source}.json" for source in sources)  # As Piper's voices have.
    files = {posixpath.splitext(file)[0]: [file] for file in settings if (folder / file).is_file()}
    return f"{_HEADER}\n{models_section(sources, files)}\n"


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

"""What pyproject.toml and hatch.toml say: the hook's settings, the app's name and its files."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hatchling.builders.wheel import WheelBuilder

from .._archive.reading import BaseWheel
from .._config import paths
from .._config.load import DEFAULT_FILE, load_config
from .._config.names import project_name
from .._release.project import Project
from ..runtime._shared.errors import WeightsError, suggestion
from . import selection

TABLE = "[tool.hatch.build.hooks.weights]"
BACKEND = "hatchling.build"
PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg", DEFAULT_FILE)
# The hook's settings. `config` is ours, and Hatchling reads the others.
_KEYS = (
    "config",
    "dependencies",
    "enable-by-default",
    "require-runtime-dependencies",
    "require-runtime-features",
)


def config_file(settings: Mapping[str, Any]) -> str:
    """Check the hook's settings, and return the path of models.yaml from the project's root."""
    for key in settings:
        if key not in _KEYS:
            hint = suggestion(key, _KEYS) or " The settings are in models.yaml."
            raise WeightsError(f"pyproject.toml: {TABLE} has an unknown key {key!r}.{hint}")
    file = settings.get("config", DEFAULT_FILE)
    if not isinstance(file, str) or not file:
        raise WeightsError(f"pyproject.toml: {TABLE}: config must be the path of a YAML file.")
    return paths.join("", file.replace("\\", "/"))


def read_project(root: Path, settings: Mapping[str, Any], name: str | None) -> Project:
    """Load the models.yaml that the hook's settings name."""
    folder = paths.ProjectFolder(root)
    return Project(folder, load_config(folder, config_file(settings)), name and project_name(name))


def build_requirements(project: Project, *, is_wheel: bool) -> list[str]:
    """The packages that a build needs beyond hatch-weights. Most projects need none."""
    from .._measure.build_step import is_tested
    from .._sources import hub

    models = project.models_to_build
    uses_hub = any(source.kind == "hf" for m in models for source in (m.source, *m.files))
    runs_models = is_wheel and any(map(is_tested, models))
    needs = {hub.REQUIREMENT: uses_hub, "onnxruntime": runs_models}
    return [requirement for requirement, is_needed in needs.items() if is_needed]


def hook_settings(builder: Any) -> Mapping[str, Any] | None:
    """The hook's settings for a builder's target, or None if that target does not have the hook."""
    # Not builder.config.hook_config, which HATCH_BUILD_NO_HOOKS would empty.
    tables = (builder.build_config, builder.target_config)
    hooks = {key: hook for table in tables for key, hook in table.get("hooks", {}).items()}
    return hooks.get("weights")


@dataclass(frozen=True)
class Pyproject:
    """A project's folder as its build configuration describes it, whatever its backend."""

    root: Path
    builder: Any  # Hatchling's, for a wheel.
    name: str | None
    backend: str
    settings: Mapping[str, Any] | None  # The hook's, if it has the hook.

    @classmethod
    def at(cls, root: Path) -> Pyproject:
        """Read a folder's build configuration."""
        if not any((root / name).is_file() for name in PROJECT_FILES):
            raise WeightsError(f"{root} has no pyproject.toml. Run this in the app's folder.")
        has_file = (root / "pyproject.toml").is_file()  # Hatchling would look further up.
        builder: Any = WheelBuilder(str(root), config=None if has_file else {})
        with reporting_errors(root):
            table = builder.metadata.config if has_file else {}
            poetry = table.get("tool", {}).get("poetry", {})
            name = table.get("project", {}).get("name") or poetry.get("name")
            settings = hook_settings(builder) if has_file else None
            return cls(root, builder, name, _backend_of(root, table), settings)

    def project(self) -> Project:
        """Load the project's models.yaml."""
        return read_project(self.root, self.settings or {}, self.name)

    def selected_files(self) -> dict[str, Path]:
        """The files that Hatchling would put in the wheel, by their names in the wheel."""
        with reporting_errors(self.root):
            return selection.selected_files(self.builder)

    def base_wheel(self) -> BaseWheel:
        """The wheel that Hatchling would make, without running any hook."""
        with reporting_errors(self.root):
            return selection.base_wheel(self.builder)


def _backend_of(root: Path, table: Mapping[str, Any]) -> str:
    system = table.get("build-system", {})
    if "build-backend" in system:
        return str(system["build-backend"])
    # With no backend named, installers use setuptools. Assume Hatchling only if nothing shows
    # that the project relies on another backend.
    is_setuptools = (
        not table
        or any((root / name).is_file() for name in ("setup.py", "setup.cfg"))
        or "setuptools" in (*table.get("tool", {}), *map(project_name, system.get("requires", [])))
    )
    if is_setuptools:
        return "setuptools"
    return "poetry" if "poetry" in table.get("tool", {}) else BACKEND


@contextmanager
def reporting_errors(root: Path) -> Iterator[None]:
    """Turn what Hatchling raises for a wrong pyproject.toml into a WeightsError."""
    try:
        yield
    except (ValueError, TypeError, AttributeError, OSError) as error:  # Hatchling raises all four.
        path = root / "pyproject.toml"
        fix = "Save it as UTF-8" if isinstance(error, UnicodeError) else "Correct it"
        problem = f"{path}: {error}. {fix}."
        if path.is_file() and json.detect_encoding(path.read_bytes()) != "utf-8":
            problem = f"{path} starts with a byte order mark. Save it as UTF-8 without a BOM."
        raise WeightsError(problem) from None

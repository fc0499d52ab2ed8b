"""What pyproject.toml and hatch.toml say: the hook's settings, the app's name and its files."""

from __future__ import annotations

import codecs
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._archive import metadata
from .._archive.reading import BaseWheel
from .._build.project import Project
from .._build.sdist_plan import WheelNeeds
from .._config import paths
from .._config.load import DEFAULT_FILE, load_config
from .._config.names import project_name
from .._content import Blob, MemoryBlob, SourceFile
from .._measure.build_step import is_tested
from .._sources import hub
from ..runtime._shared.errors import WeightsError, suggestion
from .interception import selected_files, shared_files

TABLE = "[tool.hatch.build.hooks.weights]"
BACKEND = "hatchling.build"
_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg", DEFAULT_FILE)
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
    models = project.models_to_build
    uses_hub = any(source.kind == "hf" for m in models for source in (m.source, *m.files))
    runs_models = is_wheel and any(map(is_tested, models))
    needs = {hub.REQUIREMENT: uses_hub, "onnxruntime": runs_models}
    return [requirement for requirement, is_needed in needs.items() if is_needed]


def wheel_needs(sdist_builder: Any) -> WheelNeeds:
    """What Hatchling will read when it builds the wheel from this builder's sdist."""
    from hatchling.builders.wheel import WheelBuilder

    root, project = Path(sdist_builder.root), sdist_builder.metadata
    core = project.core
    names = [core.readme_path, *core.license_files, "pyproject.toml", "hatch.toml"]
    # The version, a licence's text and whatever a metadata hook adds can each come from a file.
    tables = [project.hatch.config.get(key) for key in ("version", "metadata")]
    tables.append(project.config.get("project", {}).get("license"))
    names += [text for text in _strings_in(tables) if os.path.isfile(root / text)]
    required = [root / name for name in names if name]
    selected: list[Path] = []
    builder: Any = WheelBuilder(str(root), sdist_builder.plugin_manager, metadata=project)
    # An sdist can be built from a project whose wheel cannot, and that build will say why.
    with suppress(WeightsError), _reporting_errors(root):
        required += map(Path, builder.config.force_include)
        required += shared_files(builder, "NAME-VERSION").values()
        selected += selected_files(builder).values()
    extras = (item for items in core.optional_dependencies.values() for item in items)
    return WheelNeeds(selected, required, [*core.dependencies, *extras])


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(item)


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
        from hatchling.builders.wheel import WheelBuilder

        if not any((root / name).is_file() for name in _PROJECT_FILES):
            raise WeightsError(f"{root} has no pyproject.toml. Run this in the app's folder.")
        has_file = (root / "pyproject.toml").is_file()  # Hatchling would look further up.
        builder: Any = WheelBuilder(str(root), config=None if has_file else {})
        with _reporting_errors(root):
            table = builder.metadata.config if has_file else {}
            poetry = table.get("tool", {}).get("poetry", {})
            name = table.get("project", {}).get("name") or poetry.get("name")
            # Not builder.config.hook_config, which HATCH_BUILD_NO_HOOKS would empty.
            tables = (builder.build_config, builder.target_config) if has_file else ()
            hooks = {key: hook for each in tables for key, hook in each.get("hooks", {}).items()}
            return cls(root, builder, name, _backend_of(root, table), hooks.get("weights"))

    def project(self) -> Project:
        """Load the project's models.yaml."""
        return read_project(self.root, self.settings or {}, self.name)

    def selected_files(self) -> dict[str, Path]:
        """The files that Hatchling would put in the wheel, by their names in the wheel."""
        with _reporting_errors(self.root):
            return selected_files(self.builder)

    def base_wheel(self) -> BaseWheel:
        """The wheel that Hatchling would make, without running any hook."""
        with _reporting_errors(self.root):
            core = self.builder.metadata.core
            stem = f"{core.name.replace('-', '_')}-VERSION"
            origins = {**selected_files(self.builder), **shared_files(self.builder, stem)}
            extras = (item for items in core.optional_dependencies.values() for item in items)
            fields = [("Requires-Dist", item) for item in (*core.dependencies, *extras)]
            fields.append(("Requires-Python", core.requires_python))
            licences = {f"{stem}.dist-info/licenses/{n}": self.root / n for n in core.license_files}
        files = {**origins, **licences}.items()
        members: dict[str, Blob] = {
            n: SourceFile.at(path, n) for n, path in files if path.is_file()
        }
        name = f"{stem}.dist-info/METADATA"
        members[name] = MemoryBlob(name, metadata.compose(core.name, "0", fields))
        return BaseWheel(members, origins)


def surrounding_project() -> Project | None:
    """The project in or above the current folder, if there is one and it has a models.yaml."""
    here = Path.cwd()
    for names in (_PROJECT_FILES[:1], _PROJECT_FILES):
        roots = (f for f in (here, *here.parents) if any((f / name).is_file() for name in names))
        if root := next(roots, None):
            try:
                pyproject = Pyproject.at(root)
            except WeightsError:
                continue  # Some other kind of project.
            if pyproject.settings is not None or (root / DEFAULT_FILE).exists():
                return pyproject.project()
    return None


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


def _has_bom(path: Path) -> bool:
    return path.read_bytes().startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


@contextmanager
def _reporting_errors(root: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, AttributeError, OSError) as error:  # Hatchling raises all four.
        path = root / "pyproject.toml"
        if isinstance(error, ValueError) and path.is_file() and _has_bom(path):
            raise WeightsError(
                f"{path} starts with a byte order mark (BOM), which Hatchling cannot read. Save "
                "it as UTF-8 without a BOM."
            ) from None
        raise WeightsError(f"{path}: {error}. Correct it.") from None

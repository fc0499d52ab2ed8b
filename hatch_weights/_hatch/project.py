"""What pyproject.toml says: the hook's settings, and what the app declares."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import _paths
from .._config.load import DEFAULT_FILE, load_config
from .._config.model import Config
from ..runtime._shared.errors import WeightsError, suggestion

TABLE = "[tool.hatch.build.hooks.weights]"
# Hatchling reads all but the first.
_KEYS = (
    "config",
    "dependencies",
    "enable-by-default",
    "require-runtime-dependencies",
    "require-runtime-features",
)


def config_file(settings: Mapping[str, Any]) -> str:
    for key in settings:
        if key not in _KEYS:
            hint = suggestion(key, _KEYS) or " The settings are in models.yaml."
            raise WeightsError(f"pyproject.toml: {TABLE} has an unknown key {key!r}.{hint}")
    file = settings.get("config", DEFAULT_FILE)
    if not isinstance(file, str) or not file:
        raise WeightsError(f"pyproject.toml: {TABLE}: config must be the path of a YAML file.")
    return _paths.join("", file.replace("\\", "/"))


def read_config(root: str, settings: Mapping[str, Any]) -> tuple[_paths.ProjectFolder, Config]:
    tree = _paths.ProjectFolder(Path(root))
    return tree, load_config(tree, config_file(settings))


def project_name(requirement: str) -> str:
    """The normalized name that a requirement, or a bare project name, refers to."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement.strip())[0]).lower()


def undeclared_dependencies(builder: Any) -> list[str]:
    core = builder.metadata.core
    extras = (item for items in core.optional_dependencies.values() for item in items)
    declared = {project_name(item) for item in (*core.dependencies, *extras)}
    return [
        f"pyproject.toml does not declare {name}, which the loader needs for {purpose}. "
        "Add it to [project] dependencies."
        for name, purpose in (("numpy", "tensors"), ("onnxruntime", "sessions"))
        # onnxruntime-gpu and its kin provide the same module.
        if not any(item == name or item.startswith(f"{name}-") for item in declared)
    ]


def open_project(root: Path) -> tuple[Any, Mapping[str, Any] | None]:
    """A wheel builder for the project in a folder, and the hook's settings if it has them."""
    from hatchling.builders.wheel import WheelBuilder

    if not (root / "pyproject.toml").is_file():
        raise WeightsError(f"{root} has no pyproject.toml. Run this in the app's folder.")
    builder: Any = WheelBuilder(str(root))
    try:
        # Not builder.config.hook_config, which HATCH_BUILD_NO_HOOKS would empty.
        hooks = {**builder.build_config.get("hooks", {}), **builder.target_config.get("hooks", {})}
        builder.metadata.core.name  # noqa: B018 (raises if there is no [project])
    except (ValueError, TypeError, OSError) as error:
        raise WeightsError(f"{root / 'pyproject.toml'}: {error}. Correct it.") from None
    return builder, hooks.get("weights")

"""Add the hook to a project's settings, and switch its backend where that ships the same files."""

import json
from collections.abc import Collection
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from .._config import urls
from .._config.discover import NOT_SHIPPED
from .._config.names import project_name
from .._config.paths import is_environment
from ..runtime._shared.errors import WeightsError
from .project import BACKEND, Pyproject

_NAME = "hatch-weights"
Table = dict[str, Any]


def installed_requirement() -> str:
    """A requirement for the path or commit that hatch-weights was installed from.

    The bare name is the last resort, because the project is not on PyPI.
    """
    origin = json.loads(distribution(_NAME).read_text("direct_url.json") or "{}")
    if "url" not in origin:
        return _NAME
    url = origin["url"]
    if not url.startswith(("file:", "ssh://git@")):
        url = urls.public(url)
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if subdirectory := origin.get("subdirectory"):
        url += f"#subdirectory={subdirectory}"
    return f"{_NAME} @ {url}"


def other_backend(pyproject: Pyproject, data: Table) -> str | None:
    """The backend that installers use for the project, unless it is meant for Hatchling."""
    system = data.get("build-system", {})
    if pyproject.backend != BACKEND:
        return pyproject.backend
    names_hatchling = "hatchling" in map(project_name, system.get("requires", []))
    is_meant = "build-backend" in system or names_hatchling or pyproject.builder.build_config
    return None if is_meant else "setuptools"


def obstacle_to_hatchling(
    pyproject: Pyproject, data: Table, models: Collection[Path]
) -> str | None:
    """Why Hatchling might not ship the files that the backend does now, apart from `models`."""
    now = _shipped_by_default(pyproject, data)
    if now is None:
        return "it cannot tell which files that backend ships"
    try:
        pyproject.builder.metadata.validate_fields()
        then = pyproject.selected_files()
    except (WeightsError, ValueError, TypeError, OSError):
        return "Hatchling cannot build it without more settings"
    differing = sorted(name for name, path in now.items() ^ then.items() if path not in models)
    if not differing:
        return None
    return f"Hatchling would {'leave out' if differing[0] in now else 'add'} {differing[0]}"


def switch_to_hatchling(pyproject: Pyproject, data: Table, hatch: Table) -> None:
    """Replace the backend in the data of pyproject.toml. `hatch` is that of hatch.toml."""
    requires = data.setdefault("build-system", {}).get("requires", [])
    others = [item for item in requires if project_name(item) != "uv-build"]
    data["build-system"] |= {"requires": others, "build-backend": BACKEND}
    # Left alone, Hatchling would put the whole project in the sdist. The other backends do not.
    tops = set()
    for name, path in pyproject.selected_files().items():
        top = (path, *path.parents)[name.count("/")]  # The package that the file is in.
        tops.add(top.relative_to(pyproject.root).as_posix())
    targets = _build_table(data, hatch).setdefault("targets", {})
    targets.setdefault("sdist", {"only-include": sorted(tops)})


def add_hook(pyproject: Pyproject, data: Table, hatch: Table, requirement: str) -> None:
    """Add the hook and its requirement to the data of pyproject.toml and hatch.toml."""
    if not data.get("project", {}).get("name"):
        raise WeightsError(f"{pyproject.root / 'pyproject.toml'} has no [project] name. Add one.")
    if (pyproject.settings or {}).get("enable-by-default") is False:
        raise WeightsError(
            f"{pyproject.root / 'pyproject.toml'}: the hook has `enable-by-default = false`, so a "
            "build would leave the models out. Remove that line, then run this again."
        )
    requires = data.setdefault("build-system", {}).setdefault("requires", [])
    present = set(map(project_name, requires))
    needed = {"hatchling": "hatchling", _NAME: requirement}
    requires += [item for name, item in needed.items() if name not in present]
    data["build-system"].setdefault("build-backend", BACKEND)

    # The sdist needs the hook too: it removes credentials, and carries what the wheel is made of.
    build = _build_table(data, hatch)
    targets = (build.get("targets", {}).get(name, {}) for name in ("sdist", "wheel"))
    own = [target.get("hooks", {}).get("weights") for target in targets]
    if None in own:
        build.setdefault("hooks", {}).setdefault("weights", own[0] or own[1] or {})


def _build_table(data: Table, hatch: Table) -> Any:
    """Hatch's `build` table. One in hatch.toml replaces the whole of pyproject.toml's."""
    settings = hatch if "build" in hatch else data.setdefault("tool", {}).setdefault("hatch", {})
    return settings.setdefault("build", {})


def _shipped_by_default(pyproject: Pyproject, data: Table) -> dict[str, Path] | None:
    """The wheel's files by name, for uv_build or setuptools with no settings of the project's."""
    root, source = pyproject.root, pyproject.root / "src"
    uv_settings = data.get("tool", {}).get("uv", {})
    if pyproject.backend == "uv_build" and not uv_settings.get("build-backend"):
        package = source / project_name(pyproject.name or "").replace("-", "_")
        files = [f for f in package.rglob("*") if f.suffix != ".pyc" and f.name != ".DS_Store"]
    elif pyproject.backend == BACKEND and not (root / "MANIFEST.in").exists():
        # No backend is named. setuptools takes the code of every package that it finds.
        source = source if source.is_dir() else root
        tops = [top for top in source.iterdir() if top.name.isidentifier() and top.is_dir()]
        tops = [top for top in tops if source != root or top.name not in NOT_SHIPPED]
        found = [file for top in tops if not is_environment(top) for file in top.rglob("*")]
        found += source.iterdir() if source != root else []
        files = [f for f in found if f.suffix in (".py", ".pyi") or f.name == "py.typed"]
    else:
        return None
    return {file.relative_to(source).as_posix(): file for file in files if file.is_file()}

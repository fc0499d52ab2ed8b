"""Make an app around some models, and build it."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path

from .processes import Cost, run

_PYPROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
[project]
name = "{package}"
version = "1"
dependencies = ["numpy", "onnxruntime"]
[tool.hatch.build.hooks.{hook}]
"""
# What `hatch build` runs for each target, once it has set up its environment.
_HATCHLING = "import runpy; runpy.run_module('hatchling', run_name='__main__')"


def make_project(root: Path, config: str, package: str = "app", hook: str = "weights") -> Path:
    (root / package).mkdir(parents=True)
    (root / package / "__init__.py").touch()
    (root / "pyproject.toml").write_text(_PYPROJECT.format(package=package, hook=hook))
    (root / "models.yaml").write_text(config)
    return root


def make_app(
    root: Path, models: Mapping[str, Path], policy: str = "", hook: str = "weights"
) -> Path:
    listed = ", ".join(f"{name}: {name}.onnx" for name in models)
    make_project(root, f"policy: {{{policy}}}\nmodels: {{{listed}}}", hook=hook)
    for name, path in models.items():
        shutil.copyfile(path, root / f"{name}.onnx")
    return root


def build(root: Path, target: str, scratch: Path) -> Cost:
    shutil.rmtree(root / "dist", ignore_errors=True)
    return run(_HATCHLING, "build", "-t", target, scratch=scratch, cwd=root)


def artifact(root: Path) -> Path:
    return next((root / "dist").iterdir())

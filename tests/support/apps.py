"""App projects, and real builds and installs of them."""

import contextlib
import io
import os
import subprocess
import sys
import sysconfig
import tarfile
import textwrap
import traceback
import zipfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from hatchling.cli import hatchling

from tests.support import models

REPOSITORY = Path(__file__).parents[2]
SCRIPTS = Path(sysconfig.get_path("scripts"))
# For a project, uv looks on PATH for a Python that is not in a venv. This folder has one.
BASE_SCRIPTS = Path(sys.base_prefix, "bin")
BUILD_PYTHON = os.environ.get("BUILD_PYTHON", sys.executable)
PYPROJECT = """\
[build-system]
requires = ["hatchling", "{requirement}"]
build-backend = "hatchling.build"

[project]
name = "{package}"
version = "1.0"
readme = "README.md"
requires-python = ">=3.10"
dependencies = ["numpy", "onnxruntime"]

[tool.hatch.build.hooks.weights]
"""
MODELS = """\
policy:
  threshold: 100kB
models:
  big:
    source: models/big.onnx
    files: [models/big.json]
  small:
    source: models/small.onnx
"""


def call(*command, cwd=None, env=None, ok=True):
    """Run a program. `.output` has all that it printed."""
    done = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env={
            **os.environ,
            "PYTHONIOENCODING": "utf-8",
            **{key: str(value) for key, value in (env or {}).items()},
        },
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        stdin=subprocess.DEVNULL,
        timeout=900,
    )
    done.stderr = done.stderr.replace("Failed to create DXGI factory.\n", "")  # Wine has no GPU.
    done.output = done.stdout + done.stderr
    assert ok is None or (done.returncode == 0) == ok, done.output
    return done


def python(code, *arguments, path=None, interpreter=sys.executable, env=None, **more):
    paths = os.pathsep.join(str(p) for p in (path, os.environ.get("PYTHONPATH")) if p)
    env = {"PYTHONPATH": paths, **(env or {})}
    return call(interpreter, "-c", textwrap.dedent(code), *arguments, env=env, **more)


def _build_in_process(root, arguments, ok):
    printed = io.StringIO()
    with (
        pytest.MonkeyPatch.context() as patch,
        mock.patch.dict(os.environ),  # --no-hooks sets a variable.
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
    ):
        patch.chdir(root)
        patch.setattr(sys, "argv", ["hatchling", "build", *map(str, arguments)])
        try:
            status = hatchling()
        except SystemExit as stop:
            status = stop.code
        except Exception:
            traceback.print_exc()
            status = 1
    assert (not status) == ok, printed.getvalue()
    return SimpleNamespace(output=printed.getvalue())


def snapshot(folder):
    files = (
        p for p in folder.rglob("*") if p.is_file() and "dist" not in p.relative_to(folder).parts
    )
    return {path.relative_to(folder): path.read_bytes() for path in files}


def built(folder, pattern="*"):
    """What is in an output folder, apart from the earlier wheels that a failed build set aside."""
    return {path for path in folder.glob(pattern) if path.name != ".earlier"}


def members(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {info.filename: archive.read(info) for info in archive.infolist()}


def unpack(wheel, folder):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


@dataclass
class App:
    root: Path
    package: str = "my_app"

    @classmethod
    def bare(cls, root, package="my_app", layout="", requirement="hatch-weights"):
        app = cls(root, package)
        app.write("pyproject.toml", PYPROJECT.format(package=package, requirement=requirement))
        app.write("README.md", "An app.\n")
        app.write(f"{layout}{package}/__init__.py", "")
        return app

    @classmethod
    def standard(cls, root, **arguments):
        app = cls.bare(root, **arguments)
        models.save(models.mlp(257, 129, 300), root / "models/big.onnx")
        models.save(models.mlp(16, 32), root / "models/small.onnx")
        app.write("models/big.json", '{"rate": 1}')
        app.write("models.yaml", MODELS)
        return app

    def write(self, name, text):
        return models.save(textwrap.dedent(text).encode(), self.root / name)

    def edit(self, name, old, new):
        text = (self.root / name).read_text("utf-8")
        assert old in text
        (self.root / name).write_text(text.replace(old, new), "utf-8", newline="")

    def append(self, name, text):
        with (self.root / name).open("a", encoding="utf-8", newline="") as file:
            file.write(textwrap.dedent(text))

    def add_line(self, line):
        """Add a line to models.yaml with its indentation as given."""
        self.append("models.yaml", f"#\n{line}\n")

    def policy(self, line):
        self.edit("models.yaml", "policy:\n", f"policy:\n  {line}\n")

    def build(self, *arguments, ok=True, env=None, process=False):
        """Run `hatchling build`, in the test's own process unless it needs one of its own.

        It needs one for other variables, since libraries read them on import, for an outcome that
        is left open (`ok=None`), as with builds that race, and for a custom hook, which may exit.
        """
        has_custom_hook = (self.root / "hatch_build.py").exists()
        if process or env or ok is None or has_custom_hook or sys.executable != BUILD_PYTHON:
            command = [BUILD_PYTHON, "-m", "hatchling", "build", *arguments]
            return call(*command, cwd=self.root, env=env, ok=ok)
        return _build_in_process(self.root, arguments, ok)

    def wheel(self, **more):
        self.build("-t", "wheel", **more)
        return self.artifact("*.whl")

    def sdist(self, **more):
        self.build("-t", "sdist", **more)
        return self.artifact("*.tar.gz")

    def from_sdist(self, folder):
        """Unpack the sdist elsewhere, as `python -m build` does."""
        with tarfile.open(self.artifact("*.tar.gz")) as sdist:
            names = sdist.getnames()
            assert len(names) == len(set(names))
            assert all(member.isfile() and ".." not in member.name for member in sdist)
            sdist.extractall(folder, filter="data")
        return App(folder / "my_app-1.0")

    def artifact(self, pattern):
        (path,) = built(self.root / "dist", pattern)
        return path

    def failure(self, *arguments, **more):
        """The output of a build, by default of the wheel, that must fail cleanly."""
        output = self.build(*(arguments or ("-t", "wheel")), ok=False, **more).output
        assert "Traceback" not in output
        assert [p for p in built(self.root / "dist") if not p.name.endswith(".tar.gz")] == []
        return output

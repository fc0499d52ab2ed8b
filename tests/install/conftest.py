"""These tests use real front ends and installers, and so need a package index."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import tomlkit
from onnx import numpy_helper

from tests.support import manual, models, pins
from tests.support.apps import BASE_SCRIPTS, REPOSITORY, SCRIPTS, App, call

USE_MODELS = """
import importlib.util, numpy
from my_app._weights import load, names
assert not any(map(importlib.util.find_spec, ["hatch_weights", "hatchling", "onnx", "yaml"]))
for name in names():
    with load(name) as model:
        model.verify()
        rows, columns = model.tensors["w0"].shape
        for mode in ("auto", "mapped", "plain"):
            model.session(mode).run(None, {"x": numpy.ones((1, rows), "f")})
        print(name, rows)
"""
LOADED = "big 257\nsmall 16\n"


@dataclass
class Venv:
    root: Path

    @property
    def python(self):
        return self.root / "bin/python"

    def uv(self, *arguments, **more):
        return call(SCRIPTS / "uv", "pip", "install", "--python", self.python, *arguments, **more)

    def pip(self, *arguments, **more):
        return call(
            sys.executable,
            "-m",
            "pip",
            "--python",
            self.python,
            "install",
            "--no-compile",
            *arguments,
            **more,
        )

    def use_models(self, **more):
        return call(self.python, "-I", "-B", "-c", USE_MODELS, **more)

    def assert_models_load(self):
        assert self.use_models().output == LOADED


@pytest.fixture(scope="session")
def pinned_versions(tmp_path_factory):
    """Variables that keep pip and uv from taking a release that is newer than requirements/."""
    if os.environ.get("NEWEST_TOOLS"):
        return {}
    # `uv lock` and `uv sync` take constraints only from the project, but a date from any settings.
    # It is given for each package, since the tests' own index has no dates.
    settings = tmp_path_factory.mktemp("settings")
    dates = dict.fromkeys(pins.names("dev"), pins.DATE)
    models.save(tomlkit.dumps({"exclude-newer-package": dates}).encode(), settings / "uv/uv.toml")
    listed = pins.path("dev").as_uri()  # pip would split a path at its spaces.
    return {
        "XDG_CONFIG_DIRS": os.pathsep.join(
            [str(settings), os.getenv("XDG_CONFIG_DIRS", "/etc/xdg")]
        ),
        "PIP_CONSTRAINT": listed,
        "PIP_BUILD_CONSTRAINT": listed,
    }


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path, tmp_path_factory, pinned_versions):
    for name, value in pinned_versions.items():
        monkeypatch.setenv(name, value)
    # pip remembers the wheel of an sdist by its path, which an earlier run may have used too.
    monkeypatch.setenv("PIP_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "pip"))
    monkeypatch.setenv("HATCH_DATA_DIR", str(tmp_path / "hatch"))
    monkeypatch.setenv("PATH", os.pathsep.join([os.environ["PATH"], str(BASE_SCRIPTS)]))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    for name in ("PYTHONPATH", "VIRTUAL_ENV"):
        monkeypatch.delenv(name, raising=False)
    yield
    shutil.rmtree(tmp_path, ignore_errors=True)


@pytest.fixture
def venv_at():
    return Venv


@pytest.fixture
def venv(tmp_path):
    """It has numpy and onnxruntime, and nothing of ours."""
    venv = Venv(tmp_path / "仮想 env")
    call(SCRIPTS / "uv", "venv", "--python", sys.executable, venv.root)
    venv.uv("numpy", "onnxruntime")
    return venv


@pytest.fixture(scope="session")
def plugin(tmp_path_factory):
    """A requirement for hatch-weights as a built wheel."""
    folder = tmp_path_factory.mktemp("plugin")
    call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=REPOSITORY)
    return f"hatch-weights @ {next(folder.iterdir()).as_uri()}"


@pytest.fixture
def make_app(tmp_path, plugin):
    """An awkward app: its path has spaces and CJK, one source is a link and one lies outside."""

    def make(layout="src/", requirement=plugin):
        app = App.standard(tmp_path / "我的 项目/app", layout=layout, requirement=requirement)
        for name in ("big", "small"):
            path = app.root / f"models/{name}.onnx"
            models.save(path.read_bytes(), app.root.parent / path.name)
            path.unlink()
        (app.root / "models/big.onnx").symlink_to("../../big.onnx")
        app.edit("models.yaml", "models/small.onnx", "../small.onnx")
        return app

    return make


class GuideApp(App):
    """The app of the release guide. `python -m my_app` prints the first weight of its model."""

    def train(self, seed):
        """Save a model of 2 MB, and return what the app then prints."""
        model = models.mlp(500, 500, 500, seed=seed)
        models.save(model, self.root / "models/voice.onnx")
        return f"{numpy_helper.to_array(model.graph.initializer[0]).flat[0]}\n"

    def shell(self, script, env=None, **more):
        """Run commands with the tools of this environment."""
        settings = {**manual.path_with(SCRIPTS), **(env or {})}
        return call("sh", "-ec", script, **{"cwd": self.root, "env": settings, **more})

    def answer(self, venv=None, **more):
        python = (venv or Venv(self.root / ".venv")).python
        return call(python, "-I", "-m", "my_app", **more).output


@pytest.fixture
def guide_app(tmp_path, plugin):
    app = GuideApp.bare(tmp_path / "project", layout="src/", requirement=plugin)
    app.edit("pyproject.toml", '">=3.10"', f'"=={sys.version_info[0]}.{sys.version_info[1]}.*"')
    app.write(
        "src/my_app/__main__.py",
        """
        from my_app._weights import load
        load("voice").session("prepared")
        print(f"{load('voice').tensors['w0'].flat[0]}")
        """,
    )
    for name, language in (("models.yaml", "yaml"), ("pyproject.toml", "toml")):
        app.append(name, *manual.blocks("guides/release.md", "Give the model a wheel", language))
    app.append("models.yaml", "policy: {threshold: 100kB}\n")
    return app

import shutil
import sys

import pytest

from tests.support import manual, models
from tests.support.apps import REPOSITORY, SCRIPTS, call, snapshot


def test_hatch_with_the_plugin_from_a_git_url(make_app, venv, tmp_path):
    clone = tmp_path / "clone"
    shutil.copytree(
        REPOSITORY / "hatch_weights",
        clone / "hatch_weights",
        ignore=shutil.ignore_patterns("*.pyc"),
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, clone)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-C", clone
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        call(*git, *command)
    app = make_app(requirement=f"hatch-weights @ git+{clone.as_uri()}")
    before = snapshot(app.root)

    def hatch(*arguments):
        call(SCRIPTS / "hatch", *arguments, cwd=app.root)
        assert snapshot(app.root) == before
        return len(list(app.root.glob("dist/*")))

    assert (hatch("build", "--hooks-only"), hatch("build")) == (0, 2)
    venv.uv(app.artifact("*.whl"))
    venv.assert_models_load()
    assert hatch("clean") == 0


@pytest.mark.parametrize(
    ("command", "layout"),
    [
        ([sys.executable, "-m", "build"], ""),
        ([SCRIPTS / "uv", "build", "--python", sys.executable], "src/"),
    ],
    ids=["build", "uv"],
)
def test_front_ends_that_build_the_wheel_from_the_sdist(command, layout, make_app, venv):
    app = make_app(layout)
    call(*command, cwd=app.root)
    call(
        sys.executable,
        "-m",
        "twine",
        "check",
        "--strict",
        app.artifact("*.whl"),
        app.artifact("*.gz"),
    )
    venv.uv(app.artifact("*.whl"))
    venv.assert_models_load()


def test_pip_install_dot(make_app, venv):
    venv.pip(".", cwd=make_app().root)
    venv.assert_models_load()


def test_the_manuals_pyinstaller_recipe(app, venv, tmp_path):
    """PyInstaller does not count a .py file as data, and exported folders often have one."""
    models.save(models.mlp(8, 8), app.root / "export/m.onnx")
    app.write("export/modeling.py", "import torch\n")
    app.add_line("  inside: export\n  apart: {source: export, wheel: my-app-voice}")
    app.build("-t", "wheel")
    venv.uv(*app.root.glob("dist/*.whl"), "pyinstaller")
    (tmp_path / "main.py").write_text(
        "from my_app._weights import load\n"
        "print(load('big').session('prepared').get_inputs()[0].shape)\n"
        "for name in ('inside', 'apart'):\n"
        "    load(name).verify()\n"
        "    print((load(name).folder() / 'modeling.py').read_text(), end='')\n"
    )
    (recipe,) = manual.blocks("deployment.md", "PyInstaller", "sh")
    call("sh", "-ec", recipe, cwd=tmp_path, env=manual.path_with(venv.root / "bin"))
    shutil.rmtree(venv.root)
    assert call(tmp_path / "dist/main/main").stdout == "['batch', 257]\n" + "import torch\n" * 2

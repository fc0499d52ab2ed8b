import sys

import pytest

from tests.support.apps import SCRIPTS, call, snapshot

SHOW = "from my_app._weights import load; print(load('big').tensors['w0'].shape)"


def test_pip_leaves_the_tree_clean_and_keeps_force_includes(make_app, venv):
    app = make_app(layout="")
    app.append(
        "pyproject.toml",
        '[tool.hatch.build.targets.wheel.force-include]\n"README.md" = "extra.txt"',
    )
    before = snapshot(app.root)
    venv.pip("--editable", app.root)
    venv.assert_models_load()
    assert snapshot(app.root) == before
    assert list(venv.root.glob("lib/*/site-packages/extra.txt"))
    assert "big: ok" in call(venv.python, "-m", "my_app._weights", "verify", cwd=app.root).stdout


def test_the_advice_after_a_change_to_the_list_of_models_works(make_app, venv_at):
    app = make_app()
    venv = venv_at(app.root / ".venv")
    call(SCRIPTS / "uv", "sync", "--python", sys.executable, cwd=app.root)
    app.append("models.yaml", "# A comment.\n")
    venv.assert_models_load()
    app.append("models.yaml", "#\n  copy: models/big.onnx\n")
    output = venv.use_models(ok=False).output
    advice = next(line for line in output.splitlines() if "uv sync" in line).split()
    call(SCRIPTS / "uv", *advice[1:], cwd=app.root)
    assert venv.use_models().output.endswith("copy 257\n")


def test_hatch_run(make_app):
    app = make_app()
    app.append("pyproject.toml", '[tool.hatch.envs.default]\ninstaller = "uv"')
    assert (
        call(SCRIPTS / "hatch", "run", "python", "-c", SHOW, cwd=app.root).stdout == "(257, 129)\n"
    )


@pytest.mark.parametrize("layout", ["", "src/"])
def test_a_type_checker_sees_the_loader(layout, make_app, venv):
    app = make_app(layout)
    venv.uv("--editable", app.root)
    app.write(f"{layout}my_app/own.py", "NAME = 'big'\n")
    code = "from my_app._weights import load\nfrom my_app.own import NAME\n"
    code += "reveal_type(load(NAME).path)\n"
    app.write(f"{layout}my_app/use.py", code)
    mypy = sys.executable, "-m", "mypy", "--strict", "--python-executable", venv.python
    assert 'Revealed type is "pathlib.' in call(*mypy, f"{layout}my_app", cwd=app.root).stdout

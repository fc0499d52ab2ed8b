"""From a source model to a session, on whichever Python runs this."""

import sys

import pytest

from tests.support import models
from tests.support.apps import REPOSITORY, call, python, unpack

pytestmark = pytest.mark.smoke
RUN_EACH_WAY = """
    import sys, numpy, onnxruntime
    from my_app._weights import load
    feed = {"x": numpy.random.default_rng(0).standard_normal((3, 257), "f")}
    (wanted,) = onnxruntime.InferenceSession(sys.argv[1]).run(None, feed)
    model = load("big")
    model.verify()
    assert model.tensors["w0"].shape == (257, 129)
    for session in (model.session("plain"), model.session("prepared", memory="low")):
        assert numpy.array_equal(session.run(None, feed)[0], wanted)
    assert numpy.allclose(model.session("mapped").run(None, feed)[0], wanted, atol=1e-5)
"""
SHARE = """
    import sys, numpy, onnxruntime
    from my_app._weights import share, status
    feed = {"x": numpy.ones((1, 1536), "f")}
    (wanted,) = onnxruntime.InferenceSession(sys.argv[1]).run(None, feed)
    share()
    session = onnxruntime.InferenceSession(sys.argv[1])
    print(status()[0].mode, numpy.array_equal(session.run(None, feed)[0], wanted))
"""


def test_every_module_compiles():
    for path in (REPOSITORY / "hatch_weights").rglob("*.py"):
        assert compile(path.read_bytes(), path, "exec")


def test_a_model_is_built_checked_and_loaded(app, cli, tmp_path):
    app.edit("models.yaml", "    files:", "    test: true\n    files:")
    app.sdist(process=True)
    wheel = app.from_sdist(tmp_path / "sdist").wheel(process=True)
    cli("check", wheel)
    assert "big" in cli("inspect", wheel)

    site = unpack(wheel, tmp_path / "site")
    python(RUN_EACH_WAY, app.root / "models/big.onnx", path=site)
    assert "big" in call(sys.executable, "-m", "my_app._weights", "info", cwd=site).stdout
    unlisted = models.save(models.mlp(1536, 1536), tmp_path / "volume/m.onnx")
    assert python(SHARE, unlisted, path=site).stdout == "prepared True\n"


def test_init_and_pin_edit_a_project(app, cli):
    (app.root / "models.yaml").unlink()
    app.edit("pyproject.toml", "[tool.hatch.build.hooks.weights]\n", "")
    cli("init", cwd=app.root)
    app.write("models.yaml", "models:\n  big: {source: models/big.onnx, wheel: my-app-big}\n")
    cli("pin", cwd=app.root)
    edited = (app.root / "pyproject.toml").read_text("utf-8")
    assert "hooks.weights" in edited
    assert "my-app-big==" in edited

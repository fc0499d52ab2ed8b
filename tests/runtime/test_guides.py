"""The commands and the code in the guides to small devices and to many workers."""

import shlex
import sys

import pytest

from tests.support import manual, models
from tests.support.apps import call

pytestmark = pytest.mark.prepares
STOCK_APP = """
import numpy, onnxruntime
session = onnxruntime.InferenceSession({path!r})
session.run(None, {{"x": numpy.ones((1, 1536), "float32")}})
"""


def run_commands(block, site):
    """What the last line prints. Each line is a `python` command."""
    for line in block.splitlines():
        program, *arguments = shlex.split(line)
        assert program == "python"
        printed = call(sys.executable, *arguments, cwd=site.path).stdout
    return printed


def test_run_many_workers(install):
    site, page = install({"classifier.onnx": models.mlp(1024, 10)}), "deployment.md"
    (code,) = manual.blocks(page, "Create the session in each worker", "python")
    (commands,) = manual.blocks(page, "Prepare before the workers start", "sh")
    (site.path / "serve.py").write_text(code)
    lines = run_commands(commands, site).splitlines()
    assert [line.split()[1] for line in lines] == ["prepared"] * 8


def test_fit_a_small_device(install, foreign, cli, tmp_path):
    page, app = "guides/small-device.md", STOCK_APP.format(path=str(foreign))
    (tmp_path / "app.py").write_text(app)
    (measure,) = manual.blocks(page, "Measure the app", "sh")
    arguments = [sys.executable if word == "python" else word for word in measure.split()[1:]]
    assert "First start" in cli(*arguments)

    site = install({"voice.onnx": models.mlp(64, 64)})
    sharing, own_session = manual.blocks(page, "Add one line", "python")
    (report,) = manual.blocks(page, "Check it on the device", "python")
    (prepare,) = manual.blocks(page, "Check it on the device", "sh")
    assert run_commands(prepare, site).startswith("voice: prepared")
    lines = site.python(f"{sharing}{app}kept = session\n{own_session}{report}").stdout.splitlines()
    assert [line.split()[-1] for line in lines] == ["prepared"] * 2

"""The code of the guide to libraries, on an installed wheel. Run by `make test-libraries`."""

import json

import numpy as np
import onnxruntime

from tests.support import manual, models
from tests.support.apps import App, python, unpack

GUIDE = "libraries.md"
PRINT_SCORES = "\nprint(scores.tolist())"
PRINT_MAPPED_FILES = "\nprint(open('/proc/self/maps').read())"


def test_each_way_to_open_a_model(tmp_path, cache):
    app = App.bare(tmp_path / "app")
    app.write("models.yaml", *manual.blocks(GUIDE, "Choose a call", "yaml"))
    source = models.save(models.mlp(1024, 256, 10), app.root / "models/classifier.onnx")
    (expected,) = onnxruntime.InferenceSession(source).run(None, {"x": np.ones((1, 1024), "f")})
    site = unpack(app.wheel(), tmp_path / "site")

    def run(heading, ending=""):
        (code,) = manual.blocks(GUIDE, heading, "python")
        return python(code + ending, path=site).stdout

    heading = "A Python library: `share()`"
    assert [run(heading)] == manual.blocks(GUIDE, heading, "text")
    mapped = run("piper-tts", PRINT_MAPPED_FILES)
    assert any(str(cache) in line and line.endswith(".data") for line in mapped.splitlines())
    scores = json.loads(run('Any other program: `folder("plain")`', PRINT_SCORES))
    np.testing.assert_allclose(scores, expected, rtol=1e-3, atol=1e-3)

"""One cache, seen by this CPU and by an emulated older one. Run by `make test-arm`."""

import platform
import sys

import numpy as np
import pytest

from tests.support import graphs, models
from tests.support.apps import REPOSITORY, App, call, unpack

QEMU = REPOSITORY / ".venv-arm/qemu/usr/bin/qemu-x86_64-static"
COMPARE = """
import sys, numpy, onnxruntime
sys.path.insert(0, sys.argv[1])
from my_app._weights import load
feed = {"x": numpy.random.default_rng(0).standard_normal((1, 64, 8, 8), "f")}
wanted = onnxruntime.InferenceSession(sys.argv[2]).run(None, feed)[0]
print(numpy.array_equal(load("m").session("prepared").run(None, feed)[0], wanted))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the host's Python is not for x86-64")
def test_each_cpu_gets_an_entry_of_its_own(tmp_path, cache):
    app = App.bare(tmp_path / "project")
    source = models.save(graphs.convolution(), app.root / "m.onnx")
    app.write("models.yaml", "policy: {threshold: 0}\nmodels: {m: m.onnx}")
    native = [sys.executable, "-c", COMPARE, unpack(app.wheel(), tmp_path / "site"), source]
    # A child process of the emulated one is native again, and must not prepare for it.
    for command in (native, [QEMU, "-cpu", "Haswell", *native]) * 2:
        assert call(*command).stdout == "True\n"
    is_newer = np._core._multiarray_umath.__cpu_features__["AVX512F"]
    assert len(list(cache.glob("prepared-2/*"))) == 2 or not is_newer

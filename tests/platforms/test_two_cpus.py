"""One cache, seen by this CPU and by an emulated older one."""

import json
import platform
import sys

import numpy as np
import pytest

from tests.support import graphs, models
from tests.support.apps import REPOSITORY, App, call, snapshot, unpack

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")
# A Haswell has the same kernels as many newer CPUs, unless those have AVX-512.
IS_NEWER = np._core._multiarray_umath.__cpu_features__.get("AVX512F")
QEMU = REPOSITORY / ".venv-arm/qemu/usr/bin/qemu-x86_64-static"
OLDER = [QEMU, "-cpu", "Haswell" if IS_NEWER else "Nehalem"]
# For each model: its mode, and whether its outputs are those of stock onnxruntime on this CPU.
COMPARE = """
import errno, os, sys, numpy, onnxruntime
from my_app._weights import load, names, status

def refuse_writes(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.mkdir", "os.utime", "os.rename", "os.remove"):
        raise OSError(errno.EROFS, "Read-only file system")

if sys.argv[2] == "read-only":
    sys.addaudithook(refuse_writes)
for name in names():
    stock = onnxruntime.InferenceSession(f"{sys.argv[1]}/{name}.onnx")
    shape = [size if isinstance(size, int) else 3 for size in stock.get_inputs()[0].shape]
    shape = [1, 64, 8, 8] if name == "convolution" else shape or [3, 256]
    feed = {"x": numpy.random.default_rng(0).standard_normal(shape, "f")}
    session = load(name).session()
    same = numpy.array_equal(session.run(None, feed)[0], stock.run(None, feed)[0])
    print(name, status()[-1].mode, same)
"""


def test_portable_entries_serve_both_cpus_and_the_others_lie_side_by_side(tmp_path, cache):
    app = App.bare(tmp_path / "project")
    protos = {
        "dense": models.mlp(257, 129, 300),
        "convolution": graphs.convolution(),
        "int8": graphs.int8(),
    }
    for name, proto in protos.items():
        models.save(proto, app.root / f"{name}.onnx")
    listed = "".join(f"  {name}: {name}.onnx\n" for name in protos)
    app.write("models.yaml", f"policy: {{threshold: 0}}\nmodels:\n{listed}")
    site = unpack(app.wheel(), tmp_path / "site")

    def run(cpu, *arguments):
        return call(*cpu, sys.executable, *arguments, cwd=site).stdout

    def outcomes(cpu, access):
        lines = run(cpu, "-c", COMPARE, app.root, access).splitlines()
        return {name: outcome for name, _, outcome in (line.partition(" ") for line in lines)}

    run([], "-m", "my_app._weights", "prepare")
    first = outcomes(OLDER, "read-only")
    assert first["dense"] == "prepared True"
    assert first["convolution"].startswith("mapped")
    assert first["int8"] == "plain True"

    # A child process of the emulated one is native again, and must not prepare for it.
    run(OLDER, "-m", "my_app._weights", "prepare")
    image = snapshot(cache)
    for cpu in ([], OLDER):
        assert set(outcomes(cpu, "read-only").values()) == {"prepared True"}
    assert snapshot(cache) == image
    facts = json.loads(run([], "-m", "my_app._weights", "info", "--json"))["models"]
    kinds = [[entry["portable"] for entry in model["cache"]] for model in facts]
    assert kinds == [[True], [False, False], [False, False]]

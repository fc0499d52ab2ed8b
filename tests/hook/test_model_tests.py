"""`test:` in models.yaml, and `check --run`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from hatch_weights._convert import conversion
from hatch_weights._measure.scratch import scratch_folder
from hatch_weights.runtime._shared.disk import is_in_memory
from tests.support import graphs, models, needs
from tests.support.apps import python
from tests.support.models import floats, node, tensor


def with_test(app, test, proto=None):
    if proto:
        models.save(proto, app.root / "models/big.onnx")
    app.edit("models.yaml", "    files:", f"    test: {test}\n    files:")


def save_arrays(app, error=0.0):
    feed = {"x": floats(2, 257)}
    (output,) = onnxruntime.InferenceSession(app.root / "models/big.onnx").run(None, feed)
    np.savez(app.root / "in.npz", **feed)
    np.savez(app.root / "out.npz", y=output + error)


def unloadable():
    proto = models.mlp(257, 129)
    proto.graph.node.append(node("Unknown", ["y"], ["z"], domain="local"))
    return proto


@pytest.mark.windows
def test_a_sound_model_passes_and_the_sdist_carries_its_arrays(app, cache, tmp_path):
    save_arrays(app)
    app.write("my_app/__init__.py", "import absent_dependency")
    app.write(".gitignore", "*.npz")
    with_test(app, "{inputs: in.npz, outputs: out.npz, max-private-memory: 64MiB}")
    assert "big: test passed" in app.build().output
    assert not cache.exists()
    assert "big: test passed" in app.from_sdist(tmp_path / "again").build("-t", "wheel").output


def test_a_model_that_does_not_load_fails_unless_the_test_is_skipped(app, cli, monkeypatch):
    with_test(app, "true", unloadable())
    assert "models.yaml:6: models.big.test: the model does not load" in app.failure()
    app.build("-t", "wheel:editable", "-d", "editable")
    monkeypatch.setenv("HATCH_WEIGHTS_SKIP_TEST", "1")
    assert "skipped" in app.build("-t", "wheel").output
    cli("check", app.artifact("*.whl"))
    assert "does not load" in cli("check", "--run", app.artifact("*.whl"), status=1)


def test_outputs_beyond_the_tolerance_fail_with_the_figures(app):
    save_arrays(app, error=0.01)
    with_test(app, "{inputs: in.npz, outputs: out.npz}")
    assert (
        "differs by up to 0.01 in 600 of 600 values, beyond the tolerance of 0.0001"
        in app.failure()
    )
    app.edit("models.yaml", "out.npz", "out.npz, tolerance: 0.02")
    app.wheel()


def test_an_empty_outputs_file_does_not_pass(app):
    np.savez(app.root / "out.npz")
    with_test(app, "{outputs: out.npz}")
    assert "out.npz has no arrays, so it would check nothing" in app.failure()


def test_it_runs_wherever_a_model_wheel_is_made_and_a_skip_is_said(app, cli, tmp_path):
    save_arrays(app, error=1)
    with_test(app, "{inputs: in.npz, outputs: out.npz}\n    wheel: my-app-big")
    assert "differs by up to 1 in" in cli("wheels", app.root, status=1)
    assert not list(app.root.glob("dist/*"))
    app.sdist()
    output = app.from_sdist(tmp_path / "again").build("-t", "wheel").output
    assert "big: test skipped, since the sdist" in output
    save_arrays(app)
    assert "big: test passed" in cli("wheels", app.root)


def test_a_model_that_apps_will_download_is_tested_from_its_wheel(app, server):
    with_test(app, f"true\n    wheel: my-app-big\n    download: {server.url}/")
    assert "big: test passed" in app.build("-t", "wheel").output
    assert not server.requests


def test_check_runs_a_model_wheel_that_is_alone(app, cli):
    app.edit("models.yaml", "    files:", "    wheel: my-app-big\n    files:")
    cli("wheels", app.root, "-w", "sound")
    assert "big: test passed" in cli("check", "--run", "sound/*")
    models.save(unloadable(), app.root / "models/big.onnx")
    cli("wheels", app.root, "-w", "broken")
    assert "does not load" in cli("check", "--run", "broken/*", status=1)


@needs.signals
def test_a_stopped_build_leaves_no_model_in_the_temporary_folder():
    # It sleeps in short steps, since Python misses a signal that comes just before a long wait.
    code = "import time; from hatch_weights._measure.scratch import scratch_folder\n"
    code += "with scratch_folder() as folder:\n"
    code += "    print(folder, flush=True), [time.sleep(0.05) for _ in range(1000)]"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as build:
        folder = Path(build.stdout.readline().strip())
        (folder / "model.onnx").touch()
        build.terminate()
        assert build.wait() == 143
    assert not folder.exists()


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="there is no tmpfs here")
def test_the_scratch_cache_does_not_lie_in_ram(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    with scratch_folder() as folder:
        assert is_in_memory(folder) == is_in_memory(Path("/var/tmp"))


def test_a_packaged_model_that_differs_from_its_source_fails(app, monkeypatch):
    with_test(app, "true")
    monkeypatch.setattr(conversion, "Zeros", lambda size: bytes(size + 4))  # Shifts every tensor.
    assert "against the source's" in app.failure()


def test_an_output_that_varies_within_the_tolerance_is_still_compared(app):
    noise = node("RandomUniformLike", ["x"], ["r"], high=1e-6)
    with_test(app, "{outputs: out.npz}", models.model([noise, node("Abs", ["r"], ["y"])], x=[2, 4]))
    np.savez(app.root / "out.npz", y=np.ones((2, 4)))
    assert "against out.npz, the output 'y' of big.onnx differs" in app.failure()


@needs.proc
def test_the_memory_budget_holds_in_the_build_and_on_a_device(app, cli, monkeypatch):
    with_test(app, "{max-private-memory: 10kB}")
    assert "test.max-private-memory: the model adds" in app.failure()
    app.edit("models.yaml", "    files:", "    wheel: my-app-big\n    files:")
    monkeypatch.setenv("HATCH_WEIGHTS_SKIP_TEST", "1")
    app.build("-t", "wheel")
    output = cli("check", "--run", app.root / "dist/*", status=1)
    assert "over its max-private-memory" in output
    assert "small: test passed" in output


def test_a_model_whose_own_runs_differ_is_reported_and_passes(app):
    nodes = [node("RandomNormalLike", ["x"], ["r"]), node("MatMul", ["r", "w"], ["y"])]
    with_test(app, "true", graphs.assemble(nodes, [graphs.square(0, width=200)], 200))
    assert "is not deterministic" in app.build("-t", "wheel").output


@pytest.mark.windows
def test_a_hung_model_ends_in_a_timeout(app, monkeypatch):
    values = [models.info("i", [], 7), models.info("go", [], 9), models.info("v", [2, 4])]
    steps = [node("Identity", ["go"], ["on"]), node("Neg", ["v"], ["u"])]
    body = models.graph(steps, [], values, [models.info("on", [], 9), "u"])
    loop = node("Loop", ["n", "", "x"], ["y"], body=body)
    with_test(app, "true", models.model([loop], [tensor("n", 1 << 60)]))
    monkeypatch.setenv("HATCH_WEIGHTS_RUN_TIMEOUT", "1")
    assert "did not finish in 1 s" in app.failure()


def test_a_folder_takes_arrays_by_graph(app, cli):
    save_arrays(app)
    app.write("models.yaml", "models: {m: {source: models, test: {inputs: in.npz}}}")
    assert "under the name of its graph, one of big.onnx, small.onnx" in app.failure()
    app.edit("models.yaml", "in.npz", "{small.onnx: in.npz}")
    assert "does not run" in app.failure()
    app.edit("models.yaml", "small.onnx", "big.onnx")
    assert "m: test passed" in cli("check", "--run", app.wheel(), cwd=app.root)


@pytest.mark.parametrize(("test", "wanted"), [("true", "['onnxruntime']"), ("false", "[]")])
def test_only_a_tested_wheel_needs_onnxruntime(test, wanted, app):
    with_test(app, test)
    code = "import hatchling.build as b\n"
    code += "print(b.get_requires_for_build_wheel(), b.get_requires_for_build_sdist())"
    assert python(code, cwd=app.root).stdout == f"{wanted} []\n"

"""The policy begins exactly at the threshold, and is the same for the build and for `check`."""

import json

import pytest

from tests.support import models
from tests.support.apps import App, members, unpack
from tests.support.builds import Refusal, build
from tests.support.zips import write_wheel

pytestmark = pytest.mark.fast

MODEL = models.mlp(60, 60).SerializeToString()
NAME = "my_app-1.0-py3-none-any.whl"
at_and_under = pytest.mark.parametrize(
    ("threshold", "applies"), [(len(MODEL), True), (len(MODEL) + 1, False)]
)


@pytest.fixture
def app(tmp_path):
    app = App.bare(tmp_path / "project")
    models.save(MODEL, app.root / "m.onnx")
    return app


def configure(app, policy, keys=""):
    app.write("models.yaml", f"policy: {{{policy}}}\nmodels: {{m: {{source: m.onnx, {keys}}}}}")


@at_and_under
def test_a_listed_model_is_converted_or_needs_a_reason(threshold, applies, app, cli):
    configure(app, f"threshold: {threshold}")
    assert ("my_app/_weights/m/m.onnx.data" in members(build(app.root)[0])) == applies
    configure(app, f"threshold: {threshold}", "externalize: never")
    assert ("needs a `reason`" in cli("plan", app.root, status=applies)) == applies


@at_and_under
def test_an_unlisted_model_has_to_be_listed(threshold, applies, app, cli):
    configure(app, f"threshold: {threshold}")
    models.save(MODEL, app.root / "my_app/other.onnx")
    assert ("without being listed" in cli("plan", app.root, status=applies)) == applies


@at_and_under
def test_a_bare_model_and_a_foreign_wheel(threshold, applies, app, cli, tmp_path):
    wheel = write_wheel(tmp_path / NAME, {"my_app/__init__.py": b"", "my_app/m.onnx": MODEL})
    for path in (app.root / "m.onnx", wheel):
        cli("check", path, "--threshold", threshold, status=applies)
    cli("repair", wheel, "--threshold", threshold)
    assert ("my_app/m.onnx.data" in members(tmp_path / "wheelhouse" / NAME)) == applies


@at_and_under
def test_a_faulty_model_and_an_ort_file(threshold, applies, app, cli):
    configure(app, f"threshold: {threshold}")
    models.save(b"\0\0\0\0ORTM".ljust(len(MODEL)), app.root / "my_app/other.ort")
    assert (".ort file" in cli("plan", app.root)) == applies
    models.save(models.mlp(99, 99).SerializeToString()[: len(MODEL)], app.root / "my_app/cut.onnx")
    assert "is cut off" in cli("plan", app.root, status=1)


@pytest.mark.parametrize(("threshold", "is_refused"), [(40_000, True), (40_001, False)])
def test_less_than_the_threshold_may_stay_inline(threshold, is_refused, app, cli, tmp_path):
    """Ten tensors of 4,000 bytes stay in the graph, which is far less than half of the model."""
    weights = [models.tensor(f"b{n}", models.floats(1000, seed=n)) for n in range(10)]
    weights.append(models.tensor("w", models.floats(50_000)))
    join = models.node("Concat", ["x", *(weight.name for weight in weights)], ["y"], axis=0)
    models.save(models.model([join], weights, x=(1,)), app.root / "m.onnx")
    configure(app, "threshold: 100kB, min-tensor-size: 5kB")
    installed = unpack(build(app.root)[0], tmp_path / "site") / "my_app/_weights/m/m.onnx"
    cli("check", installed, "--threshold", threshold, status=is_refused)
    configure(app, f"threshold: {threshold}, min-tensor-size: 5kB")
    if is_refused:
        with pytest.raises(Refusal, match=r"has 40\.0 kB of weights inline"):
            build(app.root)
    else:
        build(app.root)


@pytest.mark.parametrize(("size", "is_refused"), [(80_000, False), (79_999, True)])
def test_half_of_a_model_may_stay_inline(size, is_refused, cli, tmp_path):
    inline, external = (
        models.tensor(name, models.floats(n)) for name, n in (("a", 10_000), ("b", 9))
    )
    models.point(external, location="w.bin")
    graph = models.save(models.model(initializers=[inline, external]), tmp_path / "m.onnx")
    models.save(bytes(size - graph.stat().st_size), tmp_path / "w.bin")
    cli("check", graph, "--threshold", "50kB", status=is_refused)


@pytest.mark.parametrize("reason", ["", "reason: a vendor's tool"])
def test_a_listed_model_is_held_to_its_manifests_alignment(reason, app, cli, tmp_path):
    models.save(models.mlp(60, 60, 60), app.root / "m.onnx")
    configure(app, "threshold: 10kB, alignment: 64", reason)
    wheel, _ = build(app.root)
    cli("check", wheel)
    files = {name: data for name, data in members(wheel).items() if ".dist-info/" not in name}
    manifest = json.loads(files["my_app/_weights/manifest.json"])
    files["my_app/_weights/manifest.json"] = json.dumps({**manifest, "alignment": 4096}).encode()
    assert "not aligned to 4096" in cli("check", write_wheel(tmp_path / NAME, files), status=1)

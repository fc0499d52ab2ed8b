"""With keep-path, a model ships where the app's own code looks for it."""

import os
import shutil

import pytest

from tests.support import graphs, models
from tests.support.apps import App, members, python, unpack

CONFIG = """
    policy: {threshold: 4kB}
    models:
      vad: {source: src/my_app/data/v.onnx, keep-path: true, files: [src/my_app/v.json, README.md]}
"""


@pytest.fixture
def app(tmp_path):
    app = App.bare(tmp_path / "project", layout="src/")
    models.save(models.mlp(64, 64), app.root / "src/my_app/data/v.onnx")
    app.write("src/my_app/v.json", "{}")
    app.write("models.yaml", CONFIG)
    return app


@pytest.mark.parametrize("ignored", ["", "*.onnx\n"])
@pytest.mark.windows
def test_it_is_converted_in_place_once_and_the_loader_serves_it(ignored, app, tmp_path, cli):
    app.write(".gitignore", ignored)
    app.build()
    wheel = app.artifact("*.whl")
    assert {name for name in members(wheel) if "/v." in name or name.endswith("README.md")} == {
        *("my_app/data/v.onnx", "my_app/data/v.onnx.data", "my_app/v.json", "my_app/data/README.md")
    }
    cli("check", wheel, cwd=app.root)
    assert app.from_sdist(tmp_path / "again").wheel().read_bytes() == wheel.read_bytes()
    site = unpack(wheel, tmp_path / "site")
    assert models.run(site / "my_app/data/v.onnx") == models.run(
        app.root / "src/my_app/data/v.onnx"
    )
    code = """
        from my_app._weights import load
        model = load("vad")
        model.verify(), model.session("prepared"), model.session("mapped")
        is_whole = (model.folder("plain") / "v.json").exists()
        print(model.path.parent.name, model.files["v.json"].read_text(), is_whole)
    """
    assert python(code, path=site).stdout == "data {} True\n"
    assert python(code, path=wheel).stdout.endswith(" {} True\n")


@pytest.mark.parametrize("store", [models.save, models.save_external])
@pytest.mark.parametrize("threshold", ["4kB", "1MB"])
def test_the_apps_own_session_works_under_hard_links(threshold, store, app, tmp_path, cli):
    store(graphs.weights_in_branches(), app.root / "src/my_app/data/v.onnx")
    app.edit("models.yaml", "4kB", threshold)
    cli("check", app.wheel())
    site = unpack(app.artifact("*.whl"), tmp_path / "site")
    linked = shutil.copytree(site, tmp_path / "linked", copy_function=os.link)
    graphs.assert_same(linked / "my_app/data/v.onnx", graphs.weights_in_branches())


def test_a_small_model_and_its_data_are_left_as_they_are(app):
    source = models.save_external(models.mlp(8, 8), app.root / "src/my_app/data/v.onnx")
    files = members(app.wheel())
    assert files["my_app/data/v.onnx"] == source.read_bytes()
    assert files["my_app/data/weights.bin"] == source.with_name("weights.bin").read_bytes()


def test_a_folder_keeps_its_path_too(app):
    models.save(models.mlp(64, 64, 8), app.root / "src/my_app/data/w.onnx")
    app.edit("models.yaml", "data/v.onnx", "data")
    found = {name for name in members(app.wheel()) if ".onnx" in name}
    assert found == {f"my_app/data/{name}" for name in ("v.onnx", "w.onnx", "vad.onnx.data")}


def test_a_source_outside_the_package_has_no_path_to_keep(app):
    (app.root / "src/my_app/data/v.onnx").rename(app.root / "v.onnx")
    app.edit("models.yaml", "src/my_app/data/v.onnx", "v.onnx")
    assert "v.onnx is not inside a package" in app.failure()


def test_code_that_needs_the_original_bytes_fails_the_build_unless_ignored(app):
    code = "InferenceSession((Path(__file__).parent / 'data/v.onnx').read_bytes())"
    app.write("src/my_app/use.py", f"from onnxruntime import InferenceSession\n{code}")
    for target in ("wheel", "sdist"):
        assert "my_app/use.py:2: this reads a model as bytes" in app.failure("-t", target)
    app.edit("models.yaml", "keep-path: true", "keep-path: true, ignore-uses: true")
    assert "my_app/data/v.onnx.data" in members(app.wheel())

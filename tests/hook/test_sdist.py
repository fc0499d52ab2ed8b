import gzip
import hashlib
import os
import sys
import zipfile
import zlib

import numpy as np
import pytest

from tests.support import models, needs
from tests.support.apps import App


@pytest.mark.parametrize("compression", ["auto", "store", "deflate"])
def test_the_sdist_is_one_gzip_stream_that_builds_the_same_wheel(compression, app, tmp_path):
    source = models.save(models.mlp(600, 1000), app.root / "models/big.onnx").read_bytes()
    app.write(".gitignore", "models/\nmodels.yaml\n")
    app.policy(f"compression: {compression}")
    app.append("models.yaml", "license: https://example.org/terms?lang=en#models")
    app.edit("models.yaml", "license", "    license")
    app.build()
    packed = app.artifact("*.tar.gz").read_bytes()
    stream = zlib.decompressobj(16 + zlib.MAX_WBITS)
    assert stream.decompress(packed).count(source) == 1
    assert (stream.eof, stream.unused_data) == (True, b"")
    assert (source[5000:9000] in packed) == (compression != "deflate")
    assert (
        app.from_sdist(tmp_path / "again").wheel().read_bytes()
        == app.artifact("*.whl").read_bytes()
    )


@needs.symlinks
@pytest.mark.windows
def test_sources_may_be_links_or_lie_outside_the_project(tmp_path):
    app = App.bare(tmp_path / "空 間/app")
    store = tmp_path / "空 間/モデル s"
    models.save_external(models.mlp(64, 64), store / "a.onnx", "sub/w.bin")
    models.save(b"text", store / "extra/語.txt")
    (app.root / "my_app/link.onnx").symlink_to(store / "a.onnx")
    app.write(
        "../config/models.yaml",
        f"""
        models:
          up: {{source: ../モデル s/a.onnx, files: [../モデル s/extra, "../モデル s/*/*.txt"]}}
          absolute: "{store / "a.onnx"}"
          link: ../app/my_app/link.onnx
        """,
    )
    app.append("pyproject.toml", 'config = "../config/models.yaml"')
    app.build()
    store.rename(tmp_path / "gone")
    again = app.from_sdist(tmp_path / "again")
    assert again.wheel().read_bytes() == app.artifact("*.whl").read_bytes()


def test_an_sdist_that_ends_in_a_zip_is_not_taken_for_one(app, tmp_path):
    np.savez(app.root / "voices.npz", a=models.floats(400_000))
    app.write("models.yaml", "models: {m: {source: models/small.onnx, files: voices.npz}}")
    assert not zipfile.is_zipfile(app.sdist())
    again = app.from_sdist(tmp_path / "again")
    assert (again.root / "voices.npz").read_bytes() == (app.root / "voices.npz").read_bytes()


def test_a_failed_sdist_names_the_earlier_wheel_and_leaves_it(app):
    wheel = app.wheel()
    (app.root / "models/big.onnx").unlink()
    assert f"{wheel.name} is from an earlier build" in app.build("-t", "sdist", ok=False).output
    assert wheel.exists()


def test_an_sdist_that_would_move_the_package_is_refused(tmp_path):
    app = App.standard(tmp_path / "project", layout="src/")
    app.append("pyproject.toml", '[tool.hatch.build]\npackages = ["src/my_app"]\n')
    assert "No wheel could be built from the files of the sdist" in app.failure("-t", "sdist")


@pytest.mark.parametrize(
    "table",
    [
        '[tool.hatch.build.targets.wheel]\nsbom-files = ["t5/a.json"]',
        '[tool.hatch.build.targets.wheel.extra-metadata]\n"t5/a.json" = "a.json"',
        '[tool.hatch.build.targets.wheel.shared-scripts]\n"t5/a.json" = "a"',
        '[tool.hatch.build.targets.wheel.force-include]\n"t5/a.json" = "my_app/a.json"',
    ],
)
@pytest.mark.parametrize("ignored", ["", "t5/"])
def test_it_has_each_file_of_a_model_wheel_that_the_configuration_names(
    ignored, table, app, tmp_path
):
    models.save(models.mlp(8, 8), app.root / "t5/m.onnx")
    app.write("t5/a.json", "{}"), app.write("t5/b.json", "{}"), app.write(".gitignore", ignored)
    app.write("models.yaml", "models: {m: {source: t5, wheel: my-app-m}}")
    app.append("pyproject.toml", table)
    app.build()
    again = app.from_sdist(tmp_path / "again")
    assert [path.name for path in again.root.glob("t5/*")] == ["a.json"]
    assert again.wheel().read_bytes() == app.artifact("my_app-*.whl").read_bytes()


@pytest.mark.parametrize("name", ["licence_plate.onnx", "readme.onnx", "my_app/m.onnx"])
def test_a_model_with_its_own_wheel_is_never_in_it(name, app):
    if sys.platform != "linux" and name.startswith("licence"):
        pytest.skip("where case is ignored, Hatchling takes that file for a licence")
    source = models.save(models.mlp(20, 20, seed=7), app.root / name)
    os.link(source, app.root / "models/another name")
    app.write("models.yaml", f"models: {{m: {{source: {name}, wheel: my-app-m}}}}")
    assert source.read_bytes() not in gzip.decompress(app.sdist().read_bytes())
    os.link(source, app.root / "my_app/latest.onnx")
    assert "no wheel could be built from the sdist" in app.failure("-t", "sdist")


def test_it_fails_where_its_wheel_would_unless_another_hook_may_help(app):
    models.save_external(models.mlp(8, 8), app.root / "my_app/a.onnx")
    (app.root / "my_app/weights.bin").unlink()
    assert "my_app/weights.bin is missing" in app.failure("-t", "sdist")
    app.append("pyproject.toml", "[tool.hatch.build.targets.wheel.hooks.makes-data]")
    app.sdist()


@pytest.mark.parametrize(
    ("requirement", "table", "place"),
    [
        ("hatch-weights @ file:///opt/hw", "", "file:///opt/hw"),
        ("Hatch_Weights@git+file:///opt/hw@1", "", "git+file:///opt/hw@1"),
        ("hatch-weights", "[tool.uv.sources]\nhatch-weights = {path = '../hw'}", "../hw"),
        ("hatch-weights @ git+https://example.org/hw.git@1", "", None),
    ],
)
def test_it_says_when_it_requires_the_hook_by_a_local_path(requirement, table, place, app):
    app.edit("pyproject.toml", '"hatch-weights"', f'"{requirement}"')
    app.append("pyproject.toml", table)
    said = app.build("-t", "sdist").output
    assert f"requires hatch-weights from {place}," in said if place else "warning" not in said


def test_it_fails_if_it_lacks_the_data_of_a_graph_that_only_the_wheel_takes(app):
    models.save_external(models.mlp(8, 8), app.root / "my_app/a.onnx")
    app.write(".gitignore", "*.bin")
    app.append("pyproject.toml", '[tool.hatch.build.targets.wheel]\nartifacts = ["*.bin"]\n')
    assert "my_app/weights.bin is missing" in app.failure("-t", "sdist")
    app.append("pyproject.toml", '[tool.hatch.build.targets.sdist]\nartifacts = ["*.bin"]\n')
    app.sdist()


def test_a_model_wheel_or_a_download_in_the_project_stays_out(app, cli, server, monkeypatch):
    server.files["/m.onnx"] = source = models.mlp(20, 20, seed=7).SerializeToString()
    keys = f"source: '{server.url}/m.onnx', sha256: '{hashlib.sha256(source).hexdigest()}'"
    app.write("models.yaml", f"models: {{m: {{{keys}, wheel: my-app-m}}}}")
    monkeypatch.setenv("HATCH_WEIGHTS_CACHE_DIR", str(app.root / "downloaded"))
    cli("wheels", app.root, "-w", app.root / "wheelhouse")
    unpacked = gzip.decompress(app.sdist().read_bytes())
    assert source not in unpacked
    assert b"wheelhouse" not in unpacked


@pytest.mark.parametrize("forced", ["../store", "../store/m.onnx"])
def test_it_fails_if_the_wheel_force_includes_a_model_from_outside(forced, app):
    models.save(models.mlp(8, 8), app.root / "../store/m.onnx")
    app.write("models.yaml", "models: {m: ../store/m.onnx}")
    table = "[tool.hatch.build.targets.wheel.force-include]"
    app.append("pyproject.toml", f'{table}\n"{forced}" = "my_app/{forced[3:]}"')
    assert "from outside the project" in app.failure("-t", "sdist")
    app.wheel()


def test_a_copy_of_a_model_wheels_weights_is_not_in_it(app, tmp_path):
    inline = models.save(models.mlp(20, 20, seed=7), app.root / "models/a.onnx")
    models.save_external(models.mlp(20, 20, seed=8), app.root / "b/m.onnx")
    models.save_external(models.mlp(20, 20, seed=9), app.root / "tuned/m.onnx")
    assert (app.root / "tuned/m.onnx").read_bytes() == (app.root / "b/m.onnx").read_bytes()
    for copy, original in {"a": inline, "b": app.root / "b/weights.bin"}.items():
        models.save(original.read_bytes(), app.root / "backup" / copy)
    app.write(
        "models.yaml",
        "models: {a: {source: models/a.onnx, wheel: my-app-a}, b: {source: b, wheel: my-app-b}}",
    )
    app.sdist()
    root = app.from_sdist(tmp_path / "again").root
    assert list(root.glob("backup/*")) == []
    assert sorted(path.name for path in root.glob("tuned/*")) == ["m.onnx", "weights.bin"]

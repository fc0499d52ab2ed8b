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


def test_a_failed_sdist_leaves_the_wheel(app):
    wheel = app.wheel()
    (app.root / "models/big.onnx").unlink()
    app.build("-t", "sdist", ok=False)
    assert wheel.exists()

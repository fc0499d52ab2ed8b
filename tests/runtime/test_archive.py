import os
import sys
import zipapp
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.support import models
from tests.support.apps import App, call, snapshot, unpack
from tests.support.models import floats

pytestmark = pytest.mark.onnxruntime


@pytest.fixture(params=["wheel", "shebang", "zipapp"])
def archive(request, project, tmp_path, site_at):
    wheel, path = project.artifact("*.whl"), tmp_path / "app.pyz"
    if request.param == "zipapp":
        zipapp.create_archive(unpack(wheel, tmp_path / "tree"), path, "/usr/bin/env python3", "a:b")
    else:
        path.write_bytes(
            b"#!/usr/bin/env python3\n" * (request.param == "shebang") + wheel.read_bytes()
        )
    return site_at(path)


@pytest.fixture
def deflated(tmp_path, site_at):
    app = App.standard(tmp_path / "project")
    app.policy("compression: deflate")
    return site_at(app.wheel())


@pytest.mark.windows
def test_stored_members_are_mapped_in_place(archive, cache, site):
    wanted = models.run(site.load("heavy").session("mapped"))
    model = archive.load("heavy")
    session = model.session("mapped")
    assert models.run(session) == wanted
    if sys.platform == "linux":
        assert str(archive.path) in Path("/proc/self/maps").read_text()
    assert (model.tensors["w5"] == floats(1024, 1024, seed=5)).all()
    assert np.shares_memory(model.tensors["w0"], np.frombuffer(model.view("heavy.onnx.data"), "B"))
    assert archive.load("big").tensors["b0"].tobytes() == floats(129).tobytes()  # In the graph.
    assert models.run(archive.load("small").session("mapped"))
    model.prefetch()
    model.verify()
    assert not cache.exists()


@pytest.mark.prepares
def test_preparing_from_an_archive_extracts_nothing(archive, cache, expected):
    assert models.run(archive.load("big").session("prepared")) == expected
    assert not list(cache.rglob("big.onnx.data"))


@pytest.mark.windows
def test_paths_extract_once_and_again_if_cut_short(archive, cache, expected):
    loader = archive.loader()
    model = loader.load("big")
    assert "big.json" in model.files
    assert not cache.exists()
    assert model.files["big.json"].read_text() == '{"rate": 1}'
    assert [path.name for path in cache.rglob("big.*")] == ["big.json"]
    assert models.run(model.path) == expected
    inode = model.path.stat().st_ino
    assert loader.load("big").path.stat().st_ino == inode
    os.truncate(model.files["big.onnx.data"], 9)
    assert models.run(model.path) == expected


@pytest.mark.parametrize("mode", ["plain", "auto"])
def test_deflated_members_are_extracted(mode, deflated, expected, can_prepare):
    loader = deflated.loader()
    assert (loader.load("big").tensors["w0"] == floats(257, 129)).all()
    assert models.run(loader.load("small").session(mode))
    outputs = models.run(loader.load("big").session(mode))
    assert outputs == expected or not can_prepare


def test_extracted_files_are_checked_by_hash(deflated):
    loader = deflated.loader()
    model = loader.load("big")
    model.files["big.json"].write_text('{"rate": 2}')
    with pytest.raises(loader.WeightsError, match="is damaged"):
        model.verify()
    assert model.view("big.json") == b'{"rate": 1}'


def test_a_damaged_member_is_never_extracted(site, site_at, tmp_path, cache):
    (site.folder / "big/big.json").write_text('{"rate": 2}')
    zipapp.create_archive(site.path, tmp_path / "bad.pyz", main="a:b")
    loader = site_at(tmp_path / "bad.pyz").loader()
    with pytest.raises(loader.WeightsError, match=r"big\.json is damaged"):
        loader.load("big").files["big.json"]
    assert not any(b"rate" in content for content in snapshot(cache).values())


def test_an_archive_that_is_replaced_is_not_misread(archive):
    loader = archive.loader()
    model = loader.load("big")
    archive.path.write_bytes(b"#!\n" + archive.path.read_bytes())
    with pytest.raises(loader.WeightsError, match="replaced while in use"):
        model.view("big.onnx.data")


def test_a_zipapp_runs_by_a_relative_path_after_chdir(site, tmp_path):
    code = "import os; from my_app._weights import load; m = load('big'); os.chdir('/')\n"
    (site.path / "__main__.py").write_text(code + "print(m.session().get_inputs()[0].name)")
    zipapp.create_archive(site.path, tmp_path / "run.pyz", "/usr/bin/env python3")
    assert call(sys.executable, "run.pyz", cwd=tmp_path).stdout == "x\n"


def test_extracting_many_files_reads_the_archives_directory_once(tmp_path, site_at, monkeypatch):
    app = App.standard(tmp_path / "project")
    for number in range(30):
        app.write(f"voices/{number}.txt", str(number))
    app.edit("models.yaml", "models/big.json", "voices")
    loader, reads = site_at(app.wheel()).loader(), []
    opened = zipfile.ZipFile
    monkeypatch.setattr(zipfile, "ZipFile", lambda *a: reads.append(a) or opened(*a))
    assert (loader.load("big").path.parent / "voices/29.txt").read_text() == "29"
    assert len(reads) == 1


def test_without_a_cache_one_temporary_copy_serves_every_load(archive, cache, expected):
    cache.write_text("a file is in the way")
    loader = archive.loader()
    (folder,) = {loader.load("big").folder("plain") for _ in range(3)}
    assert models.run(folder / "big.onnx") == expected

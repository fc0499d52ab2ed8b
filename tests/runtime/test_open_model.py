"""`open_model` serves files that no build has seen, and never writes beside them."""

import os
import pickle
import shutil

import numpy as np
import pytest

from tests.support import models, needs
from tests.support.apps import App, snapshot, unpack

pytestmark = pytest.mark.fast


def small(seed=0):
    return models.mlp(64, 64, seed=seed)


@pytest.mark.prepares
@pytest.mark.parametrize("save", [models.save, models.save_external], ids=["inline", "external"])
@pytest.mark.parametrize("named", ["volume/m.onnx", "volume"])
def test_a_file_or_a_folder_is_prepared_and_left_alone(named, save, loader, tmp_path):
    source = save(models.mlp(1536, 1536), tmp_path / "volume/m.onnx")
    expected = models.run(models.save(models.mlp(1536, 1536), tmp_path / "source.onnx"))
    before = snapshot(source.parent)
    model = loader.open_model(tmp_path / named)
    session = model.session()
    assert models.run(session) == expected
    assert [row.mode for row in loader.status() if row.path == source] == ["prepared"]
    assert (model.tensors["w0"] == models.floats(1536, 1536)).all()
    assert models.run(model.folder("prepared") / "m.onnx") == expected
    assert models.run(pickle.loads(pickle.dumps(model)).session("plain")) == expected
    model.verify()
    assert snapshot(source.parent) == before


@pytest.mark.prepares
def test_an_inline_file_may_be_overwritten_under_a_live_session(loader, foreign):
    expected, session = models.run(foreign), loader.open_model(foreign).session()
    foreign.write_bytes(b"the next export has begun")
    assert models.run(session) == expected


@pytest.mark.prepares
def test_a_warm_start_does_not_hash_the_file(loader, site, foreign, monkeypatch):
    loader.open_model(foreign).session()
    monkeypatch.setattr(site.private("_files"), "sha256_of", None)
    assert models.run(loader.open_model(foreign).session("prepared")) == models.run(foreign)


@pytest.mark.prepares
@pytest.mark.parametrize("save", [models.save, models.save_external], ids=["inline", "external"])
def test_each_change_is_noticed_and_the_cache_stays_bounded(save, loader, tmp_path, entries):
    path, answers = tmp_path / "volume/m.onnx", set()
    for seed in range(3):
        save(small(seed), path)
        for file in path.parent.iterdir():  # So every version has the same sizes and times.
            os.utime(file, (1e9, 1e9))
        (answer,) = models.run(loader.open_model(path).session("prepared"))
        assert [answer] == models.run(models.save(small(seed), tmp_path / "source.onnx"))
        answers.add(answer)
        assert len(entries()) == 1
    assert len(answers) == 3


@pytest.mark.prepares
def test_the_entries_of_deleted_files_go(loader, tmp_path, entries, cache):
    for day in range(3):
        shutil.rmtree(tmp_path / f"volume/v{day - 1}", ignore_errors=True)
        path = models.save(small(day), tmp_path / f"volume/v{day}/m.onnx")
        loader.open_model(path.parent).session("prepared")
    assert len(entries()) == len(list(cache.glob("hashes/*"))) == 1


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "not an ONNX model"),
        (b"<html>Sign in</html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not an ONNX model"),
        (small().SerializeToString()[:9000], "cut short"),
    ],
    ids=["empty", "html", "lfs", "half"],
)
def test_a_damaged_file_is_named(content, said, loader, tmp_path):
    path = models.save(content, tmp_path / "m.onnx")
    with pytest.raises(loader.WeightsError, match=rf"m\.onnx.*{said}.*again"):
        loader.open_model(path)


def test_what_is_missing_or_short_is_named(loader, tmp_path):
    path = models.save_external(small(), tmp_path / "volume/m.onnx")
    os.truncate(path.with_name("weights.bin"), 100)
    with pytest.raises(loader.WeightsError, match=r"weights\.bin is cut short"):
        loader.open_model(path)
    path.with_name("weights.bin").unlink()
    with pytest.raises(loader.WeightsError, match=r"weights\.bin is missing"):
        loader.open_model(path)
    path.unlink()
    with pytest.raises(loader.WeightsError, match=r"has no \.onnx file"):
        loader.open_model(path.parent)
    with pytest.raises(loader.WeightsError, match="is not a file or a folder"):
        loader.open_model(path)


@pytest.mark.parametrize(
    "way", ["relative", "backslash", "absolute", pytest.param("link", marks=needs.symlinks)]
)
def test_data_outside_the_folder_is_refused(way, loader, tmp_path):
    proto, outside = small(), tmp_path / "outside.bin"
    location = {"relative": "../outside.bin", "backslash": "..\\outside.bin", "absolute": outside}
    raw = models.point(proto.graph.initializer[0], location=location.get(way, "link.bin"))
    outside.write_bytes(raw)
    path = models.save(proto, tmp_path / "volume/m.onnx")
    if way == "link":
        path.with_name("link.bin").symlink_to(outside)
    with pytest.raises(loader.WeightsError, match="outside its folder"):
        loader.open_model(path)


@needs.symlinks
@pytest.mark.prepares
def test_a_hub_snapshot_whose_files_are_links_opens(loader, tmp_path):
    path = models.save_external(small(), tmp_path / "snapshots/main/m.onnx")
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(path.parent.iterdir())):
        file.symlink_to(file.rename(tmp_path / f"blobs/{number}"))
    expected = models.run(models.save(small(), tmp_path / "source.onnx"))
    assert models.run(loader.open_model(path).session("prepared")) == expected


def test_tensors_have_the_names_and_values_that_a_build_gives_them(loader, project):
    listed, unlisted = loader.load("inline"), loader.open_model(project.root / "assorted.onnx")
    assert set(unlisted.tensors) == set(listed.tensors)
    for name, array in listed.tensors.items():
        assert np.array_equal(unlisted.tensors[name], array), name


def test_a_project_without_models_ships_the_loader_alone(tmp_path, site_at, foreign):
    app = App.bare(tmp_path / "project")
    app.write("models.yaml", "models: {}\n")
    loader = site_at(unpack(app.wheel(), tmp_path / "site")).loader()
    assert loader.names() == []
    assert models.run(loader.open_model(foreign).session()) == models.run(foreign)

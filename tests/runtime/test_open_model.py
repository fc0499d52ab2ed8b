"""`open_model` serves files that no build has seen, and never writes beside them."""

import os
import pickle
import shutil
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from hatch_weights._archive.content import Content, Extent, SourceFile
from hatch_weights._convert.external import beside
from hatch_weights._convert.scan import scan
from tests.support import cases, models, needs
from tests.support.apps import App, python, snapshot, unpack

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
def test_a_warm_start_does_not_hash_the_file(loader, foreign, hashed):
    loader.open_model(foreign).session()
    hashed.clear()
    assert models.run(loader.open_model(foreign).session("prepared")) == models.run(foreign)
    assert sum(hashed) < 100_000


@needs.proc
@pytest.mark.prepares
@pytest.mark.parametrize("place", [None, "/dev/shm"], ids=["disk", "RAM"])
def test_each_write_through_a_mapping_is_noticed(place, loader, tmp_path):
    with tempfile.TemporaryDirectory(dir=place or tmp_path) as folder:
        path = models.save(small(), Path(folder, "m.onnx"))
        offset = path.read_bytes().index(models.floats(64, 64).tobytes())
        weight = np.memmap(path, "f", "r+", offset, (64, 64))
        for _ in range(3):
            weight[40] *= 2
            assert models.run(loader.open_model(path).session("prepared")) == models.run(path)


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
    counts = []
    for day in range(3):
        shutil.rmtree(tmp_path / f"volume/v{day - 1}", ignore_errors=True)
        path = models.save(small(day), tmp_path / f"volume/v{day}/m.onnx")
        loader.open_model(path.parent).session("prepared")
        counts.append(len(list(cache.rglob("*"))))
    assert len(entries()) == len(set(counts)) == 1


TEMPORARY = {
    "deleted at once": """
        with tempfile.TemporaryDirectory(dir=".", prefix="a") as folder:
            session = onnxruntime.InferenceSession(shutil.copy(source, folder))
    """,
    "deleted as Python exits": """
        session = onnxruntime.InferenceSession(shutil.copy(source, early.name))
    """,
    "left open, under a name that does not show it": """
        file = tempfile.NamedTemporaryFile(dir=".", prefix="a")
        session = onnxruntime.InferenceSession(shutil.copy(source, file.name))
    """,
    "deleted by an earlier exit handler": """
        session = onnxruntime.InferenceSession("early.onnx")
    """,
    "opened by a worker": """
        def work():
            sessions.append(onnxruntime.InferenceSession(path))
            print(status()[0].mode)
        path, sessions = shutil.copy(source, "plain.onnx"), []
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start(), worker.join(), os.unlink(path), sys.exit()
    """,
    "given as a folder": """
        path = shutil.copy(source, "plain.onnx")
        session = onnxruntime.InferenceSession(open_model(path).folder("prepared") / path)
        os.unlink(path)
    """,
}


@needs.fork  # Windows cannot remove what a session still maps.
@pytest.mark.prepares
@pytest.mark.parametrize("way", TEMPORARY)
def test_a_temporary_model_leaves_no_copy_behind(way, site, foreign, cache_size, tmp_path):
    code = f"""
        import atexit, multiprocessing, os, shutil, sys, tempfile, onnxruntime
        early, source = tempfile.TemporaryDirectory(prefix="mine-"), sys.argv[1]
        atexit.register(os.unlink, shutil.copy(source, "early.onnx"))
        from my_app._weights import open_model, share, status
        share()
        {TEMPORARY[way]}
        print(status()[0].mode)
    """
    assert site.python(code, foreign, cwd=tmp_path).output == "prepared\n"
    assert cache_size() == 0


@needs.proc
@pytest.mark.prepares
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_nor_does_one_that_only_a_worker_knows_of(method, site, foreign, cache_size, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import multiprocessing, shutil, sys, tempfile\n"
        "def work(path):\n"
        "    from my_app._weights import open_model\n"
        "    print(open_model(path).session('prepared').get_inputs()[0].name)\n"
        "if __name__ == '__main__':\n"
        "    with tempfile.TemporaryDirectory() as folder:\n"
        "        path = shutil.copy(sys.argv[1], folder)\n"
        f"        context = multiprocessing.get_context({method!r})\n"
        "        worker = context.Process(target=work, args=[path])\n"
        "        worker.start(), worker.join()\n"
    )
    code = f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
    assert site.python(code, foreign).output == "x\n"
    assert cache_size() == 0


@pytest.mark.prepares
def test_a_script_needs_no_build_and_none_of_its_dependencies(foreign, tmp_path):
    code = """
        import sys, onnxruntime
        before = set(sys.modules)
        from hatch_weights import open_model, share, status
        share()
        sessions = onnxruntime.InferenceSession(sys.argv[1]), open_model(sys.argv[1]).session()
        new = {name.split(".")[0] for name in set(sys.modules) - before}
        print([row.mode for row in status()], new - sys.stdlib_module_names)
    """
    assert python(code, foreign).output == "['prepared', 'prepared'] {'hatch_weights'}\n"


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
@pytest.mark.parametrize("shared", ["", "weights.bin", "m.onnx weights.bin"])
def test_a_hub_snapshot_whose_files_are_links_opens(shared, loader, tmp_path):
    """A file that came through Xet is in a folder that all repositories share."""
    repository = tmp_path / "hub/models--owner--name"
    path = models.save_external(small(), repository / "snapshots/main/onnx/m.onnx")
    for number, file in enumerate(list(path.parent.iterdir())):
        folder = repository.with_name("blobs") / f"0{number}"
        blobs = [repository / f"blobs/{number}", *[folder / "blob"] * (file.name in shared)]
        for link, blob in pairwise([file, *blobs]):
            blob.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(link.rename(blob))
    expected = models.run(models.save(small(), tmp_path / "source.onnx"))
    for mode in ("prepared", "plain"):
        assert models.run(loader.open_model(path).session(mode)) == expected


def test_tensors_are_those_that_the_converter_finds(tmp_path, site_at):
    app = App.bare(tmp_path / "project")
    for name, make in cases.RUNNABLE.items():
        models.save(make()[0], app.root / f"{name}.onnx")
    listed = "".join(f"  {name}: {name}.onnx\n" for name in cases.RUNNABLE)
    app.write("models.yaml", "models:\n" + listed)
    loader = site_at(unpack(app.wheel(), tmp_path / "site")).loader()
    for name in cases.RUNNABLE:
        file = SourceFile.at(app.root / f"{name}.onnx")
        named = (tensor for tensor in scan(file, beside(file)).tensors if tensor.graph)
        flat = (tensor.values for tensor in named if isinstance(tensor.values, Extent))
        wanted = sorted(b"".join(Content([values]).blocks()) for values in flat)
        listed, opened = loader.load(name).tensors, loader.open_model(file.path).tensors
        assert list(listed) == list(opened), name
        for tensors in (listed, opened):
            assert sorted(array.tobytes() for array in tensors.values()) == wanted, name


def test_a_name_that_graphs_share_needs_no_prefix_where_the_tensors_are_equal(loader, tmp_path):
    for name, seed in (("a", 1), ("b", 2)):
        proto = small()
        proto.graph.initializer.append(models.tensor("own", models.floats(9, seed=seed)))
        models.save(proto, tmp_path / f"volume/{name}.onnx")
    tensors = loader.open_model(tmp_path / "volume").tensors
    assert (tensors["w0"] == tensors["b.onnx/w0"]).all()
    assert "own" not in tensors
    assert (tensors["b.onnx/own"] == models.floats(9, seed=2)).all()


def test_a_project_without_models_ships_the_loader_alone(tmp_path, site_at, foreign):
    app = App.bare(tmp_path / "project")
    app.write("models.yaml", "models: {}\n")
    loader = site_at(unpack(app.wheel(), tmp_path / "site")).loader()
    assert loader.names() == []
    assert models.run(loader.open_model(foreign).session()) == models.run(foreign)

"""A prepared entry holds only what onnxruntime changed, and leaves the rest in the install."""

import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime
import pytest

from tests.support import graphs, models, needs
from tests.support.apps import snapshot
from tests.support.graphs import assemble, behaviour
from tests.support.models import floats, node, tensor

pytestmark = [pytest.mark.prepares, pytest.mark.onnxruntime]


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def half_packed(seed=0):
    """Of its two weights of 1 MiB, only the MatMul's is packed."""
    nodes = [node("MatMul", ["x", "w"], ["m"]), node("Add", ["m", "table"], ["y"])]
    weights = [tensor(name, floats(512, 512, seed=seed + len(name))) for name in ("w", "table")]
    return assemble(nodes, weights, 512)


def tied_embedding():
    """A decoder's shape: one matrix is a lookup table, and transposed it gives the scores."""
    nodes = [
        node("ArgMax", ["x"], ["token"], axis=1, keepdims=0),
        node("Gather", ["embedding", "token"], ["state"]),
        node("Transpose", ["embedding"], ["head"], perm=[1, 0]),
        node("MatMul", ["state", "head"], ["y"]),
    ]
    return assemble(nodes, [tensor("embedding", floats(2048, 128))], 128)


def assert_identical(session, proto):
    assert behaviour(session)[1].tobytes() == behaviour(proto)[1].tobytes()


@pytest.mark.cpu
@pytest.mark.parametrize("make", [half_packed, tied_embedding])
def test_only_the_packed_form_is_stored(make, install, cache):
    assert_identical(install({"m.onnx": make()}).load("m").session("prepared"), make())
    assert size_of(cache) < 1.1 * 2**20


def test_a_folder_gets_the_originals_when_asked_and_never_by_hard_link(install, cache):
    site = install({"m.onnx": half_packed()})
    site.load("m").session("prepared")
    folder = site.load("m").folder("prepared")
    assert size_of(cache) > 3 * 2**20
    assert {path.stat().st_nlink for path in folder.iterdir()} == {1}
    assert onnx.load(site.load("m").path).graph.initializer[0].raw_data
    assert_identical(folder / "m.onnx", half_packed())


def test_a_graph_among_the_other_files_keeps_its_own_weights(tmp_path, loader):
    """Two graphs read one data file, and only one of them can be prepared."""
    good, other, data = models.mlp(64, 64, seed=1), models.mlp(64, 64, seed=2), b""
    expected = models.run(models.save(other, tmp_path / "source.onnx"))
    for proto in (other, good):
        weight = proto.graph.initializer[0]
        data += models.point(weight, location="a.onnx.data", offset=len(data), length=4 * 64 * 64)
    models.save(data, tmp_path / "volume/a.onnx.data")
    models.save(good, tmp_path / "volume/a.onnx")
    models.save(other, tmp_path / "volume/b.graph")
    assert models.run(loader.open_model(tmp_path / "volume").folder() / "b.graph") == expected


def test_an_entry_serves_after_the_install_is_moved(install, site_at, tmp_path, hashed):
    site = install({"m.onnx": half_packed()})
    site.command("prepare")
    moved = site_at(shutil.move(site.path, tmp_path / "elsewhere"))
    hashed.clear()
    assert_identical(moved.load("m").session("prepared"), half_packed())
    assert sum(hashed) < 100_000


def test_an_entry_is_never_mixed_with_the_data_of_another_version(install):
    """Halfway through an upgrade, the data file is new and the manifest is not."""
    new = install({"m.onnx": half_packed(seed=7)}, to="new")
    site = install({"m.onnx": half_packed()})
    site.command("prepare")
    shutil.copyfile(new.folder / "m/m.onnx.data", site.folder / "m/m.onnx.data")
    loader = site.loader()
    with pytest.raises(loader.WeightsError, match="is damaged"):
        loader.load("m").session()


def test_preparing_twice_gives_the_same_names_and_bytes(install, tmp_path):
    site = install({"m.onnx": graphs.twins_in_branches(64), "n.onnx": tied_embedding()})
    for name in "xy":
        site.command("prepare", "n", env={"HATCH_WEIGHTS_CACHE_DIR": tmp_path / name})
        site.command("path", "m", env={"HATCH_WEIGHTS_CACHE_DIR": tmp_path / name})
    assert snapshot(tmp_path / "x") == snapshot(tmp_path / "y") != {}


def test_on_a_full_disk_the_old_versions_entry_goes_first(install, cache, entries, monkeypatch):
    install({"m.onnx": half_packed()}).command("prepare")
    (old,) = entries()
    capacity = 5 * 2**20 - size_of(old) // 2
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=capacity - size_of(cache))
    )
    model = install({"m.onnx": half_packed(seed=7)}).load("m")
    assert_identical(model.session("prepared"), half_packed(seed=7))
    assert not old.exists()


@needs.proc
@pytest.mark.parametrize("is_inline", [True, False])
def test_a_cache_in_ram_is_filled_only_where_that_saves_memory(
    is_inline, loader, foreign, monkeypatch, caplog
):
    """A packed form replaces private memory. An inline weight would be held a second time."""
    model = loader.open_model(foreign) if is_inline else loader.load("heavy")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as ram:
        monkeypatch.setenv("HATCH_WEIGHTS_CACHE_DIR", ram)
        model.session(), model.session()
        assert caplog.text.count("is in RAM") == is_inline
        assert size_of(Path(ram)) < (2**20 if is_inline else 25 * 2**20)
        assert not model.folder().is_relative_to(ram)


@needs.modes
def test_a_volume_of_a_group_is_trusted_only_when_that_group_is_named(
    loader, cache, monkeypatch, entries
):
    import grp

    monkeypatch.setattr(grp, "getgrgid", lambda _: SimpleNamespace(gr_name="pods", gr_mem=[]))
    cache.mkdir()
    cache.chmod(0o2775)
    with pytest.raises(loader.WeightsError, match=f"HATCH_WEIGHTS_CACHE_GROUP={os.getegid()}"):
        loader.load("big").session("prepared")
    monkeypatch.setenv("HATCH_WEIGHTS_CACHE_GROUP", str(os.getegid()))
    expected = models.run(loader.load("big").session("prepared"))
    for path in cache.rglob("*"):  # As Kubernetes does at each mount.
        path.chmod(path.stat().st_mode | 0o070)
    assert models.run(loader.load("big").session("prepared")) == expected
    entries()[0].parent.chmod(0o777)
    with pytest.raises(loader.WeightsError, match="Another user can write"):
        loader.load("big").session("prepared")


def test_a_folder_that_is_left_unprepared_for_a_provider_says_so_once(site, monkeypatch, caplog):
    on_a_mac = ["CoreMLExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: on_a_mac)
    loader = site.loader()
    assert {loader.load("big").folder() for _ in range(2)} == {site.folder / "big"}
    (message,) = caplog.messages
    assert "CoreMLExecutionProvider" in message
    assert "share()" in message


def test_a_context_that_is_switched_off_is_no_obstacle(loader, expected):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("ep.context_enable", "0")
    assert models.run(loader.load("big").session("prepared", options)) == expected


def test_a_listed_inline_model_of_8_mib_is_prepared(install, entries):
    site = install({"m.onnx": models.mlp(1536, 1536)}, policy="")
    model = site.load("m")
    assert models.run(model.session()) == models.run(model.path)
    assert len(entries()) == 1
    assert model.folder() == site.folder / "m"


def test_a_graph_has_one_entry_however_it_is_reached(install, tmp_path, cache_size):
    site = install({"m/a.onnx": half_packed(), "m/sub/b.onnx": half_packed(7), "m/a.json": b"{}"})
    site.command("prepare")
    before, loader = cache_size(), site.loader()
    copy = shutil.copytree(site.folder / "m", tmp_path / "copy")
    renamed = (copy / "sub/b.onnx").rename(copy / "sub/other.onnx")
    with loader.share():
        sessions = [
            loader.load("m").session(graph="sub/b.onnx"),
            loader.open_model(renamed).session(),
            loader.open_model(copy).session(graph="sub/other.onnx"),
            onnxruntime.InferenceSession(renamed),
            onnxruntime.InferenceSession(site.folder / "m/sub/b.onnx"),
        ]
    for session in sessions:
        session.set_providers(["CPUExecutionProvider"])
        assert_identical(session, half_packed(7))
    assert [row.mode for row in loader.status()[-5:]] == ["prepared"] * 5
    assert cache_size() < before + 20_000
    assert loader.load("m").folder().is_relative_to(*site.cached())


def test_a_graph_that_keeps_its_bytes_is_not_given_the_entry_of_other_data(loader, tmp_path):
    """Fine-tuning changes only the data file, and need not change the start of any weight."""
    for name in "ab":
        table = floats(512, 512)
        table[100] *= 1 + (name == "b")
        nodes = [node("Neg", ["table"], ["folded"]), node("MatMul", ["x", "folded"], ["y"])]
        proto = assemble(nodes, [tensor("table", table)], 512)
        wanted = behaviour(proto)[1].tobytes()
        path = models.save_external(proto, tmp_path / name / "m.onnx")
        assert behaviour(loader.open_model(path).session("prepared"))[1].tobytes() == wanted


def test_equal_graphs_that_swap_their_data_get_another_folder(loader, tmp_path):
    for name, seeds in {"one": (1, 2), "other": (2, 1)}.items():
        for part, seed in zip("ab", seeds, strict=True):
            models.save_external(models.mlp(64, 64, seed=seed), tmp_path / name / part / "m.onnx")
    loader.open_model(tmp_path / "one").session("prepared", graph="a/m.onnx")
    folder = loader.open_model(tmp_path / "other").folder("prepared")
    assert models.run(folder / "a/m.onnx") == models.run(tmp_path / "other/a/m.onnx")


def test_models_with_one_graph_and_other_companions_get_folders_of_their_own(loader, tmp_path):
    folders = {}
    for name in "aba":
        models.save(models.mlp(64, 64), tmp_path / name / "m.onnx")
        (tmp_path / name / "words.txt").write_text(name)
        folders[name] = loader.open_model(tmp_path / name).folder("prepared")
    assert [(folder / "words.txt").read_text() for folder in folders.values()] == ["a", "b"]

import os
import shutil
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import onnxruntime
import pytest

from tests.support import models
from tests.support.apps import App, snapshot, unpack

pytestmark = pytest.mark.prepares
SESSION = "from my_app._weights import load; load('big').session()"


def data_of(entry):
    (path,) = entry.glob("*.data")
    return path


def private(name):
    __import__(f"my_app._weights.{name}")
    return sys.modules[f"my_app._weights.{name}"]


def test_a_warm_cache_is_private_and_is_not_written_again(site, cache, entries):
    site.load("big").session()
    before = snapshot(cache)
    site.load("big").session(options=onnxruntime.SessionOptions())
    assert snapshot(cache) == before
    assert stat.S_IMODE(entries()[0].parent.stat().st_mode) == 0o700


def test_the_key_covers_what_shapes_the_result_and_nothing_else(site, entries, monkeypatch):
    model = site.load("big")

    def count(*entry, **attributes):
        options = onnxruntime.SessionOptions()
        if entry:
            options.add_session_config_entry(*entry)
        for name, value in attributes.items():
            setattr(options, name, value)
        model.session("prepared", options)
        return len(entries())

    assert count() == count(intra_op_num_threads=1, enable_cpu_mem_arena=False) == 1
    assert count(graph_optimization_level=onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC) == 2
    assert count("optimization.enable_gelu_approximation", "1") == 3
    monkeypatch.setattr(private("_ort.machine"), "cpu_features", lambda: ["another"])
    assert count() == 4
    before = entries()
    monkeypatch.setattr(onnxruntime, "get_build_info", lambda: "another build")
    assert count() == 4  # The same install with a new onnxruntime: one entry replaces another.
    assert entries() != before


def test_workers_that_start_together_prepare_once(site, entries, tmp_path):
    code = """
        import pathlib, sys, time
        from my_app._weights import load
        from my_app._weights._ort import prepared
        import onnxruntime
        save = prepared.Preparation._save
        prepared.Preparation._save = lambda *a: (print("saving"), time.sleep(0.5), save(*a))[2]
        pathlib.Path(sys.argv[1], sys.argv[2] + ".ready").touch()
        while len(list(pathlib.Path(sys.argv[1]).glob("*.ready"))) < 4:
            time.sleep(0.01)
        load("big").session("prepared")
    """
    with ThreadPoolExecutor(4) as pool:
        outputs = pool.map(lambda number: site.python(code, tmp_path, number).stdout, range(4))
    assert "".join(outputs) == "saving\n"
    assert len(entries()) == 1


def test_a_kill_midway_leaves_nothing_that_is_used(site, entries, expected):
    code = "import os; os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
    site.python(code + SESSION, ok=False)
    assert {path.suffix for path in entries()} == {".partial", ".lock"}
    assert models.run(site.load("big").session("prepared")) == expected
    assert [path.suffix for path in entries()] == [""]


@pytest.mark.parametrize("limit", [100, 200_000, 500_000])
def test_a_disk_that_fills_midway_leaves_nothing_and_auto_carries_on(limit, site, entries):
    code = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))\n"
    assert 'runs in mode="mapped"' in site.python(code + SESSION).stderr
    assert entries() == []


@pytest.mark.parametrize(
    "harm",
    [
        lambda entry: os.truncate(data_of(entry), 5000),
        lambda entry: data_of(entry).unlink(),
        lambda entry: (entry / "entry.json").write_text("[1"),
        lambda entry: (entry / "model.onnx").write_bytes(
            bytes((entry / "model.onnx").stat().st_size)
        ),
        shutil.rmtree,
    ],
    ids=["short", "missing", "record", "graph", "gone"],
)
def test_a_broken_entry_is_rebuilt(harm, site, entries, expected):
    model = site.load("big")
    model.session()
    harm(entries()[0])
    assert models.run(model.session("prepared")) == expected
    model.verify()


def test_verify_finds_and_removes_a_damaged_entry(site, entries, expected):
    loader = site.loader()
    model = loader.load("big")
    model.session()
    with data_of(entries()[0]).open("r+b") as file:
        file.write(b"flip")
    with pytest.raises(loader.WeightsError, match=r"cache .* is damaged"):
        model.verify()
    assert entries() == []
    assert models.run(model.session()) == expected


def test_a_damaged_install_never_reaches_the_cache(site, entries):
    with (site.folder / "big/big.onnx.data").open("r+b") as file:
        file.write(b"flip")
    loader = site.loader()
    with pytest.raises(loader.WeightsError, match=r"big\.onnx\.data is damaged"):
        loader.load("big").session()
    assert entries() == []


def test_an_entry_goes_when_its_last_user_moves_on(site, site_at, entries, expected, tmp_path):
    app = App.standard(tmp_path / "upgrade")
    models.save(models.mlp(257, 129, 300, seed=9), app.root / "models/big.onnx")
    upgrade = app.wheel()
    other = site_at(shutil.copytree(site.path, tmp_path / "other"))
    running = site.load("big").session()
    other.load("big").session()
    (old,) = entries()

    unpack(upgrade, site.path)
    site.load("big").session()
    both = snapshot(old.parent)
    for venv in (other, site, other, site):
        venv.load("big").session()
    assert len(entries()) == 2
    assert snapshot(old.parent) == both

    unpack(upgrade, other.path)
    other.load("big").session()
    assert len(entries()) == 1
    assert old not in entries()
    assert models.run(running) == expected


def test_an_entry_that_nobody_has_used_for_a_month_goes(site, entries):
    site.load("big").session()
    (old,) = entries()
    for marker in old.glob("users/*"):
        os.utime(marker, (time.time() - 31 * 86400,) * 2)
    site.load("heavy").session()
    assert len(entries()) == 1
    assert not old.exists()


@pytest.mark.parametrize("lack", ["folder", "trust", "disk", "memory", "version"])
def test_auto_falls_back_and_says_why_once(lack, site, cache, monkeypatch, caplog, entries):
    loader = site.loader()
    if lack == "folder":
        cache.write_text("a file is in the way")
    elif lack == "trust":
        (cache / "prepared").mkdir(parents=True)
        (cache / "prepared").chmod(0o777)
    elif lack == "disk":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    elif lack == "memory":
        monkeypatch.setattr(private("_ort.machine"), "available_memory", lambda: 1000)
    else:
        monkeypatch.setattr(onnxruntime, "__version__", "1.20.1")
    why = {"folder": "cannot be written", "trust": "Another user", "version": "1.21"}.get(
        lack, lack
    )
    for _ in range(2):
        options = loader.load("big").session().get_session_options()
        assert options.get_session_config_entry("session.disable_prepacking") == "1"
    assert [why in message for message in caplog.messages] == [True]
    with pytest.raises(loader.WeightsError, match=why):
        loader.load("big").session("prepared")
    assert entries() == []


def test_a_model_that_onnxruntime_cannot_load_back_is_not_prepared_at_every_start(
    site, monkeypatch
):
    model, attempts = site.load("big"), []
    with monkeypatch.context() as patch:
        patch.setattr(private("_ort.prepared"), "realign", lambda *_: attempts.append(1) or b"junk")
        assert models.run(model.session()) == models.run(model.session())
    assert attempts == [1]
    assert "refused" in site.command("info", "big")
    model.session("prepared")
    assert "prepared for" in site.command("info", "big")


def test_a_cache_made_at_image_build_time_works_read_only(site, cache):
    assert "big: prepared" in site.command("prepare", "big")
    # Permissions do not bind root, so this refuses writes the way a read-only mount does.
    code = """
        import errno, os, sys
        def guard(event, arguments):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if writes or event in ("os.mkdir", "os.utime", "os.rename", "os.remove"):
                raise OSError(errno.EROFS, "Read-only file system")
        sys.addaudithook(guard)
        os.uname = lambda real=os.uname(): os.uname_result((real[0], "container", *real[2:]))
        from my_app._weights import load
        load("big").session("prepared")
        load("big").verify()
    """
    before = snapshot(cache)
    site.python(code)
    assert snapshot(cache) == before


def test_the_command_prepares_shows_verifies_and_clears(site, entries):
    assert "small: not externalized" in site.command("prepare", "big", "small")
    assert str(entries()[0]) in site.command("info")
    assert "big: ok" in site.command("verify")
    assert "big: cache entries removed: 1" in site.command("clear")
    assert entries() == []
    assert "Did you mean 'big'" in site.command("prepare", "bog", ok=False)

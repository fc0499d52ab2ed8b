import os
import shutil
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy
import onnxruntime
import pytest

from hatch_weights.runtime._shared.lock import locked
from tests.support import models, needs
from tests.support.apps import App, snapshot, unpack

pytestmark = pytest.mark.prepares
SESSION = "from my_app._weights import load; load('big').session()"


def data_of(entry):
    (path,) = entry.glob("*/*.data")
    return path


def test_a_warm_cache_is_private_and_is_not_written_again(site, cache, entries):
    site.load("big").session()
    before = snapshot(cache)
    site.load("big").session(options=onnxruntime.SessionOptions())
    assert snapshot(cache) == before
    assert sys.platform == "win32" or stat.S_IMODE(entries()[0].parent.stat().st_mode) == 0o700


@pytest.mark.fast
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
    monkeypatch.setattr(site.private("_key"), "cpu_features", lambda: ["another"])
    assert count() == 4
    features = numpy._core._multiarray_umath.__cpu_features__
    monkeypatch.setitem(features, "Another", True)
    assert count() == 5
    before = entries()
    monkeypatch.setattr(onnxruntime, "get_build_info", lambda: "another build")
    assert count() == 5  # The same install with a new onnxruntime: one entry replaces another.
    assert entries() != before
    assert count("optimization.minimal_build_optimizations", "apply") == 6


def test_workers_that_start_together_prepare_once(site, entries, tmp_path):
    code = """
        import pathlib, sys, time
        from my_app._weights import load
        from my_app._weights._prepare.steps import EntryBuilder
        import onnxruntime
        build = EntryBuilder.build
        EntryBuilder.build = lambda *a: (print("saving"), time.sleep(0.5), build(*a))[2]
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


@needs.rlimits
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
        lambda entry: next(entry.glob("*/big.onnx")).write_bytes(
            bytes(next(entry.glob("*/big.onnx")).stat().st_size)
        ),
        lambda entry: (entry / "hatch-weights-entry").unlink(),
        shutil.rmtree,
    ],
    ids=["short", "missing", "record", "graph", "marker", "gone"],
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
    if sys.platform == "win32":  # There the installed data cannot be replaced under a session.
        running = None

    shutil.rmtree(site.path)
    unpack(upgrade, site.path)
    site.load("big").session()
    both = snapshot(old.parent)
    for venv in (other, site, other, site):
        venv.load("big").session()
    assert len(entries()) == 2
    assert snapshot(old.parent) == both

    unpack(upgrade, other.path)
    other.load("big").session()
    assert old not in entries()
    assert running is None or models.run(running) == expected


@pytest.mark.fast
def test_an_entry_that_nobody_has_used_for_a_month_goes(site, entries):
    site.load("big").session()
    (old,) = entries()
    for marker in old.glob("users/*"):
        os.utime(marker, (time.time() - 31 * 86400,) * 2)
    site.load("heavy").session()
    assert len(entries()) == 1
    assert not old.exists()


@pytest.mark.parametrize(
    "lack", ["folder", pytest.param("trust", marks=needs.modes), "disk", "memory", "version"]
)
@pytest.mark.fast
def test_auto_falls_back_and_says_why_once(lack, site, cache, monkeypatch, caplog, entries):
    loader = site.loader()
    if lack == "folder":
        cache.write_text("a file is in the way")
    elif lack == "trust":
        (cache / "prepared-2").mkdir(parents=True)
        (cache / "prepared-2").chmod(0o777)
    elif lack == "disk":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    elif lack == "memory":
        monkeypatch.setattr(site.private("_shared.memory"), "available_memory", lambda: 1000)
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

    def junk(_):
        attempts.append(1)
        return b"junk"

    with monkeypatch.context() as patch:
        patch.setattr(site.private("_prepare.packing").Batches, "whole_graph", junk)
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
        from my_app._weights import load
        sys.modules["my_app._weights._key"].host_name = lambda: "container"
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


def age(folder, days):
    for path in (folder, *folder.rglob("*")):
        os.utime(path, (time.time() - days * 86400,) * 2)


def test_the_cache_removes_only_what_it_made(site, cache):
    names = ["a.tsv", "v1.0/a.txt", f"{'a' * 32}/a.txt", f"{'b' * 32}.{'c' * 8}.partial/a.txt"]
    areas = ["", "prepared/", "prepared-2/", "copies/"]
    theirs = [models.save(b"mine", cache / f"{area}{name}") for area in areas for name in names]
    age(cache, 40)
    site.load("big").session("prepared")
    assert "removed: 1" in site.command("clear", "--all")
    assert all(path.exists() for path in theirs)


def test_clear_all_reaches_models_that_are_gone(install, cache, entries):
    install({"old.onnx": models.mlp(64, 64)}).load("old").session("prepared")
    earlier_release = models.save(b"{}", cache / "prepared" / ("a" * 32) / "entry.json")
    site = install({"new.onnx": models.mlp(64, 32)})
    assert "removed: 0" in site.command("clear")
    assert "removed: 2" in site.command("clear", "--all")
    assert entries() == []
    assert not earlier_release.exists()


def test_a_folder_outlasts_pruning_and_clearing_while_its_process_lives(site, cache, expected):
    folder = site.load("big").folder()
    age(cache, 40)
    site.python(SESSION.replace("big", "heavy"))
    assert "is in use" in site.command("clear", "big", ok=False)
    assert models.run(folder / "big.onnx") == expected
    assert not list(cache.rglob("*.partial"))


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows cannot remove a mapped file")
def test_clear_says_when_a_session_holds_its_entry(site, entries, expected):
    session = site.load("big").session("prepared")
    assert "is in use" in site.command("clear", "big", ok=False)
    assert models.run(session) == expected
    del session
    assert "removed: 1" in site.command("clear", "big")
    assert entries() == []


@needs.modes
@pytest.mark.parametrize("folder", [".", "prepared-2"])
@pytest.mark.parametrize("members", [[], ["someone"]])
def test_a_cache_that_a_shared_group_can_write_is_not_trusted(
    members, folder, site, cache, monkeypatch, caplog
):
    import grp
    import pwd

    (cache / "prepared-2").mkdir(mode=0o700, parents=True)
    (cache / folder).chmod(0o770)
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_name="me"))
    monkeypatch.setattr(grp, "getgrgid", lambda _: SimpleNamespace(gr_name="me", gr_mem=members))
    site.load("big").session()
    assert ("Another user can write" in caplog.text) == bool(members)


MISHAPS = {
    "a wrong initializer": """
        options = onnxruntime.SessionOptions()
        wrong = onnxruntime.OrtValue.ortvalue_from_numpy(numpy.ones((257, 129), "d"))
        options.add_initializer("w0", wrong)
    """,
    "a global thread pool": """
        getattr(onnxruntime, "set_global_thread_pool_sizes", max)(1, 1)
        sys.frozen = True
    """,
    "a cache that is deleted": """
        runner = sys.modules["my_app._weights._prepare.runner"].Runner
        real = runner.open
        def delete_and_open(*arguments, **more):
            shutil.rmtree(os.environ["HATCH_WEIGHTS_CACHE_DIR"], ignore_errors=True)
            return real(*arguments, **more)
        runner.open = delete_and_open
    """,
    **{
        f"{spare} descriptors": f"""
        import logging, resource, subprocess
        resource.setrlimit(resource.RLIMIT_NOFILE, (os.dup(0) + {spare},) * 2)
        """
        for spare in ([2, 3, 4, 6] if sys.platform != "win32" else [])
    },
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_one_callers_trouble_is_not_remembered(mishap, site):
    code = f"""
        import contextlib, os, shutil, sys, numpy, onnxruntime
        from my_app._weights import load
        model, options = load("big"), None
        {MISHAPS[mishap]}
        with contextlib.suppress(Exception):
            model.session(options=options)
    """
    site.python(code)
    assert site.python(SESSION).stderr == ""


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows refuses a file being removed")
def test_a_lock_file_that_is_being_removed_is_tried_again(tmp_path, monkeypatch):
    refusals, real = [PermissionError(), PermissionError()], os.open

    def refusing(*arguments):
        if refusals:
            raise refusals.pop()
        return real(*arguments)

    monkeypatch.setattr(os, "open", refusing)
    with locked(tmp_path / "a.lock"):
        assert not refusals

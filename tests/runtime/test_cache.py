import os
import shutil
import signal
import stat
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy
import onnxruntime
import pytest

from hatch_weights.runtime._shared.lock import locked
from tests.support import graphs, models, needs
from tests.support.apps import App, snapshot, unpack

pytestmark = pytest.mark.prepares
SESSION = "from my_app._weights import load; load('big').session()"


# Has a process do something when it starts the child that prepares.
ON_PREPARING = """
import os, shutil, signal, sys, time
def on_preparing(action):
    actions = [action]
    def hook(event, about):  # On Windows, importing onnxruntime starts another program.
        if event == "subprocess.Popen" and sys.executable in str(about[1]) and actions:
            actions.pop()()
    sys.addaudithook(hook)
"""


def data_of(entry):
    (path,) = entry.rglob("*.data")
    return path


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 0x40
    path.write_bytes(content)


def area_of(site):
    """The folder in which this app's entries will be, made by the loader itself."""
    site.command("prepare", "big")
    (entry,) = site.cached()
    site.command("clear", "--all")
    return entry.parent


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
    features = numpy._core._multiarray_umath.__cpu_features__
    monkeypatch.setitem(features, "Another", True)
    assert count() == 3
    before = entries()
    monkeypatch.setattr(onnxruntime, "get_build_info", lambda: "another build")
    assert count() == 1  # The same install with a new onnxruntime: one entry replaces the others.
    assert entries()[0] not in before
    assert count("optimization.minimal_build_optimizations", "apply") == 2


@pytest.mark.fast
def test_an_entry_that_depends_on_the_cpu_lives_beside_those_of_other_cpus(install, monkeypatch):
    site = install({"m.onnx": graphs.convolution(), "n.onnx": models.mlp(64, 64)})
    said = site.command("prepare")
    assert "m: prepared for one kind of CPU only" in said
    assert "n: prepared for every" in said
    first = site.cached()
    monkeypatch.setitem(numpy._core._multiarray_umath.__cpu_features__, "Another", True)
    for name in "mn":
        site.load(name).session("prepared")
    assert first.keys() < site.cached().keys()
    assert sorted(entry["portable"] for entry in site.cached().values()) == [False, False, True]
    assert site.command("info").count("one kind of CPU only") == 2


@pytest.mark.windows
def test_workers_that_start_together_prepare_once(site, entries, tmp_path):
    code = """
        import pathlib, onnxruntime
        from my_app._weights import load
        on_preparing(lambda: (print("saving"), time.sleep(0.5)))
        pathlib.Path(sys.argv[1], sys.argv[2] + ".ready").touch()
        while len(list(pathlib.Path(sys.argv[1]).glob("*.ready"))) < 4:
            time.sleep(0.01)
        load("big").session("prepared")
    """
    code = ON_PREPARING + textwrap.dedent(code)
    with ThreadPoolExecutor(4) as pool:
        outputs = pool.map(lambda number: site.python(code, tmp_path, number).stdout, range(4))
    assert "".join(outputs) == "saving\n"
    assert len(entries()) == 1


@pytest.mark.windows
def test_a_kill_midway_leaves_nothing_that_is_used(site, entries, expected, cache_size):
    code = "import os; os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
    site.python(code + SESSION, ok=False)
    assert entries() == []
    assert models.run(site.load("big").session("prepared")) == expected
    (entry,) = site.cached().values()
    assert cache_size() < entry["size"] + 10_000


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "sys.exit(1)"])
def test_after_two_workers_were_killed_while_preparing_the_next_one_starts(ending, site, cache):
    """gunicorn has a worker that times out exit, and kills it if that fails."""
    worker = f"{ON_PREPARING}on_preparing(lambda: {ending})\n{SESSION}"
    for _ in range(2):
        site.python(worker, ok=False)
        site.python(SESSION.replace("big", "heavy"))  # Pruning must not forget the attempts.
        site.command("clear", "heavy")
    said = site.python(worker).stderr
    assert 'runs in mode="mapped"' in said
    assert "_weights prepare" in said
    age(cache, 1)
    assert site.python(SESSION).stderr == ""


@needs.fork
def test_a_process_waits_for_a_slow_preparer_but_not_for_a_suspended_one(site):
    def start(name, action):
        code = f"{ON_PREPARING}on_preparing(lambda: (print(flush=True), {action}))\n{SESSION}"
        command = [sys.executable, "-c", code.replace("big", name)]
        process = subprocess.Popen(command, cwd=site.path, stdout=subprocess.PIPE)
        process.stdout.readline()
        return process

    with (
        start("heavy", "time.sleep(14)"),
        start("big", f"os.kill(os.getpid(), {signal.SIGSTOP.value})") as suspended,
        ThreadPoolExecutor() as pool,
    ):
        try:
            patient, other = pool.map(site.python, [SESSION.replace("big", "heavy"), SESSION])
        finally:
            suspended.kill()
    assert patient.stderr == ""
    assert "suspended" in other.stderr


@needs.rlimits
@pytest.mark.parametrize("limit", [100, 200_000, 500_000])
def test_a_disk_that_fills_midway_leaves_nothing_and_auto_carries_on(limit, site, cache_size):
    code = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))\n"
    assert 'runs in mode="mapped"' in site.python(code + SESSION).stderr
    assert cache_size() == 0


HARMS = {
    "short": lambda entry: os.truncate(data_of(entry), 5000),
    "missing": lambda entry: data_of(entry).unlink(),
    "cut record": lambda entry: next(entry.glob("*.json")).write_text("[1"),
    "flipped record": lambda entry: flip(next(entry.glob("*.json")), -200),
    "flipped graph": lambda entry: flip(
        graph := next(entry.rglob("big.onnx")),
        graph.read_bytes().index(models.floats(129).tobytes()) + 2,
    ),
    "empty files": lambda entry: [
        p.unlink() for p in entry.iterdir() if p.is_file() and not p.stat().st_size
    ],
    "gone": shutil.rmtree,
}


@pytest.mark.windows
@pytest.mark.onnxruntime
@pytest.mark.parametrize("harm", HARMS)
def test_a_broken_entry_is_rebuilt(harm, site, entries, expected):
    model = site.load("big")
    model.session()
    HARMS[harm](entries()[0])
    assert models.run(model.session("prepared")) == expected
    model.verify()


def test_a_damaged_graph_is_never_given_in_a_folder(site, entries, expected):
    site.command("path", "big")
    HARMS["flipped graph"](entries()[0])
    assert models.run(site.load("big").folder() / "big.onnx") == expected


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


@pytest.mark.parametrize("command", ["verify", "clear"])
def test_the_commands_see_an_entry_that_is_cut_short(command, site, entries, cache_size):
    site.command("prepare", "big")
    HARMS["short"](entries()[0])
    site.command(command, "big", ok=command == "clear")
    assert cache_size() == 0


def test_a_damaged_install_never_reaches_the_cache(site, cache_size):
    with (site.folder / "big/big.onnx.data").open("r+b") as file:
        file.write(b"flip")
    loader = site.loader()
    with pytest.raises(loader.WeightsError, match=r"big\.onnx\.data is damaged"):
        loader.load("big").session()
    assert cache_size() == 0


@pytest.mark.windows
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
    assert not old.exists()
    assert running is None or models.run(running) == expected


@pytest.mark.fast
def test_an_entry_that_nobody_has_used_for_a_month_goes(site, entries):
    site.load("big").session()
    (old,) = entries()
    age(old, 29)
    site.load("outline").session()
    assert old.exists()
    site.command("clear", "outline")
    age(old, 31)
    site.load("heavy").session()
    assert len(entries()) == 1
    assert not old.exists()


@pytest.mark.parametrize(
    "lack", ["folder", pytest.param("trust", marks=needs.modes), "disk", "version"]
)
@pytest.mark.fast
def test_auto_falls_back_and_says_why_once(lack, site, cache, monkeypatch, caplog, entries):
    loader = site.loader()
    if lack == "folder":
        cache.write_text("a file is in the way")
    elif lack == "trust":
        area_of(site).chmod(0o777)
    elif lack == "disk":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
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


@needs.modes
@pytest.mark.parametrize("is_filled", [True, False])
def test_a_cache_that_another_user_made_is_not_trusted(is_filled, site, monkeypatch):
    area = area_of(site)
    if is_filled:
        site.command("prepare", "big")
    if os.geteuid() == 0:  # What belongs to root is trusted by all.
        os.chown(area, 12345, 12345)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    loader = site.loader()
    with pytest.raises(loader.WeightsError, match="Another user can write"):
        loader.load("big").session("prepared")


def test_a_model_is_prepared_although_uv_links_it_into_another_venv_meanwhile(site, tmp_path):
    code = """
        from my_app._weights import load
        on_preparing(lambda: os.link(load("big").files["big.onnx.data"], sys.argv[1]))
        load("big").session("prepared")
    """
    site.python(ON_PREPARING + textwrap.dedent(code), tmp_path / "link")
    assert (tmp_path / "link").stat().st_nlink == 2
    assert len(site.cached()) == 1


def test_a_model_that_cannot_be_prepared_is_not_tried_at_every_start(install, cache):
    proto = models.mlp(64, 64)
    proto.opset_import.add(domain="absent", version=1)
    proto.graph.node.append(models.node("Unknown", ["y"], ["z"], domain="absent"))
    site = install({"big.onnx": proto})
    code = f"{ON_PREPARING}on_preparing(lambda: print('tried'))\n{SESSION}"

    def tries(code):
        return site.python(code, ok=False).stdout == "tried\n"

    assert [tries(code), tries(code)] == [True, False]
    assert "refused" in site.command("info")
    assert tries(code.replace("session()", "session('prepared')"))
    age(cache, 2)
    assert [tries(code), tries(code)] == [True, False]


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
        os.environ["COMPUTERNAME"] = "container"
        if sys.platform != "win32":
            system = os.uname()
            os.uname = lambda: os.uname_result([system[0], "container", *system[2:]])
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
    theirs = [models.save(b"mine", top / name) for top in (cache, area_of(site)) for name in names]
    age(cache, 40)
    site.load("big").session("prepared")
    assert "removed: 1" in site.command("clear", "--all")
    assert all(path.exists() for path in theirs)


def test_clear_all_reaches_models_that_are_gone(install, cache_size):
    install({"old.onnx": models.mlp(64, 64)}).load("old").session("prepared")
    site = install({"new.onnx": models.mlp(64, 32)})
    assert "removed: 0" in site.command("clear")
    assert "removed: 1" in site.command("clear", "--all")
    assert cache_size() == 0


@pytest.mark.windows
def test_a_folder_outlasts_pruning_and_clearing_while_its_process_lives(site, cache, expected):
    folder = site.load("big").folder()
    age(cache, 40)
    site.python(SESSION.replace("big", "heavy"))
    assert "is in use" in site.command("clear", "big", ok=False)
    assert models.run(folder / "big.onnx") == expected
    assert not list(cache.rglob("*.partial"))


@pytest.mark.windows
@pytest.mark.skipif(sys.platform != "win32", reason="only Windows cannot remove a mapped file")
def test_clear_says_when_a_session_holds_its_entry(site, entries, expected):
    session = site.load("big").session("prepared")
    assert "is in use" in site.command("clear", "big", ok=False)
    assert models.run(session) == expected
    del session
    assert "removed: 1" in site.command("clear", "big")
    assert entries() == []


@needs.modes
@pytest.mark.parametrize("folder", [".", ".."])
@pytest.mark.parametrize("members", [[], ["someone"]])
def test_a_cache_that_a_shared_group_can_write_is_not_trusted(
    members, folder, site, cache, monkeypatch, caplog
):
    import grp
    import pwd

    (area_of(site) / folder).chmod(0o770)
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
        cache = os.environ["HATCH_WEIGHTS_CACHE_DIR"]
        def delete(event, arguments):
            if event == "open" and str(arguments[0]).endswith(".data"):
                shutil.rmtree(cache, ignore_errors=True)
        sys.addaudithook(delete)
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


@pytest.mark.windows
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

"""Preparing happens in a child process where it can, and its failure costs only a fallback."""

import os
import time
from pathlib import Path

import pytest

from tests.support import models, needs

pytestmark = pytest.mark.prepares
SESSION = "from my_app._weights import load; print(load('heavy').session().get_inputs()[0].name)"
WHO_SAVES = """
    import sys, onnxruntime
    start = onnxruntime.InferenceSession.__init__
    def spy(self, model, options=None, *rest):
        if options and options.optimized_model_filepath and int(options.graph_optimization_level):
            print("saved here")
        start(self, model, options, *rest)
    onnxruntime.InferenceSession.__init__ = spy
    {setup}
    from my_app._weights import load
    load("big").session("prepared")
"""


CGROUP_V2 = {
    "/proc/self/cgroup": "0::/pod/app\n",
    "/sys/fs/cgroup/pod/app/memory.max": "max\n",
    "/sys/fs/cgroup/pod/app/memory.current": "1\n",
    "/sys/fs/cgroup/pod/memory.max": f"{4000 << 20}\n",
    "/sys/fs/cgroup/pod/memory.current": f"{3990 << 20}\n",
    "/sys/fs/cgroup/pod/memory.stat": "anon 700\nactive_file 50\ninactive_file 150\n",
}
MOSTLY_FILES = {**CGROUP_V2, "/sys/fs/cgroup/pod/memory.stat": f"inactive_file {3000 << 20}\n"}
STALLING = {**MOSTLY_FILES, "/sys/fs/cgroup/pod/memory.high": f"{1000 << 20}\n"}
CGROUP_V1_IN_A_CONTAINER = {
    "/proc/self/cgroup": "5:cpu,cpuacct:/x\n4:memory:/docker/unseen\n",
    "/sys/fs/cgroup/memory/memory.limit_in_bytes": f"{500 << 20}\n",
    "/sys/fs/cgroup/memory/memory.usage_in_bytes": f"{495 << 20}\n",
    "/sys/fs/cgroup/memory/memory.stat": "total_inactive_file 25\n",
}


def with_memory(mebibytes, more_files=()):
    """A line of code after which Linux seems to report this much available memory."""
    files = {"/proc/meminfo": f"MemAvailable: {mebibytes << 10} kB\n", **dict(more_files)}
    return (
        f"import pathlib; files = {files}; read = pathlib.Path.read_bytes; pathlib.Path.read_bytes"
        " = lambda path: files[str(path)].encode() if str(path) in files else read(path)"
    )


def in_the_child(site, code):
    """Run code at the start of the preparing process."""
    guard = "import os, sys\nif os.environ.get('HATCH_WEIGHTS_PREPARING'):\n    "
    (site.path / "sitecustomize.py").write_text(guard + code)


@pytest.mark.windows
def test_the_child_does_the_work_and_never_imports_the_app(site):
    (site.path / "my_app/__init__.py").write_text("open('imports', 'a').write('x')")
    assert site.python(WHO_SAVES.format(setup=""), cwd=site.path).output == ""
    assert (site.path / "imports").read_text() == "x"


@pytest.mark.parametrize(
    "setup",
    [
        "sys.frozen = True",
        "sys.executable = ''",
        "sys.executable = sys.argv[0] = 'uwsgi'",
        "sys.executable = 'absent/python'",
        "onnxruntime.get_build_info = lambda: 'not what a child would import'",
    ],
)
def test_without_a_fitting_child_it_happens_in_process(setup, site):
    assert site.python(WHO_SAVES.format(setup=setup)).output == "saved here\n"


@needs.signals
def test_a_python_that_cannot_serve_is_named_and_done_without(site, tmp_path):
    """In an embedded interpreter, sys.executable is whichever python3 is on the PATH."""
    other = models.save(b"#!/bin/sh\necho I am Python 2.7 >&2\nexit 1\n", tmp_path / "python3")
    other.chmod(0o755)
    done = site.python(WHO_SAVES.format(setup=f"sys.executable = {str(other)!r}"))
    assert done.stdout == "saved here\n"
    assert "I am Python 2.7" in done.stderr


def test_a_native_thread_under_gevent_can_make_the_first_session(site):
    pytest.importorskip("gevent")
    code = """
        from gevent import get_hub, monkey
        monkey.patch_all()
        from my_app._weights import load
        get_hub().threadpool.apply(load("big").session, ["prepared"])
    """
    assert site.python(code).output == ""


@needs.proc
def test_in_process_preparing_begins_only_with_ample_memory(site, entries):
    code = f"import sys; sys.frozen = True; {with_memory(40)}; {SESSION}"
    said = site.python(code).stderr
    assert 'runs in mode="mapped"' in said
    assert "Preparing needs" in said
    assert entries() == []
    assert site.python(code.replace("heavy", "big")).output == "x\n"


@needs.proc
@pytest.mark.parametrize(
    ("files", "has_room"),
    [
        (CGROUP_V2, False),
        (MOSTLY_FILES, True),
        (STALLING, False),
        (CGROUP_V1_IN_A_CONTAINER, False),
    ],
)
def test_the_tightest_memory_limit_counts(files, has_room, site):
    said = site.python(f"{with_memory(8000, files)}; {SESSION}").stderr
    assert ("Preparing needs" not in said) == has_room


@needs.proc
@pytest.mark.parametrize("save", [models.save, models.save_external], ids=["inline", "external"])
def test_no_process_holds_the_whole_model(save, site, tmp_path):
    """The child is stopped where 256 MiB of weights take half as much memory."""
    path = save(models.mlp(*[2048] * 17), tmp_path / "volume/m.onnx")
    code = f"""
        import sys, tracemalloc, onnxruntime
        from my_app._weights import open_model
        {with_memory(160)}
        tracemalloc.start()
        open_model(sys.argv[1]).session("prepared")
        print(tracemalloc.get_traced_memory()[1] >> 20)
    """
    assert int(site.python(code, path).stdout) < 16


@needs.proc
@pytest.mark.skipif(models.ORT_VERSION < (1, 24), reason="older versions hold another copy")
def test_the_child_holds_rewritten_weights_only_once(site, tmp_path):
    """These 180 MiB of kernels are all reordered, and there is no room for two copies."""
    values = ["x", *(f"v{i}" for i in range(19)), "y"]
    nodes = [models.node("Conv", [values[i], f"w{i}"], [values[i + 1]]) for i in range(20)]
    kernels = [models.tensor(f"w{i}", models.floats(512, 512, 3, 3, seed=i)) for i in range(20)]
    proto = models.model(nodes, kernels, x=(1, 512, 41, 41))
    code = f"""
        import sys
        from my_app._weights import open_model, status
        {with_memory(330)}
        session = open_model(sys.argv[1]).session()
        print(status()[0].mode)
    """
    path = models.save_external(proto, tmp_path / "volume/m.onnx")
    assert site.python(code, path).output == "prepared\n"


@pytest.mark.windows
def test_every_reply_of_the_child_arrives_however_soon_it_is_read(install, monkeypatch, caplog):
    graphs = {f"m/{seed}.onnx": models.mlp(16, 16, seed=seed) for seed in range(40)}
    model = install(graphs).load("m")
    monkeypatch.setattr(time, "sleep", lambda _: None)
    assert models.run(model.session("prepared", graph="39.onnx"))
    assert not caplog.text


@needs.signals
@pytest.mark.parametrize("signal", [9, 11])
def test_a_crash_in_the_child_costs_a_fallback_and_is_not_remembered(signal, site, entries):
    in_the_child(
        site,
        "import onnxruntime; "
        f"onnxruntime.InferenceSession = lambda *_: os.kill(os.getpid(), {signal})",
    )
    done = site.python(SESSION)
    assert done.stdout == "x\n"
    assert f"signal {signal}" in done.stderr
    assert entries() == []


@needs.signals
def test_a_child_that_dies_between_requests_sends_no_sigpipe(site):
    in_the_child(
        site,
        "import types; lines = [sys.stdin.buffer.readline, lambda: os.kill(os.getpid(), 9)]\n"
        "    buffer = types.SimpleNamespace(readline=lambda: lines.pop(0)())\n"
        "    sys.stdin = types.SimpleNamespace(buffer=buffer)",
    )
    done = site.python(f"import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL); {SESSION}")
    assert done.stdout == "x\n"
    assert "signal 9" in done.stderr


@pytest.mark.parametrize(
    "hang",
    [
        "import time; time.sleep(600)",
        "import time, onnxruntime; onnxruntime.InferenceSession = lambda *_: time.sleep(600)",
    ],
    ids=["at its start", "on a request"],
)
def test_a_child_that_never_answers_is_given_up(hang, site):
    in_the_child(site, hang)
    fast_clock = "import time; real = time.monotonic; time.monotonic = lambda: 60 * real()"
    done = site.python(f"{fast_clock}; {SESSION}")
    assert done.stdout == "x\n"
    assert "did not answer" in done.stderr


@needs.proc
def test_the_child_is_stopped_while_the_app_cannot_look(site):
    """A stopped app stands in for one whose other threads hold the interpreter's lock."""
    in_the_child(
        site,
        "import onnxruntime, signal, subprocess, time\n"
        "    def grow(*_):\n"
        "        app, ballast = os.getppid(), []\n"
        "        wake = f'cat; kill -CONT {app}'\n"
        "        waker = subprocess.Popen(wake, shell=True, stdin=subprocess.PIPE)\n"
        "        os.kill(app, signal.SIGSTOP)\n"
        "        while len(ballast) < 400:\n"
        "            ballast.append(b'x' * 2**20), time.sleep(0.005)\n"
        "        os._exit(1)\n"
        "    onnxruntime.InferenceSession = grow",
    )
    code = f"""
        {with_memory(160)}
        {SESSION}
    """
    assert "Preparing needs" in site.python(code).stderr


@needs.proc
def test_the_child_is_stopped_by_what_it_uses(site):
    def start(room):
        code = f"""
            {with_memory(room)}
            {SESSION}
        """
        return site.python(code).stderr

    in_the_child(site, "open(__file__ + '.log', 'a').write('x'); ballast = b'x' * (400 << 20)")
    assert "Preparing needs" in start(400)
    assert "Preparing needs" in start(400)
    assert (site.path / "sitecustomize.py.log").read_text() == "x"  # The second start knew.
    assert start(2000) == ""


@needs.proc
def test_a_killed_app_leaves_no_preparing_child_and_no_lock(site):
    """Not even in a worker that it forked meanwhile, which lives on."""
    in_the_child(
        site,
        "import onnxruntime, time\n"
        "    def hang(*_):\n"
        "        os.rename(__file__, f'{os.getpid()}.pid')\n"
        "        time.sleep(600)\n"
        "    onnxruntime.InferenceSession = hang",
    )
    code = """
        import glob, os, threading, time
        from my_app._weights import load
        threading.Thread(target=load("big").session).start()
        while not glob.glob("*.pid"):
            time.sleep(0.01)
        if not (worker := os.fork()):
            os.close(1), os.close(2), time.sleep(100)
        print(worker, flush=True)
        os._exit(0)
    """
    worker = int(site.python(code, cwd=site.path).stdout)
    try:
        assert models.run(site.load("big").session("prepared"))
    finally:
        os.kill(worker, 9)
    status = Path("/proc", next(site.path.glob("*.pid")).stem, "status")
    assert not status.exists() or "zombie" in status.read_text()


@needs.fork
@pytest.mark.parametrize("delay", [0, 0.02, 0.15, 0.4])
def test_a_fork_during_another_threads_first_session_does_not_hang(delay, site):
    code = f"""
        import os, signal, threading, time
        from my_app._weights import load
        thread = threading.Thread(target=load("big").session)
        thread.start()
        time.sleep({delay})
        if not (child := os.fork()):
            signal.alarm(120)
            load("big").session("prepared")
            os._exit(0)
        thread.join()
        print(os.waitpid(child, 0)[1])
    """
    assert site.python(code).stdout == "0\n"


def test_a_graph_that_cannot_be_prepared_does_not_hold_back_the_others(install, caplog):
    good, bad = models.mlp(64, 64), models.mlp(64, 32)
    bad.graph.node.append(models.node("Unknown", ["y"], ["z"], domain="local"))
    # A word in its name is one that onnxruntime also has in its errors about files.
    model = install({"m/good.onnx": good, "m/stream.onnx": bad}).load("m")
    assert models.run(model.session("prepared", graph="good.onnx"))
    folder = model.folder()
    assert "stream.onnx is left unprepared" in caplog.text
    assert models.meaning(folder / "stream.onnx") == models.meaning(model.files["stream.onnx"])

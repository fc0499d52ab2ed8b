"""Preparing happens in a child process where it can, and its failure costs only a fallback."""

import sys

import onnxruntime
import pytest

from hatch_weights.runtime import _child as child
from hatch_weights.runtime import _probe as probe
from hatch_weights.runtime._options import Options
from hatch_weights.runtime._prepare.runner import Runner
from hatch_weights.runtime._source import Source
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


def in_the_child(site, code):
    """Run code at the start of the preparing process."""
    guard = "import os, sys\nif os.environ.get('HATCH_WEIGHTS_PREPARING'):\n    "
    (site.path / "sitecustomize.py").write_text(guard + code)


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


@pytest.mark.fast
def test_in_process_preparing_begins_only_with_ample_memory(site, monkeypatch, entries):
    loader = site.loader()
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(site.private("_shared.memory"), "available_memory", lambda: 40 << 20)
    with pytest.raises(loader.WeightsError, match=r"Preparing needs .* of memory"):
        loader.load("heavy").session("prepared")
    assert entries() == []
    assert models.run(loader.load("big").session("prepared"))


@needs.proc
@pytest.mark.parametrize("save", [models.save, models.save_external], ids=["inline", "external"])
def test_no_process_holds_the_whole_model(save, site, tmp_path):
    """The child is stopped where 256 MiB of weights take half as much memory."""
    path = save(models.mlp(*[2048] * 17), tmp_path / "volume/m.onnx")
    code = """
        import sys, tracemalloc, onnxruntime
        from my_app._weights import open_model
        sys.modules["my_app._weights._shared.memory"].available_memory = lambda: 160 << 20
        tracemalloc.start()
        open_model(sys.argv[1]).session("prepared")
        print(tracemalloc.get_traced_memory()[1] >> 20)
    """
    assert int(site.python(code, path).stdout) < 16


@pytest.mark.parametrize(
    ("widths", "mebibytes"),
    [([2048] * 5, [32, 32]), ([4096, 4096, 1024, 4096, 1024, 4096], [64, 64])],
)
def test_a_batch_has_32_mib_or_as_much_as_the_largest_weight(
    widths, mebibytes, site, tmp_path, monkeypatch
):
    loader = site.loader()
    batches, sizes = site.private("_prepare.packing").Batches, []
    graph = batches.graph

    def spy(self, batch):
        sizes.append(self.size_of(batch.present) >> 20)
        return graph(self, batch)

    monkeypatch.setattr(batches, "graph", spy)
    path = models.save_external(models.mlp(*widths), tmp_path / "volume/m.onnx")
    loader.open_model(path).session("prepared")
    assert sizes == mebibytes


@needs.proc
@pytest.mark.skipif(models.ORT_VERSION < (1, 24), reason="older versions hold another copy")
def test_the_child_holds_rewritten_weights_only_once(site, tmp_path):
    """These 180 MiB of kernels are all reordered, and there is no room for two copies."""
    values = ["x", *(f"v{i}" for i in range(19)), "y"]
    nodes = [models.node("Conv", [values[i], f"w{i}"], [values[i + 1]]) for i in range(20)]
    kernels = [models.tensor(f"w{i}", models.floats(512, 512, 3, 3, seed=i)) for i in range(20)]
    proto = models.model(nodes, kernels, x=(1, 512, 41, 41))
    code = """
        import sys
        from my_app._weights import open_model, status
        sys.modules["my_app._weights._shared.memory"].available_memory = lambda: 330 << 20
        session = open_model(sys.argv[1]).session()
        print(status()[0].mode)
    """
    path = models.save_external(proto, tmp_path / "volume/m.onnx")
    assert site.python(code, path).output == "prepared\n"


def test_every_reply_of_the_child_arrives_however_soon_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(child, "POLL", 0)
    runner, source = Runner(Options(onnxruntime), tmp_path), Source(probe.with_dimensions(), {})
    try:
        assert {runner.open(source, 0).interface["inputs"][0][0] for _ in range(500)} == {"x"}
        assert list(tmp_path.glob("*/500.reply"))
    finally:
        runner.stop()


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
    code = f"""
        import signal, sys, my_app._weights
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        child = sys.modules["my_app._weights._prepare.runner"]._Child
        ask = child.ask
        def ask_and_kill(self, *arguments):
            reply = ask(self, *arguments)
            self._process.kill(), self._process.wait()
            return reply
        child.ask = ask_and_kill
        {SESSION}
    """
    done = site.python(code)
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
    code = f"""
        import sys, my_app._weights
        runner = sys.modules["my_app._weights._prepare.runner"]
        assert runner.PATIENCE < 120
        runner.PATIENCE = 1
        {SESSION}
    """
    done = site.python(code)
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
        import sys, my_app._weights
        sys.modules["my_app._weights._shared.memory"].available_memory = lambda: 160 << 20
        {SESSION}
    """
    assert "Preparing needs" in site.python(code).stderr


@needs.proc
def test_the_child_is_stopped_by_what_it_uses(site):
    def start(room):
        code = f"""
            import sys, my_app._weights
            sys.modules["my_app._weights._shared.memory"].available_memory = lambda: {room} << 20
            {SESSION}
        """
        return site.python(code).stderr

    in_the_child(site, "open(__file__ + '.log', 'a').write('x'); ballast = b'x' * (400 << 20)")
    assert "Preparing needs" in start(400)
    assert "Preparing needs" in start(400)
    assert (site.path / "sitecustomize.py.log").read_text() == "x"  # The second start knew.
    assert start(2000) == ""


@needs.fork
@pytest.mark.parametrize("delay", [0, 0.01, 0.05, 0.15, 0.3, 0.5])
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

"""Preparing happens in a child process where it can, and its failure costs only a fallback."""

import onnxruntime
import pytest

from hatch_weights.runtime._ort import probe
from hatch_weights.runtime._ort.options import Options
from hatch_weights.runtime._ort.prepare import child
from hatch_weights.runtime._ort.prepare.runner import Runner
from hatch_weights.runtime._ort.source import Source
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
    model = install({"m/good.onnx": good, "m/bad.onnx": bad}).load("m")
    assert models.run(model.session("prepared", graph="good.onnx"))
    folder = model.folder()
    assert "bad.onnx is left unprepared" in caplog.text
    assert models.meaning(folder / "bad.onnx") == models.meaning(model.files["bad.onnx"])

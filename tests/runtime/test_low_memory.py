"""`memory="low"` gives activations back after each run, and changes no answer."""

import numpy as np
import onnxruntime
import pytest

from tests.support import models, needs

pytestmark = pytest.mark.fast
# A batch of 4,096 makes activations of 64 MiB each, and a small output.
WIDE = models.mlp(16, 4096, 8)
RUN = """
    import os, sys, numpy, onnxruntime
    from my_app._weights import open_model, share
    from my_app._weights._shared.memory import private_memory
    path, x = sys.argv[1], numpy.ones((4096, 16), "f")
    def bound():
        binding = session.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_ortvalue_output("y", y)
        session.run_with_iobinding(binding)
    y = onnxruntime.OrtValue.ortvalue_from_numpy(numpy.empty((4096, 8), "f"))
    def report(name, run=lambda: session.run(None, {"x": x})):
        before = private_memory(os.getpid())
        outputs = [run() for _ in range(3)]
        print(name, private_memory(os.getpid()) - before >> 20)

    session = open_model(path).session(memory="low")
    report("low")
    report("low-bound", bound)
    report("low-with-run-options", lambda: session.run(None, {"x": x}, onnxruntime.RunOptions()))
    session = onnxruntime.InferenceSession(path)
    report("stock")
    with share(memory="low"):
        session = onnxruntime.InferenceSession(open(path, "rb").read())
    report("shared")
    session.set_providers(["CPUExecutionProvider"])
    report("shared-reopened")
"""


@needs.proc
def test_activations_are_given_back(site, tmp_path):
    lines = site.python(RUN, models.save(WIDE, tmp_path / "m.onnx")).stdout.splitlines()
    kept = {name: int(mib) for name, mib in map(str.split, lines)}
    assert kept.pop("stock") >= 64
    assert len(kept) == 5
    assert max(kept.values()) < 16, kept


@needs.proc
@pytest.mark.parametrize("is_bound", [False, True])
def test_large_outputs_stay_whole_and_are_given_back_when_dropped(is_bound, site, tmp_path):
    code = f"""
        import os, sys, numpy
        from my_app._weights import open_model
        from my_app._weights._shared.memory import private_memory
        session, x = open_model(sys.argv[1]).session(memory="low"), numpy.ones((4096, 16), "f")
        def run():
            if not {is_bound}:
                return session.run(None, {{"x": x}})[0]
            binding = session.io_binding()
            binding.bind_cpu_input("x", x), binding.bind_output("y")
            session.run_with_iobinding(binding)
            return binding.get_outputs()[0]
        before, first, second = private_memory(os.getpid()), run(), run()
        values = [each.numpy() if {is_bound} else each for each in (first, second)]
        assert values[0].flags.writeable and values[0].any() and numpy.array_equal(*values)
        del values, first, second
        print(private_memory(os.getpid()) - before >> 20)
        array = run().numpy() if {is_bound} else run()
        del array  # It has outlived its binding, so only a later run can give it back.
        open_model(sys.argv[1]).session(memory="low").run(None, {{"x": x[:1]}})
        print(private_memory(os.getpid()) - before >> 20)
        kept_until_exit = run()
    """
    done = site.python(code, models.save(models.mlp(16, 4096), tmp_path / "m.onnx"))
    assert [int(mib) < 24 for mib in done.output.split()] == [True, True]


@pytest.mark.parametrize("mode", ["auto", "plain"])
@pytest.mark.parametrize("has_arena", [True, False])
def test_the_answers_and_the_callers_options_stay(mode, has_arena, loader, capfd):
    model, options = loader.load("big"), onnxruntime.SessionOptions()
    options.enable_cpu_mem_arena = has_arena
    session = model.session(mode, options, memory="low")
    assert models.run(session) == models.run(session) == models.run(model.session(mode))
    assert isinstance(session, onnxruntime.InferenceSession)
    assert not session.get_session_options().enable_mem_pattern
    assert options.enable_mem_pattern
    assert "onnxruntime" not in capfd.readouterr().err


@pytest.mark.prepares
def test_the_memory_pattern_is_off_unless_the_caller_brings_options(loader):
    """From the second run on, it would hold one more block as large as all the activations."""
    model = loader.load("big")
    for mode in ("prepared", "mapped"):
        assert not model.session(mode).get_session_options().enable_mem_pattern
        assert (
            model.session(mode, onnxruntime.SessionOptions())
            .get_session_options()
            .enable_mem_pattern
        )


def test_a_librarys_own_subclass_and_run_options_keep_working(loader, tmp_path):
    class Counting(onnxruntime.InferenceSession):
        def run(self, *arguments):
            return len(super().run(*arguments))

    with loader.share(memory="low"):
        session = Counting(models.save(WIDE, tmp_path / "m.onnx"))
    feed, cancelled = {"x": np.ones((1, 16), "f")}, onnxruntime.RunOptions()
    assert (type(session).__name__, session.run(None, feed)) == ("Counting", 1)
    assert not session.get_session_options().enable_mem_pattern
    cancelled.terminate = True
    with pytest.raises(Exception, match="terminate flag"):
        session.run(None, feed, cancelled)


def test_an_unknown_value_names_the_known_ones(loader):
    for call in (loader.share, loader.load("small").session):
        with pytest.raises(loader.WeightsError, match="Use one of default, low"):
            call(memory="small")

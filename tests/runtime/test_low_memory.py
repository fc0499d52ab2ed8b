"""`memory="low"` gives activations back after each run, and changes no answer."""

import gc
import pickle
import threading
import weakref

import numpy as np
import onnxruntime
import pytest

from tests.support import models, needs
from tests.support.graphs import PRIVATE_MEMORY

pytestmark = [pytest.mark.fast, pytest.mark.onnxruntime]
# A batch of 4,096 makes activations of 64 MiB each, and a small output.
WIDE = models.mlp(16, 4096, 8)
RUN = (
    f"    {PRIVATE_MEMORY}"
    + """
    import sys, threading, numpy, onnxruntime
    from my_app._weights import open_model, share
    path, x = sys.argv[1], numpy.ones((4096, 16), "f")
    def bound():
        binding = session.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_ortvalue_output("y", y)
        session.run_with_iobinding(binding)
    y = onnxruntime.OrtValue.ortvalue_from_numpy(numpy.empty((4096, 8), "f"))
    def report(name, run=lambda: session.run(None, {"x": x})):
        before = private_memory()
        outputs = [run() for _ in range(3)]
        print(name, private_memory() - before >> 20)

    session = open_model(path).session(memory="low")
    report("low")
    report("low-bound", bound)
    def waited():
        done = threading.Event()
        session.run_async(None, {"x": x}, lambda *_: done.set(), None)
        done.wait()
        for thread in threading.enumerate()[1:]:
            thread.daemon or thread.join()
    report("low-with-run-options", lambda: session.run(None, {"x": x}, onnxruntime.RunOptions()))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session = open_model(path).session(options=options, memory="low")
    report("low-async", waited)
    class Library(onnxruntime.InferenceSession):
        def __call__(self):
            return super().run(None, {"x": x})
    with share(memory="low"):
        report("subclass", Library(path))
    session = onnxruntime.InferenceSession(path)
    report("stock")
    with share(memory="low"):
        session = onnxruntime.InferenceSession(open(path, "rb").read())
    report("shared")
    session.set_providers(["CPUExecutionProvider"])
    report("shared-reopened")
"""
)


@needs.proc
def test_activations_are_given_back(site, tmp_path):
    lines = site.python(RUN, models.save(WIDE, tmp_path / "m.onnx")).stdout.splitlines()
    kept = {name: int(mib) for name, mib in map(str.split, lines)}
    assert kept.pop("stock") >= 64
    assert len(kept) == 7
    assert max(kept.values()) < 16, kept


@needs.proc
@pytest.mark.parametrize("is_bound", [False, True])
def test_large_outputs_stay_whole_and_are_given_back_when_dropped(is_bound, site, tmp_path):
    code = f"""
        import sys, numpy
        from my_app._weights import open_model
        {PRIVATE_MEMORY}
        session, x = open_model(sys.argv[1]).session(memory="low"), numpy.ones((4096, 16), "f")
        def run():
            if not {is_bound}:
                return session.run(None, {{"x": x}})[0]
            binding = session.io_binding()
            binding.bind_cpu_input("x", x), binding.bind_output("y")
            session.run_with_iobinding(binding)
            return binding.get_outputs()[0]
        before, first, second = private_memory(), run(), run()
        values = [each.numpy() if {is_bound} else each for each in (first, second)]
        assert values[0].flags.writeable and values[0].any() and numpy.array_equal(*values)
        del values, first, second
        print(private_memory() - before >> 20)
        array = run().numpy() if {is_bound} else run()
        del array  # It has outlived its binding, so only a later run can give it back.
        open_model(sys.argv[1]).session(memory="low").run(None, {{"x": x[:1]}})
        print(private_memory() - before >> 20)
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
    assert (type(session), session.run(None, feed)) == (Counting, 1)
    assert not session.get_session_options().enable_mem_pattern
    cancelled.terminate = True
    with pytest.raises(Exception, match="terminate flag"):
        session.run(None, feed, cancelled)


class Picky(onnxruntime.InferenceSession):
    """Cannot be subclassed or hashed, answers only once it is set up, and pickles as its path."""

    __hash__ = None

    def __init_subclass__(cls):
        raise TypeError

    def __init__(self, path):
        super().__init__(path)
        self.path = path

    def __reduce__(self):
        return type(self), (self.path,)

    def get_inputs(self):
        return self.path and super().get_inputs()

    def get_providers(self):
        return self.path and super().get_providers()


def test_any_subclass_opens_pickles_and_is_freed_at_once(loader, tmp_path):
    path = models.save(WIDE, tmp_path / "m.onnx")
    with loader.share(memory="low"):
        session = pickle.loads(pickle.dumps(Picky(path)))
    assert (type(session), models.run(session)) == (Picky, models.run(path))
    reference = weakref.ref(session)
    gc.disable()
    try:
        del session
        assert reference() is None
    finally:
        gc.enable()


class KeepsItsAttributes(onnxruntime.InferenceSession):
    """Pickles its path, and every attribute that is not onnxruntime's."""

    onnxruntimes_own = ()

    def __getstate__(self):
        kept = {key: value for key, value in vars(self).items() if key not in self.onnxruntimes_own}
        return kept, self._model_path

    def __setstate__(self, state):
        vars(self).update(state[0])
        self.__init__(state[1])


def test_a_subclass_may_pickle_the_attributes_that_it_does_not_know(loader, tmp_path):
    path = models.save(WIDE, tmp_path / "m.onnx")
    KeepsItsAttributes.onnxruntimes_own = set(vars(onnxruntime.InferenceSession(path)))
    with loader.share(memory="low"):
        pickled = pickle.dumps(KeepsItsAttributes(path))
    assert models.run(pickle.loads(pickled)) == models.run(path)


def test_run_async_gives_the_callback_its_answers(loader, tmp_path):
    options, done, results = onnxruntime.SessionOptions(), threading.Event(), []
    options.intra_op_num_threads = 2
    model = loader.open_model(models.save(WIDE, tmp_path / "m.onnx"))
    session = model.session(options=options, memory="low")

    def callback(outputs, given, error):
        results.extend([[outputs[0].tobytes()], given, error])
        done.set()

    feed = {"x": models.floats(3, 16)}
    session.run_async(None, feed, callback=callback, user_data="mine")
    assert done.wait(60)
    assert results == [models.run(session), "mine", ""]


@needs.fork
def test_a_forked_worker_leaves_its_parents_session_alone(site, tmp_path):
    """That session's threads are missing in the worker, so even a cancelled run would hang."""
    code = """
        import os, signal, sys, numpy, onnxruntime
        from my_app._weights import share
        share(memory="low")
        options, feed = onnxruntime.SessionOptions(), {"x": numpy.ones((2048, 16), "f")}
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
        options.inter_op_num_threads = 2
        parents = onnxruntime.InferenceSession(sys.argv[1], options)
        large = parents.run(None, feed)
        if not (worker := os.fork()):
            signal.alarm(60)
            del large
            onnxruntime.InferenceSession(sys.argv[1]).run(None, feed)
            os._exit(0)
        print(os.waitpid(worker, 0)[1])
    """
    assert site.python(code, models.save(models.mlp(16, 4096), tmp_path / "m.onnx")).stdout == "0\n"


@needs.proc
def test_tiny_steps_do_not_walk_the_apps_heap(site, tmp_path):
    code = """
        import ctypes, sys, numpy
        from my_app._weights import open_model
        class Counting(ctypes.CDLL):
            def malloc_trim(self, pad):
                trims.append(pad)
        trims, ctypes.CDLL = [], Counting
        sessions = [open_model(sys.argv[1]).session(memory="low") for _ in "ab"]
        for session in sessions * 500:
            session.run(None, {"x": numpy.ones((1, 16), "f")})
        print(len(trims))
    """
    assert 0 < int(site.python(code, models.save(WIDE, tmp_path / "m.onnx")).stdout) < 20


def test_an_unknown_value_names_the_known_ones(loader):
    for call in (loader.share, loader.load("small").session):
        with pytest.raises(loader.WeightsError, match="Use one of default, low"):
            call(memory="small")

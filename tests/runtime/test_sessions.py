import shutil
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from tests.support import cases, models, needs
from tests.support.apps import BUILD_PYTHON, App, call, unpack

pytestmark = pytest.mark.onnxruntime
CUDA = "CUDAExecutionProvider"
MODES = ["auto", "plain", "mapped", pytest.param("prepared", marks=pytest.mark.prepares)]


def entry(session, key):
    try:
        return session.get_session_config_entry(key)
    except AttributeError:
        return entry(session.get_session_options(), key)
    except RuntimeError:
        return None


def is_close(outputs, expected):
    return np.allclose(*(np.frombuffer(o[0], np.float32) for o in (outputs, expected)), atol=1e-4)


@pytest.mark.cpu
@pytest.mark.windows
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_runs_the_model(mode, site, expected, entries, can_prepare):
    """`big` begins with the 257x129 MatMul that crashes from onnxruntime's own saved file."""
    is_mapped = mode == "mapped" or (mode == "auto" and not can_prepare)
    for _ in range(2):
        session = site.load("big").session(mode)
        assert (
            is_close(models.run(session), expected)
            if is_mapped
            else models.run(session) == expected
        )
    assert entry(session, "session.use_device_allocator_for_initializers") == "1"
    assert (entry(session, "session.disable_prepacking") == "1") == is_mapped
    assert len(entries()) == (mode != "plain" and not is_mapped)


@pytest.mark.prepares
def test_awkward_models_give_identical_outputs_when_prepared(tmp_path, site_at, caplog):
    app = App.bare(tmp_path / "project")
    sources = {
        n: models.save(make()[0], app.root / f"{n}.onnx") for n, make in cases.RUNNABLE.items()
    }
    listed = "".join(f"  {name}: {name}.onnx\n" for name in sources)
    app.write("models.yaml", "policy: {threshold: 0, min-tensor-size: 0}\nmodels:\n" + listed)
    loader = site_at(unpack(app.wheel(), tmp_path / "site")).loader()
    for name, source in sources.items():
        assert models.run(loader.load(name).session()) == models.run(source), name
    # 1.21 and 1.22 cannot save a model that has an If.
    is_old = models.ORT_VERSION < (1, 23)
    assert [text for text in caplog.messages if not (is_old and "Subgraph" in text)] == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.cpu
@pytest.mark.parametrize("mode", MODES[1:])
def test_weights_are_private_only_in_plain_mode(mode, site):
    code = """
        import sys, numpy, onnxruntime
        from my_app._weights import load
        def private():
            return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) / 1024
        sessions = [load("small").session()]
        for _ in range(2):
            before = private()
            sessions.append(load("heavy").session(sys.argv[1]))
            sessions[-1].run(None, {"x": numpy.ones((1, 1024), "f")})
            print(private() - before)
    """
    first, second = map(float, site.python(code, mode).stdout.split())
    # What qemu keeps for code that runs for the first time counts as the process's own memory.
    is_emulated = sys.executable != BUILD_PYTHON
    weights = 24
    for added in [second] if is_emulated else [first, second]:
        assert added > 0.8 * weights if mode == "plain" else added < weights / 3, added


@pytest.mark.prepares
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.cpu
def test_small_prepacked_weights_are_aligned_and_mapped(site, entries):
    session = site.load("big").session("prepared")
    places = models.places(next(entries()[0].rglob("big.onnx")))
    (place,) = (each for each in places.values() if "prepacked_0" in each)
    assert int(place["prepacked_0"].split("|")[1].split(";")[0]) % 64 == 0
    assert place["location"] in Path("/proc/self/maps").read_text()
    assert models.run(session)


@pytest.mark.prepares
def test_an_initializer_that_the_caller_adds_replaces_the_prepared_one(site, project, expected):
    options = onnxruntime.SessionOptions()
    other = onnxruntime.OrtValue.ortvalue_from_numpy(models.floats(257, 129, seed=99))
    options.add_initializer("w0", other)
    wanted = models.run(onnxruntime.InferenceSession(project.root / "models/big.onnx", options))
    assert models.run(site.load("big").session("prepared", options)) == wanted != expected
    assert models.run(site.load("big").session("prepared")) == expected


@pytest.mark.parametrize("name", ["first", "second"])
def test_an_added_initializer_does_not_replace_the_equal_one_merged_with_it(name, install):
    nodes = [
        models.node("Add", ["x", "first"], ["a"]),
        models.node("Sin", ["a"], ["b"]),
        models.node("Add", ["b", "second"], ["c"]),
        models.node("MatMul", ["c", "w"], ["y"]),
    ]
    twins = [models.tensor(each, [2], np.float32) for each in ("first", "second")]
    weight = models.tensor("w", models.floats(64, 64))
    model = install({"m.onnx": models.model(nodes, [*twins, weight], x=(3, 64))}).load("m")
    options = onnxruntime.SessionOptions()
    three = onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([3]))
    options.add_initializer(name, three)
    wanted = models.run(onnxruntime.InferenceSession(model.path, options))
    assert is_close(models.run(model.session(options=options)), wanted)


def test_auto_is_plain_for_small_inline_models(site, entries):
    assert entry(site.load("small").session(), "session.disable_prepacking") is None
    assert entries() == []


@pytest.mark.prepares
@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("is_listed", [False, True], ids=["not installed", "cannot start"])
def test_providers_that_will_not_run_do_not_count(is_listed, site, entries, expected, monkeypatch):
    available = onnxruntime.get_available_providers()
    if is_listed:
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, *available])
    for providers in ([CUDA, ("CPUExecutionProvider", {})], available):
        assert models.run(site.load("big").session(providers=providers)) == expected
        assert len(entries()) == 1
        site.command("clear", "--all")


def test_a_provider_that_runs_gets_the_installed_model(site, entries, expected, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA])
    monkeypatch.setattr(onnxruntime.InferenceSession, "get_providers", lambda _: [CUDA])
    loader = site.loader()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert models.run(loader.load("big").session(providers=[CUDA])) == expected
        with pytest.raises(loader.WeightsError, match="only with CPUExecutionProvider"):
            loader.load("big").session("prepared", providers=[CUDA])
    assert loader.load("big").folder() == site.folder / "big"
    assert entries() == []


@pytest.mark.parametrize("mode", MODES)
def test_the_callers_options_are_honoured_and_left_as_they_were(mode, site, expected, capfd):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 3, False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("batch", 3)
    session = site.load("big").session(mode, options)
    used = session.get_session_options()
    assert (used.intra_op_num_threads, used.enable_cpu_mem_arena) == (3, False)
    assert entry(used, "session.intra_op.allow_spinning") == "0"
    assert session.get_inputs()[0].shape == [3, 257]
    assert is_close(models.run(session), expected)

    assert options.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    assert options.optimized_model_filepath == ""
    assert entry(options, "session.disable_prepacking") is None
    assert entry(options, "session.use_device_allocator_for_initializers") is None
    assert site.load("big").session(mode).get_inputs()[0].shape == ["batch", 257]
    assert "[W:" not in capfd.readouterr().err


def test_options_that_replace_a_weight_bypass_the_cache(site, entries, expected):
    zeros = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros((129, 300), np.float32))
    options = onnxruntime.SessionOptions()
    options.add_external_initializers(["w1"], [zeros])
    output = np.frombuffer(models.run(site.load("big").session(options=options))[0], np.float32)
    assert np.allclose(output[:300], np.tanh(models.floats(300)), atol=1e-5)
    assert entries() == []
    assert entry(options, "session.disable_prepacking") == "0"


@pytest.mark.parametrize("opener", ["auto", "mapped", "plain", "share"])
def test_data_files_that_the_caller_gives_in_memory_are_used(opener, site, expected):
    if not hasattr(onnxruntime.SessionOptions, "add_external_initializers_from_files_in_memory"):
        pytest.skip("this onnxruntime takes no files in memory")
    loader = site.loader()
    model = loader.load("big")
    doubled = (np.frombuffer(model.view("big.onnx.data"), np.float32) * 2).tobytes()

    def options():
        made = onnxruntime.SessionOptions()
        made.add_external_initializers_from_files_in_memory(
            ["big.onnx.data"], [doubled], [len(doubled)]
        )
        return made

    wanted = models.run(onnxruntime.InferenceSession(model.path, options()))
    with loader.share():
        session = (
            onnxruntime.InferenceSession(model.path, options())
            if opener == "share"
            else model.session(opener, options())
        )
    assert is_close(models.run(session), wanted)
    assert not is_close(wanted, expected)


def test_provider_options_reach_onnxruntime(site, expected, capsys):
    model, providers = site.load("big"), ["CPUExecutionProvider"]
    assert is_close(models.run(model.session(providers=providers, provider_options=[{}])), expected)
    model.session("plain", providers=providers, provider_options=[{}, {}])
    assert "same length" in capsys.readouterr().out  # onnxruntime objects, and then does without.


def test_a_session_that_is_initialized_again_has_the_new_model(site, foreign):
    session = site.load("big").session()
    session.__init__(foreign)
    session.set_providers(["CPUExecutionProvider"])
    assert models.run(session) == models.run(foreign)


def test_custom_operators_work_in_every_mode(tmp_path, site_at, entries, can_prepare):
    extensions = pytest.importorskip("onnxruntime_extensions")
    proto = models.mlp(257, 129)
    proto.opset_import.add(domain="ai.onnx.contrib", version=1)
    proto.graph.node.append(models.node("NegPos", ["y"], ["neg", "pos"], domain="ai.onnx.contrib"))
    proto.graph.output.append(models.info("pos"))
    app = App.standard(tmp_path / "project")
    source = models.save(proto, app.root / "models/big.onnx")
    model = site_at(unpack(app.wheel(), tmp_path / "site")).load("big")
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(extensions.get_library_path())
    expected = models.run(onnxruntime.InferenceSession(source, options))
    for mode in ("mapped", "auto", "auto", "plain"):
        assert is_close(models.run(model.session(mode, options))[1:], expected[1:])
    assert len(entries()) == can_prepare
    assert models.run(onnxruntime.InferenceSession(source, options)) == expected


def test_a_custom_operator_wins_over_a_function_of_its_name(install):
    extensions = pytest.importorskip("onnxruntime_extensions")
    domain, proto = "ai.onnx.contrib", models.mlp(257, 129)
    body = [models.node("Identity", ["a"], [name]) for name in "bc"]
    proto.functions.append(models.function("NegPos", ["a"], ["b", "c"], body))
    proto.functions[0].domain = domain
    proto.opset_import.add(domain=domain, version=1)
    proto.graph.node.append(models.node("NegPos", ["y"], ["neg", "pos"], domain=domain))
    proto.graph.output[0].name = "pos"
    model = install({"m.onnx": proto}).load("m")
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(extensions.get_library_path())
    answers = []
    for given in (onnxruntime.SessionOptions(), options, None):
        answers.append(models.run(onnxruntime.InferenceSession(proto.SerializeToString(), given)))
        for mode in ("auto", "mapped", "plain"):
            assert is_close(models.run(model.session(mode, given)), answers[-1])
    assert not is_close(answers[0], answers[1])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the C locale and raw names")
@pytest.mark.parametrize("folder", ["modèles", "mod\udce8les"], ids=["UTF-8", "Latin-1"])
def test_any_name_works_in_the_c_locale(folder, install, can_prepare, tmp_path):
    site = install({"声.onnx": models.mlp(64, 64)}, to=folder)
    code = f"""
        from my_app._weights import load, names
        model = load(names()[0])
        for mode in ["mapped", "plain", *["prepared"] * {can_prepare}]:
            assert model.session(mode).get_inputs()[0].name == "x"
        print(model.tensors["w0"].shape)
    """
    locale = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    cache = {"HATCH_WEIGHTS_CACHE_DIR": tmp_path / f"{folder}-cache"}
    assert site.python(code, env={**locale, **cache}).output == "(64, 64)\n"


def test_threads_can_share_a_model_and_options(site, expected):
    model, options = site.load("big"), onnxruntime.SessionOptions()
    with ThreadPoolExecutor(6) as pool:
        sessions = list(
            pool.map(lambda mode: model.session(mode, options), ["auto", "mapped", "plain"] * 4)
        )
    assert all(is_close(models.run(session), expected) for session in sessions)


@pytest.mark.windows
@pytest.mark.parametrize("method", ["spawn", pytest.param("fork", marks=needs.fork)])
def test_workers_make_their_own_sessions(method, site, tmp_path):
    script = tmp_path / "site/main.py"
    script.write_text(
        "import multiprocessing, sys, numpy\n"
        "from my_app._weights import load\n"
        "def work(model):\n"
        "    return model.session().run(None, {'x': numpy.ones((1, 257), 'f')})[0].tobytes()\n"
        "if __name__ == '__main__':\n"
        "    model = load('big')\n"
        "    own = work(model)\n"
        "    with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:\n"
        "        print(pool.map(work, [model] * 4) == [own] * 4)\n"
    )
    assert call(sys.executable, script, method).stdout == "True\n"


@needs.symlinks
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", ["side by side", "scattered"])
def test_installed_files_may_be_symlinks(layout, mode, site, expected, tmp_path):
    for number, path in enumerate(list((site.folder / "big").iterdir())):
        name = f"store/{path.name}" if layout == "side by side" else f"store/{number}/blob"
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(shutil.move(path, tmp_path / name))
    model = site.load("big")
    assert is_close(models.run(model.session(mode)), expected)
    if layout == "side by side":
        assert models.run(model.path) == expected

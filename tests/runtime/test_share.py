"""Under `share()`, a library's sessions share their weights, and the library cannot tell."""

import dataclasses
import gc
import json
import os
import shutil
import warnings

import onnxruntime
import pytest
from onnxruntime import InferenceSession

from tests.support import graphs, models
from tests.support.apps import snapshot

pytestmark = [pytest.mark.fast, pytest.mark.prepares, pytest.mark.onnxruntime]
CPU = "CPUExecutionProvider"
Level = onnxruntime.GraphOptimizationLevel


@pytest.fixture(autouse=True)
def no_earlier_sessions():
    gc.collect()


def modes(loader):
    return [row.mode for row in loader.status()]


def visible(session):
    """What a library can learn from a session."""
    metadata, options = session.get_modelmeta(), session.get_session_options()
    values = [*session.get_inputs(), *session.get_outputs()]
    return {
        "outputs": models.run(session),
        "values": [(value.name, value.type, value.shape) for value in values],
        "path": (session._model_path, session._model_bytes),
        "metadata": (metadata.producer_name, metadata.graph_name, metadata.custom_metadata_map),
        "providers": (session.get_providers(), session.get_provider_options()),
        "options": (
            options.intra_op_num_threads,
            options.graph_optimization_level,
            options.enable_cpu_mem_arena,
        ),
    }


def options_with(**attributes):
    options = onnxruntime.SessionOptions()
    for name, value in attributes.items():
        setattr(options, name, value)
    return options


CALLS = {
    "a Path": lambda path: InferenceSession(path),
    "a relative str": lambda path: InferenceSession(path.name, None, [CPU], [{}]),
    "keywords": lambda path: InferenceSession(path_or_bytes=str(path), providers=[(CPU, {})]),
    "a subclass": lambda path: type("Own", (InferenceSession,), {})(path),
    "options": lambda path: InferenceSession(
        path, options_with(intra_op_num_threads=1, enable_cpu_mem_arena=False)
    ),
    "no optimization": lambda path: InferenceSession(
        path, options_with(graph_optimization_level=Level.ORT_DISABLE_ALL)
    ),
}


@pytest.mark.windows
def test_a_library_cannot_tell(loader, foreign, monkeypatch):
    proto = models.read(foreign)
    proto.producer_name = "an exporter"
    proto.metadata_props.add(key="characters", value="abc")
    models.save(proto, foreign)
    monkeypatch.chdir(foreign.parent)
    for name, call in CALLS.items():
        expected = visible(call(foreign))
        with loader.share():
            session = call(foreign)
        assert visible(session) == expected, name
        session.set_providers([CPU])
        assert visible(session) == expected, name
        assert [(row.path, row.mode) for row in loader.status()] == [(foreign, "prepared")], name


def test_sharing_ends_with_the_last_block(loader, foreign):
    stock = InferenceSession.__init__
    with loader.share():
        with loader.share():
            sessions = [InferenceSession(foreign)]
        sessions.append(InferenceSession(foreign))
    sessions.append(InferenceSession(foreign))
    assert InferenceSession.__init__ is stock
    assert modes(loader) == ["prepared"] * 2


def test_two_packages_may_each_call_it(site, foreign, entries):
    shutil.copytree(site.path / "my_app", site.path / "other_app")
    code = """
        import sys, onnxruntime
        from my_app import _weights as ours
        from other_app import _weights as theirs
        ours.share(), theirs.share(memory="low"), ours.share()
        sessions = onnxruntime.InferenceSession(sys.argv[1]), theirs.load("big").session()
        assert ours.status() == theirs.status()
        print([row.mode for row in ours.status()])
    """
    assert site.python(code, foreign).output == "['prepared', 'prepared']\n"
    assert len(entries()) == 2


@pytest.mark.parametrize(
    "case", ["bytes", "under 8 MiB", "save the model", "cannot be written", "on the CPU alone"]
)
def test_what_cannot_be_served_opens_as_stock(case, loader, foreign, cache, monkeypatch, entries):
    source, options, providers, saved = foreign, None, None, foreign.with_name("saved.onnx")
    if case == "bytes":
        source, case = foreign.read_bytes(), "path of a file"
    elif case == "under 8 MiB":
        models.save(models.mlp(1024, 1024), foreign)
    elif case == "save the model":
        options = options_with(optimized_model_filepath=str(saved), log_severity_level=4)
    elif case == "cannot be written":
        cache.write_text("a file is in the way")
    else:
        providers = ["CUDAExecutionProvider"]
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
        monkeypatch.setattr(InferenceSession, "get_providers", lambda _: providers)
    with loader.share(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        session = InferenceSession(source, options, providers)
    ((_, mode, reason, shared),) = loader.status()
    assert (mode, shared, entries()) == ("plain", 0, [])
    assert case in reason
    assert models.run(session) == models.run(foreign)
    assert saved.exists() == (options is not None)


def test_a_librarys_keywords_are_honoured(loader, foreign):
    nodes = [models.node("Neg", ["w"], ["folded"]), models.node("MatMul", ["x", "folded"], ["y"])]
    weights = [models.tensor("w", models.floats(1536, 1536))]
    models.save(graphs.assemble(nodes, weights, 1536), foreign)
    keywords = {"disabled_optimizers": ["ConstantFolding"]}
    wanted = graphs.behaviour(InferenceSession(foreign, **keywords))[1]
    with loader.share():
        sessions = (
            InferenceSession(foreign, **keywords),
            InferenceSession(foreign, enable_fallback=0),
        )
    assert graphs.behaviour(sessions[0])[1].tobytes() == wanted.tobytes()
    assert modes(loader) == ["plain", "prepared"]


def test_a_data_folder_in_the_options_is_honoured(loader, tmp_path):
    path = models.save_external(models.mlp(64, 64), tmp_path / "a/m.onnx")
    other = models.save_external(models.mlp(64, 64, seed=5), tmp_path / "b/m.onnx")
    options = onnxruntime.SessionOptions()
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(other.parent))
    wanted = models.run(InferenceSession(path, options))
    with loader.share():
        assert models.run(InferenceSession(path, options)) == wanted


@pytest.mark.parametrize("policy", ["threshold: 0", ""], ids=["external", "inline"])
def test_prepare_serves_the_apps_own_models_and_a_start_hashes_no_weights(
    policy, install, tmp_path, cache, hashed
):
    files, layers = {"m/m.onnx": models.mlp(1536, 1536), "m/words.txt": b"a"}, []
    for _ in range(2):
        site = install(files, policy=policy)
        shutil.rmtree(cache, ignore_errors=True)
        site.command("prepare")
        layers.append(snapshot(cache))
    assert layers[0] == layers[1]
    os.rename(site.path, tmp_path / "builder")
    shutil.copytree(tmp_path / "builder", site.path)  # An image keeps only the modification times.
    loader = site.loader()
    hashed.clear()
    with loader.share():
        session = InferenceSession(loader.load("m").path)
    assert sum(hashed) < 100_000
    assert modes(loader) == ["prepared"]
    assert models.run(session) == models.run(loader.load("m").path)


def test_an_installed_file_that_was_edited_is_seen(install):
    site = install({"m.onnx": models.mlp(1536, 1536)}, policy="")
    site.command("prepare")
    loader = site.loader()
    path = loader.load("m").path
    with path.open("r+b") as file:
        file.seek(5_000_000)
        file.write(bytes(100_000))
    wanted = models.run(path)
    with loader.share():
        assert models.run(InferenceSession(path)) == wanted


def test_the_commands_see_what_was_shared(site, foreign, cache_size):
    code = "import sys, onnxruntime, my_app._weights as w; w.share()\n"
    code += "onnxruntime.InferenceSession(sys.argv[1])"
    site.python(code, foreign)
    assert f"{foreign}: opened by its path" in site.command("info")
    assert f"{foreign}: ok" in site.command("verify")
    (entry,) = site.cached()
    with next(entry.rglob("*.data")).open("r+b") as file:
        file.write(b"flip")
    assert "is damaged" in site.command("verify", ok=False)
    assert not entry.exists()
    site.python(code, foreign)
    assert f"{foreign}: cache entries removed: 1" in site.command("clear")
    assert cache_size() == 0


def test_it_goes_by_the_providers_that_the_library_asks_for(loader, foreign, monkeypatch):
    on_a_mac = ["CoreMLExecutionProvider", "AzureExecutionProvider", CPU]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: on_a_mac)
    with loader.share():
        session = InferenceSession(foreign, providers=[CPU])
    assert modes(loader) == ["prepared"]
    assert models.run(session)


@pytest.mark.parametrize("fault", ["absent", "damaged", "unknown operator", "number", "options"])
def test_errors_are_those_of_stock_onnxruntime(fault, loader, foreign):
    arguments = {"number": [3], "options": [foreign, "fast"]}.get(fault, [foreign])
    if fault == "absent":
        foreign.unlink()
    elif fault == "damaged":
        foreign.write_bytes(foreign.read_bytes()[:-99])
    elif fault == "unknown operator":
        proto = models.read(foreign)
        proto.graph.node.append(models.node("Unknown", ["y"], ["z"], domain="local"))
        models.save(proto, foreign)

    def error():
        with pytest.raises(Exception) as caught:  # noqa: PT011 (any kind, if it is the same)
            InferenceSession(*arguments)
        return caught.type, str(caught.value)

    expected = error()
    with loader.share():
        assert error() == expected


def test_a_prepared_folder_is_not_prepared_again(loader, entries, expected):
    with loader.share():
        session = InferenceSession(loader.load("heavy").folder() / "heavy.onnx")
    assert (modes(loader), len(entries())) == (["prepared"], 1)
    assert models.run(session)


def test_a_listed_model_has_one_entry_however_it_is_opened(loader, entries):
    model = loader.load("heavy")
    with loader.share():
        sessions = model.session(), InferenceSession(model.path)
    assert models.run(sessions[0]) == models.run(sessions[1])
    assert (modes(loader), len(entries())) == (["prepared"] * 2, 1)


def test_status_has_a_frozen_row_for_each_live_session(loader, site):
    assert loader.status() == []
    sessions = [loader.load("heavy").session(mode) for mode in ("auto", "mapped", "plain")]
    sessions.append(loader.load("small").session())
    prepared, mapped, plain, small = rows = loader.status()
    assert [row.mode for row in rows] == ["prepared", "mapped", "plain", "plain"]
    assert (prepared.path, prepared.reason) == (site.folder / "heavy/heavy.onnx", None)
    assert [row.shared_bytes >> 20 for row in (prepared, mapped, plain)] == [24, 24, 0]
    assert "asked for" in plain.reason
    assert "under 8 MiB" in small.reason
    with pytest.raises((AttributeError, dataclasses.FrozenInstanceError)):
        small.mode = "prepared"
    del sessions[1:]
    assert loader.status() == [prepared]


def test_info_prints_json(site):
    site.command("prepare", "big")
    big, small = json.loads(site.command("info", "--json", "big", "small"))["models"]
    assert (big["name"], big["externalized"], len(big["cache"])) == ("big", True, 1)
    assert (small["name"], small["externalized"], small["cache"]) == ("small", False, [])

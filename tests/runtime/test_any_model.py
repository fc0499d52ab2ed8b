"""For any model that onnxruntime runs, `auto` has the source's inputs, outputs and answers."""

import json
import os
import zipapp
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from tests.support import graphs, models, needs
from tests.support.graphs import assert_same, behaviour

# `GRAPH_SEEDS=200` tries more.
SEEDS = int(os.environ.get("GRAPH_SEEDS", "16"))
SAVES_BRANCHES = models.ORT_VERSION >= (1, 23)


@pytest.mark.parametrize("hard_links", [False, True], ids=["copied", "hard-linked"])
def test_generated_graphs(hard_links, install, entries):
    protos = {}
    for seed in range(hard_links, 2 * SEEDS, 2):
        proto = graphs.Generated(seed).proto
        with suppress(Exception):  # onnxruntime itself fails on some that reuse a name.
            behaviour(proto)
            protos[f"m{seed}.onnx"] = proto
    assert len(protos) >= SEEDS / 2
    loader = install(protos, hard_links=hard_links).loader()
    for name, proto in protos.items():
        model = loader.load(name.removesuffix(".onnx"))
        assert_same(model.session(), proto, name)
        assert_same(model.folder() / name, proto, name)
    prepared = [entry for entry in entries() if any(entry.glob("*/*.data"))]
    assert len(prepared) >= len(protos) * 0.6 or not SAVES_BRANCHES


@pytest.mark.prepares
@pytest.mark.parametrize(
    "make",
    [
        graphs.ir3_with_equal_constants,
        graphs.depthwise_quantized,
        graphs.convolution,
        graphs.int8,
        graphs.four_bit,
    ],
)
def test_what_onnxruntime_saves_is_repaired(make, install):
    model = install({"m.onnx": make()}).load("m")
    found, wanted = behaviour(model.session("prepared")), behaviour(make())
    assert found[0] == wanted[0]
    assert np.array_equal(found[1], wanted[1])


@pytest.mark.prepares
def test_each_quantized_weight_is_unpacked_only_when_its_turn_comes(install, tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    model = install({"m.onnx": graphs.quantized_weights_only()}).load("m")
    session = model.session("prepared", options)
    behaviour(session)
    events = json.loads(Path(session.end_profiling()).read_bytes())
    ran = [event["args"]["op_name"] for event in events if event["name"].endswith("_kernel_time")]
    assert ran == ["DequantizeLinear", "Conv"] * 6


@pytest.mark.prepares
def test_a_name_with_two_meanings_is_never_prepared(install, caplog, cache):
    model = install({"m.onnx": graphs.contested_name()}).load("m")
    assert_same(model.session(), graphs.contested_name())
    assert 'runs in mode="plain"' in caplog.text
    assert not list(cache.rglob("*.data"))


@pytest.mark.prepares
def test_an_entry_with_another_interface_is_not_published(install, monkeypatch, caplog, cache):
    site = install({"m.onnx": graphs.ir3_with_equal_constants()})
    model = site.load("m")
    monkeypatch.setattr(site.private("_prepare.fixes"), "_drop_stale_inputs", lambda *_: None)
    assert_same(model.session(), graphs.ir3_with_equal_constants())
    assert "its inputs come back as" in caplog.text
    assert not list(cache.rglob("*.data"))


@pytest.mark.parametrize("has_cache", [True, False])
@pytest.mark.parametrize("kind", ["hard-linked", "zipped"])
def test_weights_in_branches_load_however_installed(kind, has_cache, install, site_at, cache):
    site = install({"m.onnx": graphs.weights_in_branches()}, hard_links=True)
    if kind == "zipped":
        zipapp.create_archive(site.path, site.path.with_suffix(".pyz"), main="a:b")
        site = site_at(site.path.with_suffix(".pyz"))
    if not has_cache:
        cache.write_text("a file is in the way")
    model = site.load("m")
    for mode in ("auto", "mapped", "plain"):
        assert_same(model.session(mode), graphs.weights_in_branches(), mode)
    for mode in ("auto", "plain"):
        assert_same(model.folder(mode) / "m.onnx", graphs.weights_in_branches(), mode)


@needs.proc
@pytest.mark.skipif(not SAVES_BRANCHES, reason="onnxruntime before 1.23 cannot save an If")
def test_twins_are_stored_once_and_share_their_packed_form(install, cache):
    site, size = install({"m.onnx": graphs.twins_in_branches(2000)}), 4 * 2000**2
    code = """
        import os, onnxruntime
        from my_app._weights import load
        from my_app._weights._shared.memory import private_memory
        first = load("m").session("prepared")
        before = private_memory(os.getpid())
        second = load("m").session("prepared")
        print(private_memory(os.getpid()) - before)
    """
    assert int(site.python(code).stdout) < size / 2
    assert next(cache.rglob("*.data")).stat().st_size < 1.05 * size


@pytest.mark.parametrize(
    ("make", "mode"), [(graphs.four_bit, "plain"), (graphs.convolution, "mapped")]
)
def test_the_fallback_suits_the_model(make, mode, install, cache, caplog):
    cache.write_text("a file is in the way")
    assert_same(install({"m.onnx": make()}).load("m").session(), make())
    assert f'runs in mode="{mode}"' in caplog.text


@needs.proc
@pytest.mark.prepares
def test_a_model_that_stays_mostly_private_says_so_once(install):
    proto = models.mlp(1500, 1500, 1500, 1600)
    site = install({"m.onnx": proto})
    code = """
        import onnxruntime, sys
        from my_app._weights import load
        # Without their packed forms the weights are packed privately, as with some operators.
        sys.modules["my_app._weights._prepare.packing"]._PACKED = "none"
        load("m").session(), load("m").session()
    """
    for _ in ("cold", "warm"):
        assert site.python(code).stderr.count("cannot share") == 1

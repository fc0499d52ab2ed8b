"""For any model that onnxruntime runs, `auto` has the source's inputs, outputs and answers."""

import json
import os
import sys
import zipapp
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

from tests.support import graphs, models, needs
from tests.support.graphs import PRIVATE_MEMORY, assert_same, behaviour
from tests.support.models import floats, info, node, tensor

pytestmark = pytest.mark.onnxruntime
# `GRAPH_SEEDS=200` tries more.
SEEDS = int(os.environ.get("GRAPH_SEEDS", "16"))
SAVES_BRANCHES = models.ORT_VERSION >= (1, 23)


@pytest.mark.parametrize("hard_links", [False, True], ids=["copied", "hard-linked"])
def test_generated_graphs(hard_links, install):
    protos = {}
    for seed in range(hard_links, 2 * SEEDS, 2):
        proto = graphs.Generated(seed).proto
        with suppress(Exception):  # onnxruntime itself fails on some that reuse a name.
            behaviour(proto)
            protos[f"m{seed}.onnx"] = proto
    assert len(protos) >= SEEDS / 2
    loader = install(protos, hard_links=hard_links).loader()
    modes = []
    for name, proto in protos.items():
        model = loader.load(name.removesuffix(".onnx"))
        session = model.session()
        modes.append(loader.status()[-1].mode)
        assert_same(session, proto, name, is_exact=modes[-1] != "mapped")
        # A library optimizes this once more, and a quantized layer magnifies the last digits.
        np.testing.assert_allclose(
            behaviour(model.folder() / name)[1], behaviour(proto)[1], atol=0.05
        )
    assert modes.count("prepared") >= len(protos) * 0.8 or not SAVES_BRANCHES


@pytest.mark.skipif(not SAVES_BRANCHES, reason="onnxruntime before 1.23 cannot save an If")
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("depth", [0, 1, 2])
def test_a_weight_read_two_subgraphs_down_keeps_stock_bits(depth, is_transposed, install):
    proto = graphs.nested_product(depth, is_transposed)
    assert_same(install({"m.onnx": proto}).load("m").session("prepared"), proto, is_exact=True)


@pytest.mark.prepares
@pytest.mark.cpu
@pytest.mark.parametrize("order", [{}, {"perm": [1, 0]}, {"perm": [0, 1]}], ids=str)
def test_a_transposed_weight_keeps_stock_bits(order, install):
    nodes = [node("Transpose", ["w"], ["t"], **order), node("MatMul", ["x", "t"], ["y"])]
    proto = graphs.assemble(nodes, [graphs.square(1, width=256)], 256)
    assert_same(install({"m.onnx": proto}).load("m").session("prepared"), proto, is_exact=True)


@pytest.mark.cpu
@pytest.mark.prepares
@pytest.mark.parametrize(
    "make",
    [
        graphs.ir3_with_equal_constants,
        graphs.depthwise_quantized,
        graphs.convolution,
        graphs.int8,
        graphs.four_bit,
        graphs.halves,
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
    def get_inputs(session):
        """Only the session that saves the optimized graph has its input."""
        return stock(session) if session.get_session_options().optimized_model_filepath else []

    model, stock = (
        install({"m.onnx": models.mlp(64, 64)}).load("m"),
        onnxruntime.InferenceSession.get_inputs,
    )
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(onnxruntime.InferenceSession, "get_inputs", get_inputs)
    model.session()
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
    code = f"""
        from my_app._weights import load
        {PRIVATE_MEMORY}
        first = load("m").session("prepared")
        before = private_memory()
        second = load("m").session("prepared")
        print(private_memory() - before)
    """
    assert int(site.python(code).stdout) < size / 2
    assert next(cache.rglob("*.data")).stat().st_size < 1.05 * size


def _then(*nodes, weights=()):
    """A float32 product, whose result `m` goes on through these nodes."""
    return graphs.assemble(
        [node("MatMul", ["x", "w"], ["m"]), *nodes], [graphs.square(1), *weights]
    )


def _quantized_activations():
    nodes = node("QuantizeLinear", ["m", "s"], ["q"]), node("DequantizeLinear", ["q", "s"], ["y"])
    return _then(*nodes, weights=[tensor("s", 0.01, np.float32)])


def _cut_to_halves():
    down, up = {"to": TensorProto.FLOAT16}, {"to": TensorProto.FLOAT}
    return _then(node("Cast", ["m"], ["h"], **down), node("Cast", ["h"], ["y"], **up))


def _folded(operator, reader="Mul", size=graphs.WIDTH):
    """The optimizer computes `operator` ahead, and `reader` applies the result to `m`."""
    nodes = node(operator, ["k"], ["f"]), node(reader, ["m", "f"], ["y"])
    shape = [size, size] if reader == "MatMul" else [size]
    return _then(*nodes, weights=[tensor("k", np.abs(floats(*shape)))])


def _sliding(operator, *kernel, channels=6, **attributes):
    """Six channels in two groups are too few for any CPU's optimizer to lay out anew."""
    weights = [tensor("w", floats(channels, channels // 2, *kernel))] * (operator == "Conv")
    nodes = [node(operator, ["x", "w"][: 1 + len(weights)], ["y"], **attributes)]
    return graphs.assemble(nodes, weights, x=info("x", [1, channels, *[8] * len(kernel)]))


def test_the_fallback_is_mapped_only_where_that_changes_just_the_rounding(install, cache, caplog):
    cache.write_text("a file is in the way")
    plain = graphs.four_bit, graphs.int8, graphs.halves, _quantized_activations, _cut_to_halves
    mapped = graphs.convolution, graphs.weights_in_branches
    makers = {make.__name__.strip("_"): make for make in plain + mapped}
    loader = install({f"{name}.onnx": make() for name, make in makers.items()}).loader()
    for name, make in makers.items():
        assert_same(loader.load(name).session(), make(), name, is_exact=make in plain)
        assert f"""'{name}' runs in mode="{"plain" if make in plain else "mapped"}""" in caplog.text


@pytest.mark.prepares
@pytest.mark.cpu
def test_an_entry_is_portable_only_if_every_cpu_would_have_made_it(install):
    portable = {
        "products": models.mlp(64, 64, 64),
        "conv_1d": _sliding("Conv", 3, group=2),
        "exact_fold": _folded("Sqrt", "MatMul"),
        "undone_fold": _folded("Exp"),
    }
    bound = {
        "conv_2d": graphs.convolution(),
        "conv_2d_left_alone": _sliding("Conv", 3, 3, group=2),
        "pool_2d": _sliding("MaxPool", 2, 2, kernel_shape=[2, 2]),
        "inexact_fold": _folded("Tanh", "MatMul"),
        "fused_fold": _folded("Exp", size=1),
        "int8": graphs.int8(),
        "four_bit": graphs.four_bit(),
        "halves": graphs.halves(),
    }
    protos = {**portable, **bound}
    site = install({f"{name}.onnx": proto for name, proto in protos.items()})
    loader = site.loader()
    for name, proto in protos.items():
        assert models.run(loader.load(name).session("prepared")) == models.run(_stock(proto)), name
    listed = json.loads(site.command("info", "--json"))["models"]
    assert {model["name"] for model in listed if model["cache"][0]["portable"]} == set(portable)


def _stock(proto):
    return onnxruntime.InferenceSession(proto.SerializeToString())


@needs.proc
@pytest.mark.prepares
def test_a_model_that_stays_mostly_private_says_so_once(install):
    proto = models.mlp(1500, 1500, 1500, 1600)
    site = install({"m.onnx": proto})
    code = """
        import onnxruntime, sys
        from my_app._weights import load
        # As with some operators, onnxruntime saves no packed forms, and packs privately.
        sys.frozen, add = True, onnxruntime.SessionOptions.add_session_config_entry
        onnxruntime.SessionOptions.add_session_config_entry = (
            lambda options, key, value: "save_external_prepacked" in key or add(options, key, value)
        )
        load("m").session(), load("m").session()
    """
    for _ in ("cold", "warm"):
        assert site.python(code).stderr.count("cannot share") == 1

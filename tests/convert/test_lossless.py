import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from hatch_weights import externalize
from hatch_weights._convert.formats import CHILDREN
from hatch_weights.runtime._shared import onnx as tables
from tests.support import cases, models, needs
from tests.support.apps import snapshot
from tests.support.models import floats, meaning, model, places, point, save, tensor

pytestmark = pytest.mark.fast

ALL_CASES = {**cases.RUNNABLE, **cases.OTHERS}


def convert(source, **settings):
    """Convert, and hold the result to what every conversion promises."""
    folder = source.parent.parent
    before = snapshot(source.parent)
    result = folder / "once/model.onnx"
    report = externalize(source, result, **{"min_tensor_size": 0, **settings})
    assert snapshot(source.parent) == before
    assert meaning(result) == meaning(source)
    for place in places(result).values():
        assert list(place) == ["location", "offset", "length"]
        assert int(place["offset"]) % 4096 == 0
    externalize(str(result), str(folder / "twice/model.onnx"), **{"min_tensor_size": 0, **settings})
    assert snapshot(folder / "twice") == snapshot(result.parent)
    assert sorted(report.files) == sorted(os.listdir(result.parent))
    return result, report


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source/model.onnx"


@pytest.mark.parametrize("store", [save, models.save_external])
@pytest.mark.parametrize("name", ALL_CASES)
def test_only_what_must_stay_inline_does(name, store, source, tmp_path):
    proto, inline = ALL_CASES[name]()
    original = save(proto, tmp_path / "original.onnx")
    result, _ = convert(store(proto, source))
    assert {
        t.name for t in models.all_tensors(models.read(result)) if not models.entries(t)
    } == inline
    if name in cases.RUNNABLE:
        assert models.run(result) == models.run(original)


@pytest.mark.parametrize("is_raw", [True, False], ids=["raw", "typed"])
@pytest.mark.parametrize("data_type", sorted(set(TensorProto.DataType.values()) - {0, 8}))
def test_every_data_type_moves_out(data_type, is_raw, source):
    dtype = helper.tensor_dtype_to_np_dtype(data_type)
    values = np.random.default_rng(1).integers(-2, 3, (3, 7))
    values = (values if dtype.kind == "i" else abs(values) + 1).astype(dtype)
    weight = tensor("w", values) if is_raw else helper.make_tensor("w", data_type, (3, 7), values)
    result, _ = convert(save(model(initializers=[weight]), source))
    assert result.with_suffix(".onnx.data").read_bytes() == tensor("w", values).raw_data


def test_nan_payloads_in_float_data_keep_their_bits(source):
    bits = np.array([0x7F800001, 0xFFC12345, 0x80000000, 1], "<u4").tobytes()
    weight = TensorProto(name="w", dims=[4], data_type=1).SerializeToString() + b"\x22\x10" + bits
    result = source.with_name("out.onnx")
    externalize(
        save(model(initializers=[TensorProto.FromString(weight)]), source),
        result,
        min_tensor_size=0,
    )
    assert result.with_suffix(".onnx.data").read_bytes() == bits


def test_an_unknown_group_may_end_the_file(source):
    convert(save(models.mlp(4, 4).SerializeToString() + b"\x4b\x08\x01\x4c", source))


def test_long_varint_lists_survive_chunk_boundaries(source):
    values = np.random.default_rng(2).integers(-(2**63), 2**63, 50_001) >> np.arange(50_001) % 64
    sixes = (np.arange(200_003) % 64).astype(np.uint8)
    weights = [
        helper.make_tensor("a", TensorProto.INT64, values.shape, values),
        TensorProto(name="b", dims=sixes.shape, data_type=27, int32_data=sixes.tolist()),
    ]
    result, _ = convert(save(model(initializers=weights), source))
    assert set(places(result)) == {"a", "b"}


def test_external_sources_of_any_layout_are_repacked_without_stray_bytes(source, tmp_path):
    weights = [tensor(name, floats(300, seed=i)) for i, name in enumerate("abcdefg")]
    a, b, c, d, e, f, _ = weights
    link = os.symlink if needs.HAS_SYMLINKS else os.link
    save(point(a, location="only location") + b"stray", source.with_name("only location"))
    save(
        b"xx" + point(b, location="./sub/b.bin", offset=2, checksum="0"),
        source.parent / "sub/b.bin",
    )
    point(c, location="sub/b.bin", offset=2, length=1200)
    save(point(d, location="model.onnx_data", length=1200), tmp_path / "blobs/1")
    link(tmp_path / "blobs/1", source.with_name("model.onnx_data"))
    os.link(save(point(e, location="hard"), tmp_path / "blobs/2"), source.with_name("hard"))
    save(point(f, location="model.onnx.data"), source.with_name("model.onnx.data"))
    link(save(model(initializers=weights), tmp_path / "blobs/3"), source)
    result, report = convert(source)
    assert (report.external_bytes, report.duplicate_bytes) == (6 * 1200, 1200)
    assert b"stray" not in result.with_suffix(".onnx.data").read_bytes()


@needs.symlinks
def test_data_is_found_beside_the_target_of_a_linked_model(source, tmp_path):
    target = models.save_external(models.mlp(32, 32), tmp_path / "store/m.onnx")
    source.parent.mkdir()
    source.symlink_to(target)
    externalize(source, tmp_path / "out.onnx")
    assert meaning(tmp_path / "out.onnx") == meaning(target)


def test_identical_tensors_are_stored_once_whatever_their_encoding(source):
    values = floats(5000)
    almost = np.concatenate([values[:-1], [np.float32(9)]])
    weights = [
        tensor("a", values),
        tensor("b", almost),
        helper.make_tensor("c", 1, [50, 100], values),
    ]
    result, report = convert(save(model(initializers=weights), source))
    found = places(result)
    assert found["a"] == found["c"] != found["b"]
    assert report.duplicate_bytes == values.nbytes


def test_size_decides_placement_and_alignment(source):
    sizes = {"under": 1023, "at": 1024, "almost": (1 << 20) - 1, "tail": 1025, "large": 1 << 20}
    weights = [tensor(name, np.ones(size, np.uint8)) for name, size in sizes.items()]
    result, report = convert(save(model(initializers=weights), source), min_tensor_size=1024)
    offsets = {name: int(place["offset"]) for name, place in places(result).items()}
    assert offsets == {
        "at": 0,
        "almost": 4096,
        "tail": 4096 + (1 << 20),
        "large": 65536 + (1 << 20),
    }
    assert report.warning is None


def test_shards_respect_their_size_and_a_larger_tensor_stands_alone(source):
    weights = [
        tensor(f"w{i}", floats(n, seed=i)) for i, n in enumerate([1000, 1000, 1000, 9000, 500])
    ]
    result, report = convert(save(model(initializers=weights), source), shard_size=10_000)
    assert [(result.parent / n).stat().st_size for n in report.files[1:]] == [
        8096,
        4000,
        36000,
        2000,
    ]
    onnx.load(result)


def test_the_report_explains_a_model_that_must_stay_inline(source):
    _, report = convert(save(cases.tree_ensemble()[0], source))
    assert "100% of the model must stay inline" in str(report)
    assert "attributes of TreeEnsembleRegressor nodes" in report.warning


def test_the_tables_agree_with_onnx():
    def name(descriptor):
        return descriptor.full_name.removeprefix("onnx.").replace("Proto", "")

    found, pending = {}, [onnx.ModelProto.DESCRIPTOR]
    while pending:
        message = pending.pop()
        children = {f.number << 3 | 2: f.message_type for f in message.fields if f.message_type}
        if children and name(message) not in found:
            found[name(message)] = {field: name(child) for field, child in children.items()}
            pending += children.values()
    assert found == CHILDREN
    holders = {"Tensor"}
    for _ in found:
        holders |= {message for message, fields in found.items() if holders & set(fields.values())}
    assert holders - {"Tensor"} == tables.TENSOR_HOLDERS
    for code in set(TensorProto.DataType.values()) - {0, 8}:
        field = TensorProto.DESCRIPTOR.fields_by_name[helper.tensor_dtype_to_field(code)]
        kind = tables.DATA_TYPES[code]
        assert (kind.name, kind.field) == (helper.tensor_dtype_to_np_dtype(code).name, field.number)

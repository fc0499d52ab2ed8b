import contextlib
import os
import random
import struct

import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import helper

from hatch_weights import WeightsError, externalize
from hatch_weights.runtime._shared.wire import delimited, tag
from tests.convert import fuzz
from tests.support import needs
from tests.support.models import floats, mlp, model, point, save, tensor

pytestmark = pytest.mark.fast

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
HTML = b"\n<!DOCTYPE html><html><body>404</body></html>"


def refusal(source, **settings):
    with pytest.raises(WeightsError) as caught:
        externalize(source, source.parent / "out/model.onnx", **settings)
    assert not list(source.parent.glob("out/*"))
    return str(caught.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LFS, "git lfs pull"),
        (b"", "is empty"),
        (HTML, "HTML"),
        (struct.pack("<Q", 2) + b"{}" + bytes(99), "safetensors"),
        (b"PK\3\4" + bytes(99), "PyTorch"),
        (b"\x14\0\0\0ORTM" + bytes(99), ".ort"),
        (b'{"error": "denied"}', "JSON"),
        (b"x" * 300_000, "stray top-level fields"),
        (bytes(4096), "not an ONNX model"),
        (tensor("w", floats(4)).SerializeToString(), "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(content, cause, tmp_path):
    message = refusal(save(content, tmp_path / "bad.onnx"))
    assert "bad.onnx" in message
    assert cause in message


def test_a_model_cut_off_anywhere_is_refused(tmp_path):
    proto = mlp(2, 2)
    del proto.opset_import[1:]
    whole = proto.SerializeToString()
    for length in range(1, len(whole)):
        assert "cut off" in refusal(save(whole[:length], tmp_path / "cut.onnx"))


def test_missing_files_and_folders_are_refused(tmp_path):
    (tmp_path / "folder").mkdir()
    assert "does not exist" in refusal(tmp_path / "absent")
    assert "is a folder" in refusal(tmp_path / "folder")


@needs.pipes
def test_dangling_links_and_pipes_are_refused(tmp_path):
    (tmp_path / "link").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe")
    assert "is a link to a file that does not exist" in refusal(tmp_path / "link")
    assert "not a regular file" in refusal(tmp_path / "pipe")


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "absent.bin"}, "absent.bin does not exist"),
        ({"location": "lfs"}, "git lfs pull"),
        ({"location": "page"}, "HTML"),
        ({"location": "data", "offset": 40}, "past the end"),
        ({"location": "data", "length": 60}, "shape and type need 64"),
        ({"location": "data", "offset": -1}, "not a count of bytes"),
        ({"location": "data", "length": "many"}, "not a count of bytes"),
        ({"location": "/data"}, "is absolute"),
        ({"location": "C:\\data"}, "is absolute"),
        ({"location": "../data"}, "climbs out"),
        ({"location": "sub\\..\\..\\data"}, "climbs out"),
        ({"offset": 0}, "names no file"),
    ],
)
def test_a_bad_reference_is_refused(entries, cause, tmp_path):
    for name, content in {
        "data": bytes(100),
        "../data": bytes(100),
        "lfs": LFS,
        "page": HTML,
    }.items():
        save(content, tmp_path / "source" / name if "." not in name else tmp_path / "data")
    weight = tensor("w", floats(16))
    point(weight, **entries)
    message = refusal(save(model(initializers=[weight]), tmp_path / "source/bad.onnx"))
    assert "bad.onnx" in message
    assert cause in message


@pytest.mark.parametrize("dims", [[5], [3], [2**62, 2**62], [-4]])
@pytest.mark.parametrize("kind", ["raw", 1, 7])
def test_values_that_disagree_with_the_shape_are_refused(kind, dims, tmp_path):
    weight = (
        tensor("w", floats(4)) if kind == "raw" else helper.make_tensor("w", kind, [4], [1] * 4)
    )
    weight.dims[:] = dims
    message = refusal(save(model(initializers=[weight]), tmp_path / "bad.onnx"))
    assert "bad.onnx: tensor 'w'" in message
    assert str(dims) in message


def nested(levels):
    body = delimited(tag(5), tensor("w", floats(4)).SerializeToString())
    for _ in range(levels):
        body = delimited(tag(1), delimited(tag(5), delimited(tag(6), body)))
    return model().SerializeToString() + delimited(tag(7), body)


def test_nesting_is_limited_as_protobuf_limits_it(tmp_path):
    externalize(save(nested(32), tmp_path / "deep.onnx"), tmp_path / "fine.onnx", min_tensor_size=0)
    onnx.load(tmp_path / "fine.onnx")
    for levels in (34, 3000):
        assert "limit of 100 levels" in refusal(save(nested(levels), tmp_path / "deep.onnx"))


@pytest.mark.parametrize(
    "setting",
    [{"alignment": 1000}, {"alignment": "4096"}, {"min_tensor_size": -1}, {"shard_size": 0}],
)
def test_bad_settings_are_named(setting, tmp_path):
    assert next(iter(setting)) in refusal(save(mlp(2, 2), tmp_path / "m.onnx"), **setting)


def test_damaged_models_raise_nothing_but_weights_error():
    generator, seeds = random.Random(0), fuzz.seeds()
    converted = 0
    for _ in range(3000):
        data = bytearray(generator.choice(seeds))
        for _ in range(generator.randint(1, 3)):
            at = generator.randrange(len(data))
            data[at : at + generator.choice([1, 1, 1, 0, 4])] = generator.randbytes(1)
        if result := fuzz.exercise(bytes(data)):
            converted += 1
            with contextlib.suppress(DecodeError):
                expected = len(onnx.ModelProto.FromString(bytes(data)).graph.node)
                assert len(onnx.ModelProto.FromString(result).graph.node) == expected
    assert 100 < converted < 2900

"""Property tests: any valid encoding of any model converts to what onnx's parser sees in it."""

import random
import struct
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

from hatch_weights import externalize, open_model
from hatch_weights._archive.content import SourceFile
from hatch_weights._convert.external import beside
from hatch_weights._convert.scan import scan
from tests.support import models

TYPES = sorted(set(TensorProto.DataType.values()) - {0, 8})


@st.composite
def tensors(draw):
    data_type = draw(st.sampled_from(TYPES))
    shape = draw(st.lists(st.integers(0, 9), max_size=3))
    dtype = helper.tensor_dtype_to_np_dtype(data_type)
    values = np.random.default_rng(draw(st.integers(0, 3))).integers(-99, 99, shape)
    values = np.asarray(values if dtype.kind == "i" else abs(values) % 3 + 1).astype(dtype)
    name = draw(st.text(max_size=3))
    if draw(st.booleans()):
        return models.tensor(name, values)
    return helper.make_tensor(name, data_type, shape, values.ravel())


def graphs(depth):
    nodes = [
        tensors().map(lambda t: models.node("Constant", [], ["c"], value=t)),
        tensors().map(lambda t: models.node("Other", [], ["o"], many=[t, t], ints=[1, -2], s="x")),
    ]
    if depth:
        nodes.append(graphs(depth - 1).map(lambda g: models.node("Loop", [], ["l"], body=g)))
    return st.builds(
        models.graph, st.lists(st.one_of(nodes), max_size=3), st.lists(tensors(), max_size=3)
    )


class Encoder:
    """Writes a message in one of the many forms that protobuf allows."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def varint(self, value, *, pad=True):
        value &= (1 << 64) - 1
        digits = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
        if pad and len(digits) < 4 and self.random.random() < 0.1:
            digits.append(0)
        return bytes([digit | 0x80 for digit in digits[:-1]] + digits[-1:])

    def delimited(self, number, body):
        return self.varint(number << 3 | 2) + self.varint(len(body)) + body

    def scalar(self, field, value):
        formats = {field.TYPE_FLOAT: (5, "<f"), field.TYPE_DOUBLE: (1, "<d")}
        if field.type in formats:
            return formats[field.type][0], struct.pack(formats[field.type][1], value)
        return 0, self.varint(value)

    def field(self, field, value):
        is_list = not isinstance(value, str | bytes | int | float) and not hasattr(
            value, "ListFields"
        )
        values = list(value) if is_list else [value]
        if field.message_type:
            for item in values:
                parts = self.fields(item)
                cut = len(parts) if is_list else self.random.choice([len(parts), len(parts) // 2])
                yield self.delimited(field.number, b"".join(parts[:cut]))
                if parts[cut:]:  # A singular message in two parts, which merge.
                    yield self.delimited(field.number, b"".join(parts[cut:]))
        elif field.type in (field.TYPE_STRING, field.TYPE_BYTES):
            if not is_list and self.random.random() < 0.2:
                yield self.delimited(field.number, b"overwritten by the next")
            for item in values:
                yield self.delimited(field.number, item.encode() if isinstance(item, str) else item)
        else:
            while values:
                count = self.random.choice([len(values), self.random.randint(1, len(values))])
                encoded, values = [self.scalar(field, v) for v in values[:count]], values[count:]
                if is_list and self.random.random() < 0.5:
                    yield self.delimited(field.number, b"".join(body for _, body in encoded))
                else:
                    yield b"".join(self.varint(field.number << 3 | w) + body for w, body in encoded)

    def fields(self, message):
        queues = [list(self.field(*pair)) for pair in message.ListFields()]
        order = [queue for queue in queues for _ in queue]
        self.random.shuffle(order)
        return [queue.pop(0) for queue in order]


@settings(max_examples=150)
@given(
    graphs(2),
    graphs(1),
    st.integers(0, 1000),
    st.sampled_from([0, 20]),
    st.sampled_from([None, 5000]),
)
def test_scan_and_conversion_agree_with_onnx(main, body, seed, minimum, shard_size):
    proto = models.model(functions=[models.function("F", [], [], body.node)])
    proto.graph.CopyFrom(main)
    encoded = b"".join(Encoder(seed).fields(proto))
    assert onnx.ModelProto.FromString(encoded) == proto
    with tempfile.TemporaryDirectory() as folder:
        source, result = models.save(encoded, Path(folder, "a.onnx")), Path(folder, "b.onnx")
        file = SourceFile.at(source)
        ours = sorted((t.data_type, t.dims, t.size) for t in scan(file, beside(file)).tensors)
        pairs = zip(models.all_tensors(proto), models.meaning(source)[1], strict=True)
        assert ours == sorted((t.data_type, tuple(t.dims), len(raw)) for t, raw in pairs)

        externalize(source, result, min_tensor_size=minimum, shard_size=shard_size)
        assert models.meaning(result) == models.meaning(source)
        for weight in models.read(result).graph.initializer:
            assert models.entries(weight) or len(
                models.tensor("", onnx.numpy_helper.to_array(weight)).raw_data
            ) < max(minimum, 1)


def test_the_loader_finds_the_same_tensors_in_any_encoding(tmp_path):
    wanted = {name: models.floats(3, 5, 7, 4, seed=seed) for seed, name in enumerate("abc")}
    a, b, c = (models.tensor(name, values) for name, values in wanted.items())
    loop = models.node("Loop", [], ["l"], body=models.graph([], [c]))
    proto = models.model([models.node("Constant", [], ["b"], value=b), loop], [a])
    for seed in range(40):
        source = models.save(b"".join(Encoder(seed).fields(proto)), tmp_path / f"{seed}.onnx")
        found = open_model(source).tensors
        assert set(found) == set(wanted)
        assert all(np.array_equal(found[name], wanted[name]) for name in wanted), seed


@pytest.mark.prepares
def test_a_list_that_is_packed_in_parts_keeps_its_order_when_prepared(tmp_path):
    values, delimited = models.floats(4, 4), Encoder(0).delimited
    proto = models.model([models.node("MatMul", ["x", "w"], ["y"])], x=(2, 4))
    weight, raw = TensorProto(name="w", data_type=1, dims=[4, 4]), values.tobytes()
    single = bytes([4 << 3 | 5]) + raw[8:12]
    encoded = weight.SerializeToString() + delimited(4, raw[:8]) + single + delimited(4, raw[12:])
    whole = proto.SerializeToString() + delimited(7, delimited(5, encoded))
    source = models.save(whole, tmp_path / "m.onnx")
    assert models.run(open_model(source).session("prepared")) == models.run(source)

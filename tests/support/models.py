"""Small generated models, and onnx's and onnxruntime's view of them."""

from itertools import pairwise

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

STORAGE = "float_data int32_data int64_data double_data uint64_data raw_data external_data"
ORT_VERSION = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
node = helper.make_node


def floats(*shape, seed=0):
    """Seeded values. A matrix keeps the scale of what it multiplies, so Tanh does not saturate."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    return values / np.float32(shape[0] ** 0.5) if len(shape) == 2 else values


def tensor(name, values, dtype=None):
    return numpy_helper.from_array(np.asarray(values, dtype), name)


def info(name, shape=None, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def graph(nodes, initializers=(), inputs=(), outputs=("y",)):
    outputs = [info(o) if isinstance(o, str) else o for o in outputs]
    return helper.make_graph(nodes, "g", list(inputs), outputs, list(initializers))


def model(nodes=(), initializers=(), x=(2, 4), functions=(), outputs=("y",), opset=18):
    main = graph(nodes or [node("Identity", ["x"], ["y"])], initializers, [info("x", x)], outputs)
    opsets = [
        helper.make_opsetid(*pair)
        for pair in [("", opset), ("local", 1), ("com.microsoft", 1), ("ai.onnx.ml", 3)]
    ]
    return helper.make_model(main, ir_version=10, opset_imports=opsets, functions=list(functions))


def function(name, inputs, outputs, nodes, **more):
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs, outputs, nodes, opsets, **more)


def mlp(*widths, seed=0):
    nodes, weights, value = [], [], "x"
    for i, shape in enumerate(pairwise(widths)):
        weights += [
            tensor(f"w{i}", floats(*shape, seed=seed + i)),
            tensor(f"b{i}", floats(shape[1])),
        ]
        nodes += [
            node("MatMul", [value, f"w{i}"], [f"m{i}"]),
            node("Add", [f"m{i}", f"b{i}"], [f"a{i}"]),
        ]
        nodes.append(node("Tanh", [f"a{i}"], [value := f"t{i}"]))
    return model([*nodes, node("Identity", [value], ["y"])], weights, x=("batch", widths[0]))


def save(proto, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(proto if isinstance(proto, bytes) else proto.SerializeToString())
    return path


def point(proto, **entries):
    """Make a tensor external, and return the bytes that it had."""
    raw = proto.raw_data
    proto.ClearField("raw_data")
    proto.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        proto.external_data.add(key=key, value=str(value))
    return raw


def save_external(proto, path, location="weights.bin"):
    """Move every raw tensor out, back to back after one stray byte."""
    data = b"!"
    for item in all_tensors(proto):
        if item.raw_data:
            data += point(item, location=location, offset=len(data), length=len(item.raw_data))
    save(data, path.parent / location)
    return save(proto, path)


def all_tensors(message):
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from [child] if isinstance(child, TensorProto) else all_tensors(child)


def read(path):
    return onnx.ModelProto.FromString(path.read_bytes())


def entries(proto):
    return {e.key: e.value for e in proto.external_data} if proto.data_location else {}


def places(path):
    return {t.name: entries(t) for t in all_tensors(read(path)) if entries(t)}


def meaning(path):
    """What onnx's parser finds in a model, apart from how the tensors are stored."""
    proto, values = read(path), []
    for item in all_tensors(proto):
        if place := entries(item):
            count = int(np.prod(item.dims, dtype=np.int64))
            blank = np.zeros(count, helper.tensor_dtype_to_np_dtype(item.data_type))
            data = (path.parent / place["location"]).read_bytes()[int(place.get("offset", 0)) :]
            values.append(data[: len(numpy_helper.from_array(blank).raw_data)])
        elif item.HasField("raw_data"):
            values.append(item.raw_data)
        elif item.data_type != TensorProto.STRING:
            values.append(numpy_helper.from_array(numpy_helper.to_array(item)).raw_data)
        for field in [*STORAGE.split(), "data_location"]:
            item.ClearField(field)
    return proto.SerializeToString(deterministic=True), values


def run(session):
    """The outputs for a fixed input, as bytes. Takes a session or a model's path."""
    if not isinstance(session, onnxruntime.InferenceSession):
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        session = onnxruntime.InferenceSession(str(session), options)
    shape = [size if isinstance(size, int) else 3 for size in session.get_inputs()[0].shape]
    return [output.tobytes() for output in session.run(None, {"x": floats(*shape)})]

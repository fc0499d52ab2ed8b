"""The models that the benchmarks use: three real ones, and generated ones of any size."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

_REAL = {
    "minilm": (
        "Xenova/all-MiniLM-L6-v2",
        "751bff37182d3f1213fa05d7196b954e230abad9",
        "onnx/model.onnx",
    ),
    "cori": (
        "rhasspy/piper-voices",
        "787e2bde51f316fdd6727dbe37b765f37c766413",
        "en/en_GB/cori/high/en_GB-cori-high.onnx",
    ),
    "kokoro": (
        "onnx-community/Kokoro-82M-v1.0-ONNX",
        "1939ad2a8e416c0acfeecc08a694d14ef25f2231",
        "onnx/model.onnx",
    ),
}
Arrays = Iterator[tuple[str, NDArray[Any]]]


def real(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    repo, commit, file = _REAL[name]
    return Path(hf_hub_download(repo, file, revision=commit)).resolve()


def empty(nodes: list[onnx.NodeProto] | None = None, shape: Any = None) -> onnx.ModelProto:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in "xy")
    graph = helper.make_graph(nodes or [helper.make_node("Identity", ["x"], ["y"])], "g", [x], [y])
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])


def arrays(count: int, size: int) -> Arrays:
    random = np.random.default_rng(0)
    for index in range(count):
        yield f"w{index}", random.random(size // 4, np.float32)


def inline(path: Path, count: int, size: int, *, typed: bool = False) -> Path:
    model = empty()
    for name, array in arrays(count, size):
        tensor = numpy_helper.from_array(array, name)
        if typed:
            # A packed float_data differs from raw_data only in its tag, and this is far quicker.
            values = TensorProto(raw_data=tensor.raw_data).SerializeToString()
            tensor.ClearField("raw_data")
            tensor.MergeFromString(b"\x22" + values[1:])
        model.graph.initializer.append(tensor)
    onnx.save_model(model, path)
    return path


def one_huge_tensor(path: Path, blocks: int, size: int) -> Path:
    with path.with_suffix(".bin").open("wb") as file:
        for _, array in arrays(blocks, size):
            file.write(array.tobytes())
    model = empty()
    tensor = model.graph.initializer.add(name="w", dims=[blocks, size // 4])
    tensor.data_type, tensor.data_location = TensorProto.FLOAT, TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=path.with_suffix(".bin").name)
    path.write_bytes(model.SerializeToString())
    return path


def matmuls(path: Path, count: int, width: int = 2048) -> Path:
    """A chain of MatMuls with inline weights, each of 16 MiB at the default width."""
    values = ["x", *(f"v{index}" for index in range(count - 1)), "y"]
    nodes = [
        helper.make_node("MatMul", [values[index], f"w{index}"], [values[index + 1]])
        for index in range(count)
    ]
    with path.open("wb") as file:
        file.write(empty(nodes, [1, width]).SerializeToString())
        # Protobuf merges messages that follow each other, so one weight is in memory at a time.
        for name, array in arrays(count, 4 * width * width):
            part = onnx.ModelProto()
            part.graph.initializer.append(numpy_helper.from_array(array.reshape(width, -1), name))
            file.write(part.SerializeToString())
    return path


def transformer(path: Path, layers: int = 8, width: int = 1024) -> Path:
    """An encoder with random weights: 403 MB at the default size."""
    random = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    weights: list[TensorProto] = []

    def node(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [f"v{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    def weight(*shape: int) -> str:
        values = random.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)
        weights.append(numpy_helper.from_array(values, f"w{len(weights)}"))
        return str(weights[-1].name)

    def linear(x: str, rows: int, columns: int) -> str:
        return node("Add", node("MatMul", x, weight(rows, columns)), weight(columns))

    x = "x"
    for _ in range(layers):
        normal = node("LayerNormalization", x, weight(width), weight(width))
        q, k, v = (linear(normal, width, width) for _ in range(3))
        scores = node("Softmax", node("MatMul", q, node("Transpose", k, perm=[0, 2, 1])))
        x = node("Add", x, linear(node("MatMul", scores, v), width, width))
        normal = node("LayerNormalization", x, weight(width), weight(width))
        hidden = node("Relu", linear(normal, width, 4 * width))
        x = node("Add", x, linear(hidden, 4 * width, width))
    model = empty([*nodes, helper.make_node("Identity", [x], ["y"])], [1, "tokens", width])
    model.graph.initializer.extend(weights)
    onnx.save_model(model, path)
    return path

"""The models that the benchmarks use: four real ones, and generated ones of any size."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto, helper, numpy_helper

from .processes import CACHE

_BERT = "google-bert/bert-base-uncased"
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

    if name == "bert":
        return bert_base()
    repo, commit, file = _REAL[name]
    return Path(hf_hub_download(repo, file, revision=commit)).resolve()


def inputs(name: str) -> dict[str, Any]:
    """32 tokens for a real model or the transformer, or 16 for Kokoro."""
    random = np.random.default_rng(0)
    ids = random.integers(20, 100, (1, 32))
    if name == "minilm":
        return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    if name == "bert":
        return {"input_ids": ids, "token_type_ids": ids * 0, "position_ids": np.arange(32)[None]}
    if name == "cori":  # Without noise, so that the output is repeatable.
        scales = np.array([0, 1, 0], np.float32)
        return {"input": ids, "input_lengths": np.array([32]), "scales": scales}
    if name == "kokoro":
        style = random.standard_normal((1, 256), np.float32) / 10
        return {"input_ids": ids[:, :16], "style": style, "speed": np.ones(1, np.float32)}
    return {"x": random.standard_normal((1, 32, 1024), np.float32)}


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
    graph = _GraphBuilder()
    node = graph.node

    def weight(*shape: int) -> str:
        values = random.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)
        return graph.constant(values)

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
    onnx.save_model(graph.model(x, [1, "tokens", width]), path)
    return path


def bert_base() -> Path:
    """BERT-base with its published weights, 436 MB. The hub has no ONNX export of it."""
    path = CACHE / "bert-base.onnx"
    if not path.exists():
        from huggingface_hub import hf_hub_download

        weights = _read_safetensors(hf_hub_download(_BERT, "model.safetensors"))
        CACHE.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".partial").write_bytes(_bert(weights).SerializeToString())
        path.with_suffix(".partial").replace(path)
    return path


def _read_safetensors(path: str) -> dict[str, NDArray[np.float32]]:
    with open(path, "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = np.memmap(path, mode="r", offset=file.tell())
    return {
        name: data[slice(*entry["data_offsets"])].view(np.float32).reshape(entry["shape"])
        for name, entry in header.items()
        if entry.get("dtype") == "F32"
    }


def _bert(weights: Mapping[str, NDArray[np.float32]]) -> onnx.ModelProto:
    graph = _GraphBuilder()
    node, constant = graph.node, graph.constant

    def linear(x: str, name: str) -> str:
        product = node("MatMul", x, constant(weights[f"{name}.weight"].T))
        return node("Add", product, constant(weights[f"{name}.bias"]))

    def normalize(x: str, name: str) -> str:
        scale, bias = (constant(weights[f"{name}.LayerNorm.{n}"]) for n in ("gamma", "beta"))
        return node("LayerNormalization", x, scale, bias, epsilon=1e-12)

    def embed(ids: str, name: str) -> str:
        return node("Gather", constant(weights[f"bert.embeddings.{name}_embeddings.weight"]), ids)

    def heads(x: str, name: str, order: list[int]) -> str:
        split = node("Reshape", linear(x, name), constant(np.array([0, 0, 12, 64])))
        return node("Transpose", split, perm=order)

    def gelu(x: str) -> str:
        erf = node("Erf", node("Div", x, constant(np.float32(2**0.5))))
        doubled = node("Mul", x, node("Add", erf, constant(np.float32(1))))
        return node("Mul", doubled, constant(np.float32(0.5)))

    x = node("Add", embed("input_ids", "word"), embed("token_type_ids", "token_type"))
    x = normalize(node("Add", x, embed("position_ids", "position")), "bert.embeddings")
    for layer in (f"bert.encoder.layer.{number}" for number in range(12)):
        query = heads(x, f"{layer}.attention.self.query", [0, 2, 1, 3])
        key = heads(x, f"{layer}.attention.self.key", [0, 2, 3, 1])
        value = heads(x, f"{layer}.attention.self.value", [0, 2, 1, 3])
        scores = node("Softmax", node("Div", node("MatMul", query, key), constant(np.float32(8))))
        mixed = node("Transpose", node("MatMul", scores, value), perm=[0, 2, 1, 3])
        mixed = node("Reshape", mixed, constant(np.array([0, 0, 768])))
        x = node("Add", x, linear(mixed, f"{layer}.attention.output.dense"))
        x = normalize(x, f"{layer}.attention.output")
        hidden = gelu(linear(x, f"{layer}.intermediate.dense"))
        x = normalize(node("Add", x, linear(hidden, f"{layer}.output.dense")), f"{layer}.output")
    model = graph.model(x, [1, "tokens", 768])
    del model.graph.input[:]
    for name in ("input_ids", "token_type_ids", "position_ids"):
        ids = helper.make_tensor_value_info(name, TensorProto.INT64, [1, "tokens"])
        model.graph.input.append(ids)
    return model


class _GraphBuilder:
    """Collects nodes and their constants, and names each value by its number."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        output = f"v{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def constant(self, values: ArrayLike) -> str:
        name = f"w{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def model(self, output: str, shape: Any) -> onnx.ModelProto:
        model = empty([*self._nodes, helper.make_node("Identity", [output], ["y"])], shape)
        model.graph.initializer.extend(self._constants)
        return model

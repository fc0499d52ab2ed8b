"""Divide a graph's weights into batches for packing, and tell onnxruntime of the packed forms.

Kernels such as MatMul's rearrange, or pack, their weight when a session starts. onnxruntime looks
each result up by its hash among the packed forms that the graph lists, and maps the one that it
finds. A form that it does not find costs private memory, and never changes an answer.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from .._graph import external_initializers, external_tensors, point_to
from .._message import Message
from .._names import Use, uses_in, value_names
from .._shared import onnx
from .._shared.wire import encode_fields
from .._store import Span
from .datafile import DataFile

BATCH = 32 << 20
_SMALL = 64 << 10  # Weights under this size, such as biases and scales, are never left out.
# onnxruntime lists a form as `prepacked_N`: OpType+hash|offset;length;checksum|offset;...
_PACKED = "prepacked_"
# Weights that only these operators read, or only a graph's output, need no batch.
_NEVER_PACKING = {"Add", "Conv", "DequantizeLinear", "FusedConv", "Gather", "Mul", ""}


class Batch(NamedTuple):
    """The weights that onnxruntime packs in one load of the graph."""

    packed: set[str]  # The weights whose forms come from this batch.
    present: set[str]  # The large inputs of the nodes that read them, which a kernel may need.
    nodes: set[Message]  # The main graph's nodes that read them, or whose subgraphs do.


class Batches:
    """Graphs that each have some of a model's weights, and the nodes that lead up to them."""

    def __init__(self, model: Message, data: DataFile) -> None:
        self._data = data
        self._forms: dict[str, str] = {}  # By their hash.
        main = model.main_graph()
        self.weights = {tensor.name: tensor for tensor in external_initializers(main)}
        self._large = {name for name, weight in self.weights.items() if weight.size >= _SMALL}
        self._inputs = set(value_names(main, onnx.GRAPH_INPUT))
        self._uses = {node: list(uses_in(node)) for node in main.all(onnx.GRAPH_NODE)}
        self._makers = {name: node for node in self._uses for name in node.texts(onnx.NODE_OUTPUT)}
        self.all = list(self._divide())
        main.remove(weight.message for weight in self.weights.values())
        self._without_weights = model.encode()
        main.remove([*self._uses, *main.all(onnx.GRAPH_OUTPUT)])
        self._without_nodes = model.encode()

    def graph(self, batch: Batch) -> Message:
        """The large weights outside the batch become inputs, which onnxruntime does not pack."""
        absent = self._large - batch.present
        inputs = (
            onnx.value_info(name, t.message.number(onnx.DATA_TYPE), t.message.numbers(onnx.DIMS))
            for name, t in self.weights.items()
            if name in absent and name not in self._inputs
        )
        nodes = self._with_ancestors(batch.nodes)
        output = encode_fields((onnx.VALUE_NAME, max(nodes[-1].texts(onnx.NODE_OUTPUT))))
        ends = encode_fields(*((onnx.GRAPH_INPUT, i) for i in inputs), (onnx.GRAPH_OUTPUT, output))
        fields = b"".join(node.encode() for node in nodes) + ends
        read = {use.name for node in nodes for use in self._uses[node]} | self._inputs
        return Message.parse(self._without_nodes + self._graph_with(read - absent, fields))

    def whole_graph(self) -> bytes:
        """The graph with all its weights, and with a list of the forms that were stored."""
        listed = {f"{_PACKED}{n}": form for n, form in enumerate(sorted(self._forms.values()))}
        carrier = _form_carrier(listed, self._data) if listed else b""
        return self._without_weights + self._graph_with(self.weights, carrier)

    def store_forms(self, batch: Batch, saved: Message, file: Path) -> None:
        """Move the forms that onnxruntime saved for a batch from its file into the data file."""
        found = {}
        for tensor in external_tensors(saved, _PACKED.encode()):
            if tensor.name in batch.packed or tensor.name not in self._large:
                entries = tensor.entries.items()
                for key, *parts in (v.split("|") for k, v in entries if k.startswith(_PACKED)):
                    found[key] = [tuple(map(int, part.split(";")[:2])) for part in parts]
        for key, ranges in sorted(found.items(), key=lambda form: form[1], reverse=True):
            # A form with an empty part, as a depthwise QLinearConv has, cannot be loaded.
            if key not in self._forms and ranges and all(size for _, size in ranges):
                parts = [f"{self._data.add(Span(file, at, size))};{size};0" for at, size in ranges]
                self._forms[key] = "|".join([key, *parts])
                os.truncate(file, min(ranges)[0])  # So that the disk never holds both copies.

    def size_of(self, names: Iterable[str]) -> int:
        return sum(self.weights[name].size for name in names)

    def _graph_with(self, names: Container[str], more: bytes) -> bytes:
        # Protobuf joins this second `graph` field to the first. A reader that only wants the
        # weights, as every warm start does, can then skip the nodes.
        weights = b"".join(t.message.encode() for name, t in self.weights.items() if name in names)
        return encode_fields((onnx.MODEL_GRAPH, weights + more))

    def _with_ancestors(self, nodes: set[Message]) -> list[Message]:
        """onnxruntime picks a node's kernel by its types, which it infers from the inputs on."""
        needed, pending = set(), list(nodes)
        while pending:
            if (node := pending.pop()) not in needed:
                needed.add(node)
                pending += [
                    self._makers[u.name] for u in self._uses[node] if u.name in self._makers
                ]
        return [node for node in self._uses if node in needed]

    def _divide(self) -> Iterator[Batch]:
        readers = defaultdict(list)
        for node, uses in self._uses.items():
            for use in filter(self._may_pack, uses):
                readers[use.name].append((node, use.reader))
        # Each batch costs a load of the graph, and the largest weight sets the peak in any case.
        limit = max([BATCH, *(self.weights[name].size for name in readers)])
        batch = Batch(set(), set(), set())
        for name, pairs in readers.items():
            needed = {n for _, reader in pairs for n in reader.texts(onnx.NODE_INPUT)} & self._large
            if (
                batch.present
                and needed - batch.present
                and self.size_of(batch.present | needed) > limit
            ):
                yield batch
                batch = Batch(set(), set(), set())
            batch.packed.add(name)
            batch.present.update(needed)
            batch.nodes.update(node for node, _ in pairs)
        if batch.packed:
            yield batch

    def _may_pack(self, use: Use) -> bool:
        if use.name not in self.weights:
            return False
        is_half = self.weights[use.name].message.number(onnx.DATA_TYPE) == onnx.FLOAT16
        return is_half or use.operator not in _NEVER_PACKING  # A float16 Conv does pack.


def _form_carrier(forms: dict[str, str], data: DataFile) -> bytes:
    """The fields of a graph that add a tensor which lists the forms.

    Forms must lie in the file of the tensor that lists them, and the real weights lie elsewhere.
    onnxruntime drops a tensor that nothing reads, so this one gets a node that is never folded.
    """
    name = data.path.name
    fields = (onnx.DIMS, 16), (onnx.DATA_TYPE, onnx.FLOAT), (onnx.TENSOR_NAME, name)
    tensor = Message.parse(encode_fields(*fields), "Tensor")
    point_to(tensor, name, *data.append([bytes(64)])[1:], forms)
    ends = (onnx.NODE_INPUT, name), (onnx.NODE_OUTPUT, f"{name} is unused")
    node = encode_fields(*ends, (onnx.NODE_OP_TYPE, "RandomUniformLike"))
    return encode_fields((onnx.GRAPH_INITIALIZER, tensor.encode()), (onnx.GRAPH_NODE, node))

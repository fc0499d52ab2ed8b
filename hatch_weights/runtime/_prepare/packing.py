"""Divide a graph's weights into batches for packing, and tell onnxruntime of the packed forms.

Kernels such as MatMul's rearrange, or pack, their weight when a session starts. onnxruntime looks
each result up by its hash among the packed forms that the graph lists, and maps the one that it
finds. A form that it does not find costs private memory, and never changes an answer.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from .._graph import external_initializers, external_tensors, point_to
from .._message import Message
from .._names import Use, uses_in, value_names
from .._shared import onnx
from .._shared.wire import encode_fields
from .._store import Span
from .datafile import DataFile
from .fixes import inner_weights

BATCH = 32 << 20
SMALL = 64 << 10  # Weights under this size, such as biases and scales, can all be held at once.
PRODUCTS = {"MatMul", "FusedMatMul", "Gemm", "FusedGemm"}
# onnxruntime lists a form as `prepacked_N`: OpType+hash|offset;length;checksum|offset;...
_PACKED = "prepacked_"
# Weights that only these operators read need no batch, unless they are float16.
_NEVER_PACKING = {
    *("Add", "Mul", "Conv", "FusedConv", "DequantizeLinear", "Gather", "EmbedLayerNormalization"),
    "",  # A graph's output.
}


class Batch(NamedTuple):
    """The weights that onnxruntime packs in one load of the graph."""

    packed: set[str]  # The weights whose forms come from this batch.
    present: set[str]  # The large inputs of the nodes that read them, which a kernel may need.
    nodes: set[Message]  # The main graph's nodes that read them, or whose subgraphs do.


class Batches:
    """Takes a model apart for good, to make graphs that each have only some of its weights."""

    def __init__(self, model: Message, data: DataFile) -> None:
        self._data = data
        self._forms: dict[str, str] = {}  # By their hash.
        self._stored: set[str] = set()  # The weights that those forms belong to.
        self._main, *subgraphs = model.main_graph().graphs()
        self._homes = {graph: inner_weights(graph) for graph in subgraphs}
        self._homes[self._main] = external_initializers(self._main)
        self.weights = {t.name: t for weights in self._homes.values() for t in weights}
        self._large = {name for name, weight in self.weights.items() if weight.size >= SMALL}
        self._model, self._nodes = model, self._main.all(onnx.GRAPH_NODE)
        self._input_values = self._main.all(onnx.GRAPH_INPUT)
        # Only a node with subgraphs differs between batches, so the others are encoded once.
        self._encoded = {node: node.encode() for node in self._nodes if not node.own_graphs()}
        self._inputs = set(value_names(self._main, onnx.GRAPH_INPUT))
        self._keep_only(set())  # So that a node's uses include those of its subgraphs' weights.
        self._uses = {node: uses_in(node) for node in self._nodes}
        self._makers = {name: node for node in self._nodes for name in node.texts(onnx.NODE_OUTPUT)}
        self._readers: dict[str, list[tuple[Message, Use]]] = defaultdict(list)
        for node, uses in self._uses.items():
            for use in filter(self._may_pack, uses):
                self._readers[use.name].append((node, use))
        self.all = list(self._divide())

    def graph(self, batch: Batch) -> bytes:
        """The nodes that lead up to a batch. Other large weights become inputs, and go unpacked."""
        nodes, absent = self._with_ancestors(batch.nodes), self._large - batch.present
        read = {use.name for node in nodes for use in self._uses[node]}
        stand_ins = (self.weights[name] for name in sorted((read & absent) - self._inputs))
        inputs = (onnx.value_info(t.name, t.data_type, t.shape) for t in stand_ins)
        output = encode_fields((onnx.VALUE_NAME, max(nodes[-1].texts(onnx.NODE_OUTPUT))))
        self._keep_only((read | self._inputs) - absent)
        self._main.set(onnx.GRAPH_NODE, *(self._encoded.get(node, node) for node in nodes))
        self._main.set(onnx.GRAPH_INPUT, *self._input_values, *inputs)
        self._main.set(onnx.GRAPH_OUTPUT, output)
        return self._model.encode()

    def store_forms(self, batch: Batch, saved: Path) -> None:
        """Move the forms of a batch into the data file, from the graph that onnxruntime saved."""
        found, file = {}, saved.with_suffix(".data")
        for tensor in external_tensors(Message.parse(saved.read_bytes()), _PACKED.encode()):
            if tensor.name in batch.packed or tensor.name not in self._large:
                entries = tensor.entries.items()
                for key, *parts in (v.split("|") for k, v in entries if k.startswith(_PACKED)):
                    found[key] = [tuple(map(int, part.split(";")[:2])) for part in parts]
                    self._stored.add(tensor.name)
        for key, ranges in sorted(found.items(), key=lambda form: form[1], reverse=True):
            # A form with an empty part, as a depthwise QLinearConv has, cannot be loaded.
            if key not in self._forms and ranges and all(size for _, size in ranges):
                parts = [f"{self._data.add(Span(file, at, size))};{size};0" for at, size in ranges]
                self._forms[key] = "|".join([key, *parts])
                os.truncate(file, min(ranges)[0])  # So that the disk never holds both copies.
        saved.unlink()
        file.unlink(missing_ok=True)

    @property
    def are_forms_certain(self) -> bool:
        """Whether only float32 products pack, whose forms always load, and each has its form."""
        return all(
            name in self._stored
            and self.weights[name].data_type == onnx.FLOAT
            and all(use.operator in PRODUCTS for _, use in readers)
            for name, readers in self._readers.items()
            if name in self._stored or name in self._large
        )

    def size_of(self, names: Iterable[str]) -> int:
        return sum(self.weights[name].size for name in names)

    def _keep_only(self, names: set[str]) -> None:
        for graph, weights in self._homes.items():
            graph.remove(onnx.GRAPH_INITIALIZER, (weight.message for weight in weights))
            graph.add(onnx.GRAPH_INITIALIZER, *(t.message for t in weights if t.name in names))

    def list_of_forms(self) -> bytes:
        """A piece of graph with a tensor that lists the forms. They must lie in that tensor's file.

        onnxruntime drops a tensor that nothing reads, so this one gets a node that is never folded.
        """
        if not self._forms:
            return b""
        name = self._data.path.name
        fields = (onnx.DIMS, 16), (onnx.DATA_TYPE, onnx.FLOAT), (onnx.TENSOR_NAME, name)
        tensor = Message.parse(encode_fields(*fields), "Tensor")
        listed = {f"{_PACKED}{n}": form for n, form in enumerate(sorted(self._forms.values()))}
        point_to(tensor, name, *self._data.append([bytes(64)])[1:], listed)
        ends = (onnx.NODE_INPUT, name), (onnx.NODE_OUTPUT, f"{name} is unused")
        node = encode_fields(*ends, (onnx.NODE_OP_TYPE, "RandomUniformLike"))
        return encode_fields((onnx.GRAPH_NODE, node), (onnx.GRAPH_INITIALIZER, tensor.encode()))

    def _with_ancestors(self, nodes: set[Message]) -> list[Message]:
        """onnxruntime picks a node's kernel by its types, which it infers from the inputs on."""
        needed, pending = set(), list(nodes)
        while pending:
            if (node := pending.pop()) not in needed:
                needed.add(node)
                pending += filter(None, (self._makers.get(use.name) for use in self._uses[node]))
        return [node for node in self._nodes if node in needed]

    def _divide(self) -> Iterator[Batch]:
        # Each batch costs a load of the graph, and the largest weight sets the peak in any case.
        limit = max([BATCH, *(self.weights[name].size for name in self._readers)])
        batch = Batch(set(), set(), set())
        for name, readers in self._readers.items():
            needed = {n for _, u in readers for n in u.reader.texts(onnx.NODE_INPUT)} & self._large
            adds_to_others = batch.present and needed - batch.present
            if adds_to_others and self.size_of(batch.present | needed) > limit:
                yield batch
                batch = Batch(set(), set(), set())
            batch.packed.add(name)
            batch.present.update(needed)
            batch.nodes.update(node for node, _ in readers)
        if batch.packed:
            yield batch

    def _may_pack(self, use: Use) -> bool:
        if not (weight := self.weights.get(use.name)):
            return False
        return weight.data_type == onnx.FLOAT16 or use.operator not in _NEVER_PACKING

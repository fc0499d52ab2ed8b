"""The names of values in a graph: what defines them and what reads them, across subgraphs."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ._message import Message
from ._shared import onnx


class Use(NamedTuple):
    """One place that reads a value: an input of a node, or an output of a graph."""

    name: str
    reader: Message
    operator: str  # Empty for a graph's output.
    position: int
    depth: int = 0  # How many subgraphs down the reader lies.


def uses_by_name(graph: Message) -> defaultdict[str, list[Use]]:
    """Where each value of this graph, or of a graph around it, is read."""
    found = defaultdict(list)
    for node in graph.all(onnx.GRAPH_NODE):
        for use in uses_in(node):
            found[use.name].append(use)
    for position, name in enumerate(value_names(graph, onnx.GRAPH_OUTPUT)):
        found[name].append(Use(name, graph, "", position))
    return found


def uses_in(node: Message) -> list[Use]:
    """A node's inputs, and what its subgraphs take from outside."""
    operator, inputs = node.text(onnx.NODE_OP_TYPE), enumerate(node.texts(onnx.NODE_INPUT))
    uses = [Use(name, node, operator, position) for position, name in inputs if name]
    for graph in node.own_graphs():
        uses += (use._replace(depth=use.depth + 1) for use in _outer_uses(graph))
    return uses


def value_names(graph: Message, field_tag: int) -> list[str]:
    """The names of a graph's inputs or outputs."""
    return [value.text(onnx.VALUE_NAME) for value in graph.all(field_tag)]


def initializer_names(graph: Message) -> set[str]:
    """The names of a graph's own initializers, sparse ones included."""
    sparse = (t for s in graph.all(onnx.GRAPH_SPARSE) for t in s.all(onnx.SPARSE_VALUES))
    return {t.text(onnx.TENSOR_NAME) for t in (*graph.all(onnx.GRAPH_INITIALIZER), *sparse)}


def naming_fault(main: Message) -> str | None:
    """A name that does not mean exactly one thing. In a flat graph onnxruntime checks that."""
    if len(graphs := main.graphs()) == 1:
        return None
    if undefined := {use.name for use in _outer_uses(main)}:
        return f"nothing defines the name {min(undefined)!r}"
    for node in (node for graph in graphs for node in graph.all(onnx.GRAPH_NODE)):
        branches = node.own_graphs()
        taken = {use.name for graph in branches for use in _outer_uses(graph)}
        own = {name for branch in branches for g in branch.graphs() for name in _constants(g)}
        # onnxruntime counts a weight's uses by name. With two of one name it frees the wrong one
        # or hands a branch the other, and which it does depends on what is prepacked.
        if contested := taken & own:
            return f"{min(contested)!r} names one weight in a branch and another outside it"
    return None


def _outer_uses(graph: Message) -> Iterator[Use]:
    outputs = (name for node in graph.all(onnx.GRAPH_NODE) for name in node.texts(onnx.NODE_OUTPUT))
    own = {*initializer_names(graph), *value_names(graph, onnx.GRAPH_INPUT), *outputs}
    return (use for name, uses in uses_by_name(graph).items() if name not in own for use in uses)


def _constants(graph: Message) -> set[str]:
    nodes = (n for n in graph.all(onnx.GRAPH_NODE) if n.text(onnx.NODE_OP_TYPE) == "Constant")
    return initializer_names(graph) | {node.text(onnx.NODE_OUTPUT) for node in nodes}

"""What a prepared graph must pass before it enters the cache."""

from __future__ import annotations

from typing import NamedTuple

from .._shared import onnx
from .message import Message
from .runners import Interface


class UnprovenError(Exception):
    """What onnxruntime saved cannot be trusted to do what the source does."""


def require_same_interface(source: Interface, prepared: Interface) -> None:
    for kind, values in source.items():
        if prepared[kind] != values:
            names = [[name for name, *_ in side] for side in (prepared[kind], values)]
            raise UnprovenError(f"its {kind} come back as {names[0]} instead of {names[1]}")


def require_sound_names(model: Message) -> None:
    """Every name must mean one thing. In a flat graph onnxruntime sees to that as it loads."""
    if model.may_have_subgraphs:
        for graph in model.all(onnx.MODEL_GRAPH):
            if unresolved := _names_of(graph).outer:
                raise UnprovenError(f"nothing defines the name {min(unresolved)!r}")


def names_read_by(node: Message) -> set[str]:
    """Its inputs, and what its subgraphs take from outside."""
    return set(node.texts(onnx.NODE_INPUT)).union(*(_names_of(g).outer for g in node.own_graphs()))


class _Names(NamedTuple):
    outer: set[str]  # What a graph takes from the graphs around it.
    constants: set[str]  # Its own, and those of the graphs inside it.


def _names_of(graph: Message) -> _Names:
    sparse = (t for s in graph.all(onnx.GRAPH_SPARSE) for t in s.all(onnx.SPARSE_VALUES))
    constants = {t.text(onnx.TENSOR_NAME) for t in (*graph.all(onnx.GRAPH_INITIALIZER), *sparse)}
    defined = {"", *constants, *(v.text(onnx.VALUE_NAME) for v in graph.all(onnx.GRAPH_INPUT))}
    used = {value.text(onnx.VALUE_NAME) for value in graph.all(onnx.GRAPH_OUTPUT)}
    for node in graph.all(onnx.GRAPH_NODE):
        outputs = node.texts(onnx.NODE_OUTPUT)
        defined.update(outputs)
        used.update(node.texts(onnx.NODE_INPUT))
        if node.text(onnx.NODE_OP_TYPE) == "Constant":
            constants.update(outputs)
        if inner := [_names_of(subgraph) for subgraph in node.own_graphs()]:
            taken = set().union(*(names.outer for names in inner))
            own = set().union(*(names.constants for names in inner))
            # onnxruntime counts a weight's uses by name. With two of one name it frees the wrong
            # one or hands a branch the other, and which it does depends on what is prepacked.
            if contested := taken & own:
                raise UnprovenError(
                    f"{min(contested)!r} names one weight in a branch and another outside it"
                )
            used |= taken
            constants |= own
    return _Names(used - defined, constants)

"""Mend the graph that onnxruntime saves, which it often cannot itself load, run or share."""

from __future__ import annotations

from .._graph import external_initializers
from .._message import Message
from .._names import initializer_names, naming_fault, uses_by_name, uses_in, value_names
from .._shared import onnx
from .runner import Interface


class UnsoundError(Exception):
    """What onnxruntime saved cannot be trusted to do what the source does."""


def fix_saved_graph(model: Message, source: Message, interface: Interface) -> None:
    """`interface` is that of a session on the `source`."""
    main, original = model.main_graph(), source.main_graph()
    source_orders = set(map(_node_order, (original, *original.subgraphs())))
    subgraphs = list(main.subgraphs())
    for graph in subgraphs:
        _drop_repeated_initializers(graph)
    _drop_stale_inputs(main, interface)
    if fault := naming_fault(main):
        raise UnsoundError(fault)
    for number, graph in enumerate(subgraphs):
        _move_weights_out(graph, main, number)
    for graph in (main, *subgraphs):
        if _node_order(graph) not in source_orders:  # An unchanged graph is saved as it came.
            _restore_running_order(graph)
        _sort_by_name(graph, onnx.GRAPH_INITIALIZER, onnx.TENSOR_NAME)
        _sort_by_name(graph, onnx.GRAPH_VALUE_INFO, onnx.VALUE_NAME)
    _sort_by_name(model, onnx.MODEL_OPSET, onnx.OPSET_DOMAIN)


def _drop_repeated_initializers(graph: Message) -> None:
    """Some versions save each initializer of a subgraph twice. The later one is right."""
    saved = graph.all(onnx.GRAPH_INITIALIZER)
    last = {tensor.text(onnx.TENSOR_NAME): tensor for tensor in saved}
    graph.remove(set(saved).difference(last.values()))


def _drop_stale_inputs(graph: Message, interface: Interface) -> None:
    """IR 3 lists initializers as inputs too, and one that was optimized away stays listed."""
    wanted = {name for name, *_ in interface["inputs"]} | initializer_names(graph)
    graph.remove(v for v in graph.all(onnx.GRAPH_INPUT) if v.text(onnx.VALUE_NAME) not in wanted)


def _move_weights_out(graph: Message, main: Message, number: int) -> None:
    """Move a subgraph's weights to the main graph, under new names.

    There they can be packed in batches, and their file may have hard links, as uv gives it.
    """
    fixed = {*value_names(graph, onnx.GRAPH_INPUT), *value_names(graph, onnx.GRAPH_OUTPUT)}
    weights = [tensor for tensor in external_initializers(graph) if tensor.name not in fixed]
    uses = uses_by_name(graph) if weights else {}
    for weight in weights:
        name = f"{weight.name} of subgraph {number}"
        for use in uses.get(weight.name, ()):
            use.rename(name)
        weight.message.set(onnx.TENSOR_NAME, name)
    graph.remove(weight.message for weight in weights)
    main.parts.extend(weight.message for weight in weights)


def _node_order(graph: Message) -> tuple[str, ...]:
    nodes = (n for n in graph.all(onnx.GRAPH_NODE) if n.text(onnx.NODE_OP_TYPE) != "Constant")
    return tuple(node.text(onnx.NODE_OUTPUT) for node in nodes)


def _restore_running_order(graph: Message) -> None:
    """Order the nodes so that they run as they would in a session on the source.

    onnxruntime schedules depth first from the outputs, taking later nodes first, and saves the
    nodes as scheduled. Loaded again, the branches swap: every quantized weight is unpacked at the
    start of a run, and held until its turn. Scheduling them once more here swaps them back.
    """
    nodes = graph.all(onnx.GRAPH_NODE)
    makers = {name: n for n, node in enumerate(nodes) for name in node.texts(onnx.NODE_OUTPUT)}
    ordered, seen = [], set()
    pending = [(number, False) for number in range(len(nodes))]
    while pending:
        number, is_ready = pending.pop()
        if is_ready:
            ordered.append(nodes[number])
        elif number not in seen:
            seen.add(number)
            needed = sorted({makers[u.name] for u in uses_in(nodes[number]) if u.name in makers})
            pending += [(number, True), *((maker, False) for maker in needed)]
    graph.remove(nodes)
    graph.parts[:0] = ordered


def _sort_by_name(message: Message, field_tag: int, name_tag: int) -> None:
    """onnxruntime saves these in the order of a hash table, which differs in each process."""
    fields = message.all(field_tag)
    message.remove(fields)
    message.parts.extend(sorted(fields, key=lambda field: field.text(name_tag)))

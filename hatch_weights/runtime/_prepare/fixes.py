"""Mend the graph that onnxruntime saves, which it often cannot itself load, run or share."""

from .._graph import ExternalTensor, external_initializers
from .._message import Message
from .._names import initializer_names, naming_fault, uses_by_name, uses_in, value_names
from .._shared import onnx


class UnsoundError(Exception):
    """What onnxruntime saved cannot be trusted to do what the source does."""


def fix_saved_graph(model: Message, source: Message, inputs: set[str]) -> None:
    """`inputs` are those that a session on the `source` requires."""
    main = model.main_graph()
    graphs = main.graphs()
    for graph in graphs:  # Some versions save each initializer of a subgraph twice.
        latest = {t.text(onnx.TENSOR_NAME): t for t in graph.all(onnx.GRAPH_INITIALIZER)}
        graph.set(onnx.GRAPH_INITIALIZER, *latest.values())
    if model.number(onnx.MODEL_IR_VERSION) < 4:
        _upgrade_from_ir3(model, inputs)
    if fault := naming_fault(main):
        raise UnsoundError(fault)
    for number, (graph, depth) in enumerate(list(graphs.items())[1:]):
        _move_weights_out(graph, depth, main, f" of subgraph {number}")
    source_orders = set(map(_node_order, source.main_graph().graphs()))
    for graph in graphs:
        if _node_order(graph) not in source_orders:  # An unchanged graph is saved as it came.
            _restore_running_order(graph)
        _sort_by_name(graph, onnx.GRAPH_INITIALIZER, onnx.TENSOR_NAME)
        _sort_by_name(graph, onnx.GRAPH_VALUE_INFO, onnx.VALUE_NAME)
    _sort_by_name(model, onnx.MODEL_OPSET, onnx.OPSET_DOMAIN)


def inner_weights(subgraph: Message) -> list[ExternalTensor]:
    """The weights that are no input or output of their subgraph, and so can take any name."""
    ends = {*value_names(subgraph, onnx.GRAPH_INPUT), *value_names(subgraph, onnx.GRAPH_OUTPUT)}
    return [tensor for tensor in external_initializers(subgraph) if tensor.name not in ends]


def _upgrade_from_ir3(model: Message, inputs: set[str]) -> None:
    """IR 3 allows no initializers in a subgraph, yet that is how its Constants are saved.

    It also lists each initializer as an input, even one that was optimized away. From IR 4 on,
    such an initializer would not be a constant, so those inputs go.
    """
    model.set(onnx.MODEL_IR_VERSION, 4)
    for graph, depth in model.main_graph().graphs().items():
        listed = {value.text(onnx.VALUE_NAME): value for value in graph.all(onnx.GRAPH_INPUT)}
        constants = initializer_names(graph) if depth else listed.keys() - inputs
        graph.set(onnx.GRAPH_INPUT, *(v for name, v in listed.items() if name not in constants))


def _move_weights_out(graph: Message, depth: int, main: Message, suffix: str) -> None:
    """Give a subgraph's weights names of their own, and move them to the main graph if possible.

    Only there may they stay in the installed file, which has hard links if uv installed it. But a
    weight that is moved out of a reader's reach is no longer packed, and gives other last digits.
    """
    weights, moved = inner_weights(graph), []
    uses = uses_by_name(graph) if weights else {}
    for weight in weights:
        own = uses.get(weight.name, [])
        weight.message.set(onnx.TENSOR_NAME, weight.name + suffix)
        for use in own:
            inputs = use.reader.texts(onnx.NODE_INPUT)
            inputs[use.position] = weight.name
            use.reader.set(onnx.NODE_INPUT, *inputs)
        if all(depth + use.depth <= onnx.PACKING_REACH for use in own):
            moved.append(weight.message)
    graph.remove(onnx.GRAPH_INITIALIZER, moved)
    main.add(onnx.GRAPH_INITIALIZER, *moved)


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
    graph.set(onnx.GRAPH_NODE, *ordered)


def _sort_by_name(message: Message, field_tag: int, name_tag: int) -> None:
    """onnxruntime saves these in the order of a hash table, which differs in each process."""
    message.set(field_tag, *sorted(message.all(field_tag), key=lambda each: each.text(name_tag)))

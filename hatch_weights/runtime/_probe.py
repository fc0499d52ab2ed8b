"""The smallest models that show what some SessionOptions do, encoded without onnx."""

from collections.abc import Iterable, Sequence

from ._shared import onnx
from ._shared.wire import encode_fields

FUNCTION_SHAPE = [7, 0]


def with_dimensions(dimensions: Sequence[Sequence[str]] = ()) -> bytes:
    """One Identity node, whose input has these open dimensions unless the options fix them."""
    node = (onnx.NODE_INPUT, "x"), (onnx.NODE_OUTPUT, "y"), (onnx.NODE_OP_TYPE, "Identity")
    source = onnx.value_info("x", onnx.FLOAT, dimensions)
    return _model(["y"], (onnx.GRAPH_NODE, encode_fields(*node)), (onnx.GRAPH_INPUT, source))


def with_empty_initializers(names: Sequence[str]) -> bytes:
    """Each initializer is an output, and is empty unless the options replace it."""
    return _model(names, *((onnx.GRAPH_INITIALIZER, _empty_tensor(name)) for name in names))


def with_external_initializer() -> bytes:
    """onnxruntime looks for this initializer among the files that the options hold in memory."""
    tensor = _empty_tensor("y") + onnx.external_fields([("location", "."), ("length", "0")])
    return _model(["y"], (onnx.GRAPH_INITIALIZER, tensor))


def with_function(domain: str, name: str) -> bytes:
    """One node with no inputs, which calls a function that gives a tensor of `FUNCTION_SHAPE`.

    A custom operator of that name wins over the function, and then fails or gives something else.
    """
    value = (onnx.ATTRIBUTE_NAME, "value"), (onnx.ATTRIBUTE_TENSOR, _empty_tensor(""))
    attribute = onnx.NODE_ATTRIBUTE, encode_fields(*value, (onnx.ATTRIBUTE_TYPE, 4))
    constant = encode_fields((onnx.NODE_OUTPUT, "y"), (onnx.NODE_OP_TYPE, "Constant"), attribute)
    function = encode_fields(
        (onnx.FUNCTION_NAME, name),
        (onnx.FUNCTION_DOMAIN, domain),
        (onnx.FUNCTION_OUTPUT, "y"),
        (onnx.FUNCTION_NODE, constant),
        (onnx.FUNCTION_OPSET, onnx.opset("", 13)),
    )
    call = (onnx.NODE_OUTPUT, "y"), (onnx.NODE_OP_TYPE, name), (onnx.NODE_DOMAIN, domain)
    more = (onnx.MODEL_OPSET, onnx.opset(domain, 1000)), (onnx.MODEL_FUNCTION, function)
    return _model(["y"], (onnx.GRAPH_NODE, encode_fields(*call))) + encode_fields(*more)


def _empty_tensor(name: str) -> bytes:
    shape = ((onnx.DIMS, size) for size in FUNCTION_SHAPE)
    return encode_fields(*shape, (onnx.DATA_TYPE, onnx.FLOAT), (onnx.TENSOR_NAME, name))


def _model(outputs: Iterable[str], *fields: tuple[int, bytes]) -> bytes:
    listed = ((onnx.GRAPH_OUTPUT, encode_fields((onnx.VALUE_NAME, name))) for name in outputs)
    graph = encode_fields(*fields, (onnx.GRAPH_NAME, "probe"), *listed)
    opset = onnx.MODEL_OPSET, onnx.opset("", 13)
    return encode_fields((onnx.MODEL_IR_VERSION, 8), (onnx.MODEL_GRAPH, graph), opset)

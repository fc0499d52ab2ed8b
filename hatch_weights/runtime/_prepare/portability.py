"""Decide whether a prepared graph suits every CPU of its architecture, or only this one.

It does if the optimizer would have made the same graph on any of them. That is known for the
operators listed here. It is not so for 2D convolutions and pooling, which are laid out for the
width of the CPU's vectors, nor for quantized and float16 operators. These are left off the list
whether or not this CPU's optimizer touched them, since another CPU's might.
"""

from collections import Counter
from collections.abc import Iterable

from .._message import Message
from .._names import initializer_names, uses_by_name, value_names
from .._shared import onnx
from .._traits import number_types

# These give the same bits on every CPU, so the optimizer may compute them ahead for constants.
_EXACT = """
    Abs Add And ArgMax ArgMin Cast CastLike Ceil Clip Compress Concat Constant ConstantOfShape
    CumSum DepthToSpace Div Dropout Equal Expand EyeLike Flatten Floor Gather GatherElements
    GatherND Greater GreaterOrEqual Identity If IsInf IsNaN Less LessOrEqual Max Min Mod Mul Neg
    NonZero Not OneHot Or Pad Pow Range Reciprocal ReduceMax ReduceMin ReduceProd Relu Reshape Round
    ScatterElements ScatterND Shape Sign Size Slice SpaceToDepth Split Sqrt Squeeze Sub Sum Tile
    TopK Transpose Trilu Unsqueeze Where Xor
"""
# The last digits of these may depend on the CPU, but their kernel is chosen only when they run.
_CHOSEN_AT_RUN_TIME = """
    Atan Attention BatchNormalization BiasGelu ConcatFromSequence ConvTranspose Cos DFT Einsum Elu
    EmbedLayerNormalization Erf Exp FastGelu FusedGemm FusedMatMul GRU Gelu Gemm GroupQueryAttention
    HardSigmoid HardSwish InstanceNormalization LSTM LayerNormalization LeakyRelu Log LogSoftmax
    Loop LpNormalization MatMul MultiHeadAttention PRelu QuickGelu RMSNormalization RNN RandomNormal
    RandomNormalLike RandomUniform RandomUniformLike ReduceL1 ReduceL2 ReduceLogSumExp ReduceMean
    ReduceSum ReduceSumSquare Resize RotaryEmbedding STFT Scan Selu SequenceAt SequenceEmpty
    SequenceInsert Sigmoid SimplifiedLayerNormalization Sin SkipLayerNormalization
    SkipSimplifiedLayerNormalization Softmax Softplus SplitToSequence Tan Tanh
"""
_PORTABLE_UNLESS_2D = {"AveragePool", "Conv", "FusedConv", "MaxPool"}
_PORTABLE_DOMAINS = {"", "ai.onnx", "com.microsoft"}
_PORTABLE_TYPES = {*range(10), 11, 12, 13}  # Whole numbers, text, bool, float32 and float64.


def make_portable(model: Message, source: Message, config_entries: Iterable[str]) -> bool:
    """Whether the optimized `model` suits every CPU. It is changed a little if that makes it so."""
    if any(key.startswith(("ep.", "mlas.")) or "kernel" in key for key in config_entries):
        return False
    # The optimizer inlines functions under new names, so what it folded in them cannot be traced.
    if source.all(onnx.MODEL_FUNCTION) or not _has_only_portable_nodes(model.main_graph()):
        return False
    if not number_types(source) <= _PORTABLE_TYPES:
        return False
    main, original = model.main_graph(), source.main_graph()
    return all(
        _compute_at_run_time(node, main, original) for node in _inexact_folds(main, original)
    )


def _has_only_portable_nodes(main: Message) -> bool:
    known = {*_EXACT.split(), *_CHOSEN_AT_RUN_TIME.split()}
    for graph in main.graphs():
        weights = {t.text(onnx.TENSOR_NAME): t for t in graph.all(onnx.GRAPH_INITIALIZER)}
        for node in graph.all(onnx.GRAPH_NODE):
            operator = node.text(onnx.NODE_OP_TYPE)
            is_known = operator in known or (
                operator in _PORTABLE_UNLESS_2D and _kernel_rank(node, weights) in (1, 3)
            )
            if not is_known or node.text(onnx.NODE_DOMAIN) not in _PORTABLE_DOMAINS:
                return False
    return True


def _kernel_rank(node: Message, weights: dict[str, Message]) -> int | None:
    if shape := node.attributes().get("kernel_shape"):
        return len(shape.numbers(onnx.ATTRIBUTE_INTS))
    kernel = weights.get(node.texts(onnx.NODE_INPUT)[1])
    return len(kernel.numbers(onnx.DIMS)) - 2 if kernel else None


def _inexact_folds(main: Message, original: Message) -> list[Message]:
    """The source's nodes that the optimizer may have computed ahead, with this CPU's rounding."""
    removed = Counter(map(_identity, _nodes_in(original))) - Counter(
        map(_identity, _nodes_in(main))
    )
    constants = {""}.union(*map(initializer_names, original.graphs()))
    variables = {n for g in original.graphs() for n in value_names(g, onnx.GRAPH_INPUT)} - constants
    exact, found = set(_EXACT.split()), []
    for node in _nodes_in(original):
        operator, inputs = node.text(onnx.NODE_OP_TYPE), node.texts(onnx.NODE_INPUT)
        # A shape may be known although the values are not. CastLike reads only a type.
        needed = {"Shape": [], "Size": [], "CastLike": inputs[:1]}.get(operator, inputs)
        # onnxruntime also takes nodes out of order. An input that is yet to come may be constant.
        if variables.isdisjoint(needed):
            if operator not in exact and removed[_identity(node)]:
                found.append(node)
        else:
            variables.update(set(node.texts(onnx.NODE_OUTPUT)) - constants)
    return found


def _compute_at_run_time(node: Message, main: Message, original: Message) -> bool:
    """Undo the folding of a node with one small input, if nothing else was made of its result."""
    inputs, result = node.texts(onnx.NODE_INPUT), node.text(onnx.NODE_OUTPUT)
    before, after = (
        {t.text(onnx.TENSOR_NAME): t for t in graph.all(onnx.GRAPH_INITIALIZER)}
        for graph in (original, main)
    )
    if len(inputs) != 1 or inputs[0] in after or inputs[0] not in before or result not in after:
        return False
    readers, same_readers = (
        sorted((u.operator, u.depth, u.reader.texts(onnx.NODE_INPUT)) for u in uses if u.operator)
        for uses in (uses_by_name(original)[result], uses_by_name(main)[result])
    )
    is_arithmetic = all(operator in ("Add", "Div", "Mul", "Sub") for operator, *_ in readers)
    if readers != same_readers or not is_arithmetic or before[inputs[0]].raw(onnx.EXTERNAL_DATA):
        return False
    main.remove(onnx.GRAPH_INITIALIZER, [after[result]])
    main.add(onnx.GRAPH_INITIALIZER, before[inputs[0]])
    main.set(onnx.GRAPH_NODE, node, *main.all(onnx.GRAPH_NODE))
    return True


def _nodes_in(main: Message) -> list[Message]:
    return [node for graph in main.graphs() for node in graph.all(onnx.GRAPH_NODE)]


def _identity(node: Message) -> tuple[str, str]:
    return node.text(onnx.NODE_OP_TYPE), node.text(onnx.NODE_OUTPUT)

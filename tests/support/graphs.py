"""Graphs that onnxruntime runs and yet saves badly: made by hand, and made from a seed."""

import itertools
import random

import ml_dtypes
import numpy as np
import onnxruntime
from onnx import TensorProto, helper

from tests.support.models import floats, graph, info, node, tensor

WIDTH = 32
# A line of code for a process that measures itself.
PRIVATE_MEMORY = (
    "private_memory = lambda: "
    "int(open('/proc/self/status').read().split('RssAnon:')[1].split()[0]) << 10"
)


def assemble(nodes, weights, width=WIDTH, outputs=("y",), ir=10, x=None, opset=13):
    """A model of `x` and, if it has branches, the conditions `c` and `d`."""
    inputs = [x or info("x", [1, width])]
    if any(each.op_type in ("If", "Loop") for each in nodes):
        inputs += [info(name, [], TensorProto.BOOL) for name in "cd"]
    if ir < 4:
        inputs += [info(each.name, list(each.dims), each.data_type) for each in weights]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    main = graph(nodes, weights, inputs, outputs)
    return helper.make_model(main, ir_version=ir, opset_imports=opsets)


def branch(name, weights=(), before=(), weight="w"):
    return graph([*before, node("MatMul", ["x", weight], [name])], weights, outputs=[name])


def choice(then, otherwise, weights=(), width=WIDTH, before=()):
    nodes = [*before, node("If", ["c"], ["y"], then_branch=then, else_branch=otherwise)]
    return assemble(nodes, weights, width, ["y", *(each.output[0] for each in before)])


def square(seed, name="w", width=WIDTH):
    return tensor(name, floats(width, width, seed=seed))


def weights_in_branches():
    return choice(branch("t", [square(1)]), branch("e", [square(2)]))


def contested_name():
    before = [node("MatMul", ["x", "w"], ["z"])]
    return choice(branch("t", [square(2)]), branch("e"), [square(1)], before=before)


def twins_in_branches(width):
    """The shape of a merged decoder, whose branches each transpose the same embedding."""
    then, otherwise = (
        branch(n, before=[node("Transpose", ["w"], [f"{n}w"])], weight=f"{n}w") for n in "te"
    )
    return choice(then, otherwise, [square(1, width=width)], width)


def nested_product(depth, is_transposed, width=256):
    """A MatMul two subgraphs down, whose weight belongs to the graph at `depth`."""
    nodes, weights = [[], [], [node("MatMul", ["x", "w"], ["t2"])]], [[], [], []]
    weights[depth].append(square(1, "u" if is_transposed else "w", width))
    if is_transposed:
        nodes[depth].insert(0, node("Transpose", ["u"], ["w"]))
    for level, condition in ((2, "d"), (1, "c")):
        then = graph(nodes[level], weights[level], outputs=[f"t{level}"])
        otherwise = graph([node("Neg", ["x"], [f"e{level}"])], outputs=[f"e{level}"])
        branches = {"then_branch": then, "else_branch": otherwise}
        nodes[level - 1].append(node("If", [condition], [f"t{level - 1}"], **branches))
    return assemble(nodes[0], weights[0], width, ["t0"])


def ir3_with_equal_constants():
    nodes = [node("Mul", ["x", "scale"], ["a"]), node("MatMul", ["a", "w"], ["b"])]
    nodes += [node("Relu", ["b"], ["r"]), node("Add", ["r", "shift"], ["y"])]
    twos = [tensor(name, [2], np.float32) for name in ("scale", "shift")]
    return assemble(nodes, [*twos, square(1)], ir=3)


def depthwise_quantized(channels=256):
    kernel = np.random.default_rng(0).integers(0, 255, (channels, 1, 3, 3), np.uint8)
    weights = [tensor("s", 0.5, np.float32), tensor("z", 128, np.uint8), tensor("w", kernel)]
    inputs = ["q", "s", "z", "w", "s", "z", "s", "z"]
    nodes = [
        node("QuantizeLinear", ["x", "s", "z"], ["q"]),
        node("QLinearConv", inputs, ["r"], group=channels, pads=[1] * 4),
        node("DequantizeLinear", ["r", "s", "z"], ["y"]),
    ]
    return assemble(nodes, weights, x=info("x", [1, channels, 4, 4]))


def quantized_weights_only(layers=6, channels=64):
    """Each layer unpacks its weight at every run."""
    nodes, weights, value = [], [tensor("s", 0.01, np.float32)], "x"
    for n in range(layers):
        kernel = np.random.default_rng(n).integers(-9, 9, (channels, channels, 1, 1), np.int8)
        weights.append(tensor(f"q{n}", kernel))
        nodes.append(node("DequantizeLinear", [f"q{n}", "s"], [f"w{n}"]))
    for n in range(layers):
        nodes.append(node("Conv", [value, f"w{n}"], [value := f"v{n}"]))
    return assemble(nodes, weights, outputs=[value], x=info("x", [1, channels, 4, 4]))


def convolution():
    weights = [tensor("w", floats(64, 64, 3, 3))]
    return assemble([node("Conv", ["x", "w"], ["y"])], weights, x=info("x", [1, 64, 8, 8]))


def halves(width=256):
    """float16 weights, in a model whose input and output are float32."""
    nodes = [node("Cast", ["x"], ["h"], to=TensorProto.FLOAT16), node("MatMul", ["h", "w"], ["m"])]
    nodes.append(node("Cast", ["m"], ["y"], to=TensorProto.FLOAT))
    return assemble(nodes, [tensor("w", floats(width, width), np.float16)], width)


def four_bit(width=256):
    return assemble(*_four_bit("x", "y", "w", 0, width), width)


def int8(width=256):
    return assemble(*_int8("x", "y", "w", 0, width), width)


def _four_bit(source, result, name, seed, width):
    packed = np.random.default_rng(seed).integers(0, 256, (width, width // 32, 16), np.uint8)
    scales = np.full(width * width // 32, 0.02, np.float32)
    settings = {"K": width, "N": width, "bits": 4, "block_size": 32, "domain": "com.microsoft"}
    nodes = [node("MatMulNBits", [source, name, f"{name}s"], [result], **settings)]
    return nodes, [tensor(name, packed), tensor(f"{name}s", scales)]


def _int8(source, result, name, seed, width):
    values = np.random.default_rng(seed).integers(-60, 60, (width, width), np.int8)
    inputs = [source, name, f"{name}s"]
    nodes = [node("DynamicQuantizeMatMul", inputs, [result], domain="com.microsoft")]
    return nodes, [tensor(name, values), tensor(f"{name}s", [0.005], np.float32)]


def _dequantized(source, result, name, seed, width, dtype=np.int8):
    values = np.random.default_rng(seed).integers(-7, 7, (width, width)).astype(dtype)
    nodes = [node("DequantizeLinear", [name, f"{name}s"], [f"{name}f"])]
    nodes.append(node("MatMul", [source, f"{name}f"], [result]))
    return nodes, [tensor(name, values), tensor(f"{name}s", 0.03, np.float32)]


def _dequantized_nibbles(*arguments):
    return _dequantized(*arguments, ml_dtypes.int4)


class Generated:
    """A chain of random layers, with nested If and Loop, reused names, twins and quantization."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._numbers = itertools.count()
        self._ir = self._random.choice([3, 3, 4, 6, 7, 8, 9, 10])
        self._width = self._random.choice([WIDTH, 128])  # Only large weights go into batches.
        self._quantized = [_int8, _four_bit, _dequantized] + [_dequantized_nibbles] * (self._ir > 9)
        nodes, weights, last = self._chain("x", [], depth=0)
        nodes.append(node("Identity", [last], ["y"]))
        opset = 21 if self._ir > 9 else 13
        self.proto = assemble(nodes, weights, self._width, ir=self._ir, opset=opset)

    def _name(self):
        return f"v{next(self._numbers)}"

    def _chain(self, value, outer, depth):
        nodes, weights, own = [], [], []
        kinds = ["matmul", "matmul", "transposed", "gemm", "scale", "quantized", "quantized"]
        for _ in range(self._random.randint(1, 4 - depth)):
            kind = self._random.choice(kinds + ["if", "if", "loop"] * (depth < 2))
            result, name, seed = self._name(), self._name(), self._random.randrange(3)
            if kind in ("matmul", "transposed"):
                name = self._matrix(weights, own, outer, nodes)
                if kind == "transposed":
                    nodes.append(node("Transpose", [name], [name := self._name()]))
                nodes.append(node("MatMul", [value, name], [result]))
            elif kind == "gemm":
                inputs = [value, self._matrix(weights, own, outer, nodes)]
                nodes.append(node("Gemm", inputs, [result], transB=seed % 2))
            elif kind == "scale":
                weights.append(tensor(name, [self._random.choice([1, 2, 2])], np.float32))
                nodes.append(node(self._random.choice(["Mul", "Add"]), [value, name], [result]))
            elif kind == "quantized":
                layer = self._random.choice(self._quantized)(value, result, name, seed, self._width)
                nodes += layer[0]
                weights += layer[1]
            elif kind == "if":
                then, otherwise = (self._body(value, outer + own, depth) for _ in "te")
                condition = self._random.choice("cd")
                nodes.append(
                    node("If", [condition], [result], then_branch=then, else_branch=otherwise)
                )
            else:
                weights.append(tensor(name, 2, np.int64))
                body = self._body(self._name(), outer + own, depth, is_loop=True)
                nodes.append(node("Loop", [name, "", value], [result], body=body))
            nodes.append(node("Tanh", [result], [value := self._name()]))
        return nodes, weights, value

    def _matrix(self, weights, own, outer, nodes):
        """The name of a weight: one in scope, or a new one that may share its name or values."""
        if own + outer and self._random.random() < 0.4:
            return self._random.choice(own + outer)
        name = self._random.choice(["w", "u", self._name(), self._name()])
        if name in own or any(name in each.input for each in nodes):
            name = self._name()
        own.append(name)
        weights.append(square(self._random.randrange(3), name, self._width))
        return name

    def _body(self, value, outer, depth, is_loop=False):
        nodes, weights, last = self._chain(value, outer, depth + 1)
        if self._ir < 4 or self._random.random() < 0.3:  # IR 3 has no initializers in a branch.
            nodes[:0] = [node("Constant", [], [each.name], value=each) for each in weights]
            weights = []
        inputs, outputs = [], [info(last, [1, self._width])]
        if is_loop:
            count, going, still = self._name(), self._name(), self._name()
            nodes.append(node("Identity", [going], [still]))
            inputs = [info(count, [], TensorProto.INT64), info(going, [], TensorProto.BOOL)]
            inputs.append(info(value, [1, self._width]))
            outputs.insert(0, info(still, [], TensorProto.BOOL))
        return graph(nodes, weights, inputs, outputs)


def behaviour(session):
    """A session's inputs and outputs, and its answers on every path. Takes a proto too."""
    if not isinstance(session, onnxruntime.InferenceSession):
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        model = session.SerializeToString() if hasattr(session, "graph") else str(session)
        session = onnxruntime.InferenceSession(model, options)
    inputs = session.get_inputs()
    interface = [(each.name, each.type, each.shape) for each in inputs]
    interface += [(each.name, each.type) for each in session.get_outputs()]
    answers = []
    for conditions in itertools.product([True, False], repeat=len(inputs[1:])):
        feed = {
            each.name: np.array(flag) for each, flag in zip(inputs[1:], conditions, strict=True)
        }
        answers += session.run(None, {"x": floats(*inputs[0].shape), **feed})
    return interface, np.concatenate([answer.ravel() for answer in answers])


def assert_same(session, source, label="", *, is_exact=False):
    """Unless `is_exact`, the answers may differ by float32 rounding."""
    (interface, answers), (wanted_interface, wanted) = behaviour(session), behaviour(source)
    assert interface == wanted_interface, label
    tolerance = 0 if is_exact else 1e-4 * np.abs(wanted).max()
    np.testing.assert_allclose(answers, wanted, rtol=0, atol=tolerance, err_msg=label)

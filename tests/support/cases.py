"""Awkward but valid models. Each case gives a model and the tensors that must stay inline."""

import numpy as np
from onnx import TensorProto, helper

from hatch_weights.runtime._shared.wire import delimited, tag, varint
from tests.support.models import ORT_VERSION, floats, function, graph, info, model, node, tensor

RUNNABLE = {}
OTHERS = {}


def case(table):
    return lambda make: table.setdefault(make.__name__, make)


def ints(name, *values):
    return tensor(name, values, np.int64)


def constant(name, values):
    return node("Constant", [], [name], value=tensor(name, values))


def add(name="w", output="y"):
    return node("Add", ["x", name], [output])


def branch(then, otherwise, output="y"):
    """An If whose condition is not known until it runs."""
    return [
        node("ReduceMax", ["x"], [f"{output}.top"], keepdims=0),
        node("Cast", [f"{output}.top"], [f"{output}.if"], to=TensorProto.BOOL),
        node("If", [f"{output}.if"], [output], then_branch=then, else_branch=otherwise),
    ]


def _adding(seed, name="w"):
    return graph([add(name, "z")], [tensor(name, floats(2, 4, seed=seed))], outputs=["z"])


@case(RUNNABLE)
def unnamed_constant():
    value = node("Constant", [], ["w"], value=tensor(None, floats(2, 4)))
    return model([value, add()]), set()


@case(RUNNABLE)
def same_name_in_both_branches():
    return model(branch(_adding(1), _adding(2))), set()


@case(RUNNABLE)
def constants_in_branches():
    bodies = (
        graph([constant("c", floats(4, seed=s)), add("c", "z")], outputs=["z"]) for s in (1, 2)
    )
    return model(branch(*bodies)), set()


@case(RUNNABLE)
def loop_body():
    inputs = [info("i", [], TensorProto.INT64), info("go", [], TensorProto.BOOL), info("v")]
    nodes = [node("Identity", ["go"], ["on"]), node("Add", ["v", "w"], ["z"])]
    outputs = [info("on", [], TensorProto.BOOL), "z"]
    body = graph(nodes, [tensor("w", floats(2, 4))], inputs, outputs)
    return model(
        [node("Loop", ["n", "", "x"], ["y"], body=body)], [tensor("n", 3, np.int64)]
    ), set()


@case(RUNNABLE)
def scan_body():
    body = graph(
        [node("Add", ["row", "w"], ["z"])], [tensor("w", floats(4))], [info("row", [4])], ["z"]
    )
    return model([node("Scan", ["x"], ["y"], body=body, num_scan_inputs=1)]), set()


@case(RUNNABLE)
def constant_in_function():
    local = function("F", ["x"], ["y"], [constant("w", floats(4)), add()])
    return model([node("F", ["x"], ["y"], domain="local")], functions=[local]), set()


@case(RUNNABLE)
def initializer_in_a_functions_subgraph():
    local = function("F", ["x"], ["y"], branch(_adding(1, "a"), _adding(2, "b")))
    return model([node("F", ["x"], ["y"], domain="local")], functions=[local]), {"a", "b"}


def _function_of_attribute(**declaration):
    value = node("Constant", [], ["w"])
    value.attribute.add(name="value", type=4, ref_attr_name="weight")
    return function("F", ["x"], ["y"], [value, add()], **declaration)


@case(RUNNABLE)
def default_attribute_of_function():
    default = helper.make_attribute("weight", tensor("d", floats(4)))
    local = _function_of_attribute(attribute_protos=[default])
    return model([node("F", ["x"], ["y"], domain="local")], functions=[local]), {"d"}


@case(RUNNABLE)
def attribute_of_call():
    call = node("F", ["x"], ["y"], domain="local", weight=tensor("d", floats(4)))
    return model([call], functions=[_function_of_attribute(attributes=["weight"])]), {"d"}


@case(RUNNABLE)
def attribute_of_another_operator():
    fill = node("ConstantOfShape", ["s"], ["w"], value=tensor("v", floats(1)))
    return model([fill, add()], [ints("s", 2, 4)]), {"v", "s"}


@case(RUNNABLE)
def constant_as_list():
    return model([node("Constant", [], ["w"], value_floats=floats(4).tolist()), add()]), set()


def _sparse():
    return helper.make_sparse_tensor(tensor("w", floats(2)), ints("at", 1, 6), [2, 4])


@case(RUNNABLE)
def sparse_initializer():
    proto = model([add()])
    proto.graph.sparse_initializer.append(_sparse())
    return proto, {"w", "at"}


@case(OTHERS)
def sparse_constant():
    return model([node("Constant", [], ["w"], sparse_value=_sparse()), add()]), {"w", "at"}


@case(RUNNABLE)
def training_info():
    proto = model()
    proto.training_info.add().algorithm.CopyFrom(
        graph([constant("y", floats(4))], [tensor("t", floats(4))])
    )
    return proto, {"t", "y"}


@case(RUNNABLE)
def strings_scalars_empties_and_odd_names():
    names = ["../up", "a b\n", "重み", "location"]
    odd = [tensor(name, floats(4, seed=i)) for i, name in enumerate(names)]
    others = [tensor("s", ["a", "é" * 40]), tensor("e", floats(0, 3)), tensor("w", 2, np.float32)]
    return model([add()], odd + others), {"s", "e"}


@case(RUNNABLE)
def initializer_that_is_an_input_and_an_output():
    proto = model([add()], [tensor("w", floats(4))], outputs=["y", "w"], opset=8)
    proto.graph.input.append(info("w", [4]))
    proto.ir_version = 3
    return proto, set()


@case(RUNNABLE)
def metadata_and_unknown_fields():
    unknown = (
        delimited(tag(999), b"later") + varint(tag(998, 3)) + b"\x08\x01" + varint(tag(998, 4))
    )
    proto = model([constant("c", floats(4)), add()], [tensor("w", floats(4, seed=1))])
    weight = proto.graph.initializer[0]
    weight.doc_string = "kept"
    for part in (proto, proto.graph, proto.graph.node[0], weight):
        part.metadata_props.add(key="k", value="v")
        part.MergeFromString(unknown)
    return proto, set()


@case(RUNNABLE)
def shape_inputs():
    nodes = [
        node("Reshape", ["x", "shape"], ["a"]),
        node("Slice", ["a", "from", "to", "axes"], ["b"]),
        node("Tile", ["b", "times"], ["c"]),
        node("Pad", ["c", "pads", "fill"], ["d"]),
        node("Resize", ["d", "", "scales"], ["e"]),
        constant("last", np.array([1])),
        node("ReduceSum", ["e", "last"], ["y"]),
    ]
    read = [
        ints("shape", 4, 2),
        ints("from", 1),
        ints("to", 3),
        ints("axes", 0),
        ints("times", 1, 2),
    ]
    read += [ints("pads", 0, 1, 0, 1), tensor("scales", [1, 2], np.float32)]
    return model(nodes, [*read, tensor("fill", 7, np.float32)]), {t.name for t in read} | {"last"}


@case(RUNNABLE)
def twin_of_a_shape_input():
    nodes = [
        node("Cast", ["x"], ["i"], to=TensorProto.INT64),
        node("Equal", ["i", "twin"], ["e"]),
        node("Unsqueeze", ["e", "axes"], ["u"]),
        node("Cast", ["u"], ["y"], to=TensorProto.FLOAT),
    ]
    return model(nodes, [ints("twin", 1), ints("axes", 1)]), {"twin", "axes"}


@case(RUNNABLE)
def constant_condition():
    choice = node("If", ["c"], ["y"], then_branch=_adding(1), else_branch=_adding(2))
    return model([choice], [tensor("c", True)]), {"c"}


def _split(sizes="sizes", source="x", output="y"):
    return node("Split", [source, sizes], [output, *(f"{output}{i}" for i in range(199))], axis=1)


def _sizes(name="s", dtype=np.int64):
    return tensor(name, np.ones(200), dtype)


def _through(*nodes, more=(), **arguments):
    proto = model([*nodes, _split()], [_sizes(), *more], x=(2, 200), **arguments)
    return proto, {"s", *(t.name for t in more)}


@case(RUNNABLE)
def long_shape_input_through_identity_and_cast():
    return _through(node("Identity", ["s"], ["t"]), node("Cast", ["t"], ["sizes"], to=7))


@case(RUNNABLE)
def long_shape_input_through_arithmetic_that_is_optimized_away():
    return _through(node("Mul", ["s", "one"], ["sizes"]), more=[ints("one", 1)])


@case(RUNNABLE)
def long_shape_input_as_function_argument():
    inner = function("Inner", ["v", "n"], ["z"], [_split("n", "v", "z")])
    outer = function("Outer", ["a", "b"], ["c"], [node("Inner", ["a", "b"], ["c"], domain="local")])
    call = node("Outer", ["x", "s"], ["y"], domain="local")
    return model([call], [_sizes()], x=(2, 200), functions=[inner, outer]), {"s"}


@case(RUNNABLE)
def long_shape_input_as_function_result():
    local = function("F", [], ["s"], [constant("s", np.ones(200, np.int64))])
    call = node("F", [], ["sizes"], domain="local")
    return model([call, _split()], x=(2, 200), functions=[local]), {"s"}


@case(RUNNABLE)
def long_shape_input_from_outer_scope_beside_a_namesake():
    splitting = graph([_split("s", output="z")], outputs=["z"])
    own = graph([add("w", "z")], [tensor("w", floats(200))], outputs=["z"])
    return model(branch(splitting, own), [_sizes()], x=(2, 200)), {"s"}


@case(RUNNABLE)
def shape_gathered_from_a_large_table():
    nodes = [node("Gather", ["table", "pick"], ["shape"]), node("Reshape", ["x", "shape"], ["y"])]
    return model(nodes, [ints("table", *range(500)), ints("pick", 4, 2)]), {"pick"}


@case(RUNNABLE if ORT_VERSION >= (1, 28) else OTHERS)  # Earlier ones crash even on the source.
def contrib_operators_that_read_their_inputs():
    def contrib(op, inputs, output):
        return node(op, inputs, [output], domain="com.microsoft")

    nodes = [
        contrib("Range", ["start", "stop", "step"], "r"),
        add("r", "a"),
        contrib("ExpandDims", ["a", "axis"], "b"),
        contrib("Pad", ["b", "pads"], "c"),
        contrib("ConvTransposeWithDynamicPads", ["c", "kernel", "edges"], "y"),
    ]
    read = [tensor(n, v, np.float32) for n, v in (("start", 0), ("stop", 4), ("step", 1))]
    read += [tensor("axis", 0, np.int32), ints("pads", 0, 0, 1, 0, 0, 1), ints("edges", 1, 1)]
    return model(nodes, [*read, tensor("kernel", floats(2, 1, 3))]), {t.name for t in read}


def tree_ensemble(trees=3000):
    each, zeros = list(range(trees)), [0] * trees
    tree = node(
        "TreeEnsembleRegressor",
        ["x"],
        ["y"],
        domain="ai.onnx.ml",
        n_targets=1,
        nodes_modes=["LEAF"] * trees,
        nodes_values=floats(trees).tolist(),
        target_weights=floats(trees, seed=1).tolist(),
        **dict.fromkeys(["nodes_treeids", "target_treeids"], each),
        **dict.fromkeys(
            ["nodes_nodeids", "nodes_featureids", "target_ids", "target_nodeids"], zeros
        ),
        **dict.fromkeys(["nodes_truenodeids", "nodes_falsenodeids"], zeros),
    )
    return model([tree]), set()


RUNNABLE["tree_ensemble"] = tree_ensemble

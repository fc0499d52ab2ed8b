import weakref

import ml_dtypes
import numpy as np
import onnx
import pytest

from hatch_weights import WeightsError, externalize, write_model
from tests.support import models
from tests.support.apps import snapshot
from tests.support.models import floats, model, node, tensor

pytestmark = pytest.mark.fast


@pytest.fixture
def result(tmp_path):
    return tmp_path / "out/model.onnx"


def test_the_output_is_what_externalize_would_write(result, tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Reshape", ["a", "shape"], ["y"])]
    own = [tensor("own", floats(400))]
    arrays = {
        "w": floats(4, 300),
        "shape": np.array([20, 30]),
        "tied": floats(4, 300),
        "own2": floats(400),
    }
    given = model(nodes, own)
    untouched = given.SerializeToString()
    report = write_model(given, arrays, result, min_tensor_size=0, shard_size=5000)

    whole = model(nodes, own + [tensor(name, array) for name, array in arrays.items()])
    source = models.save(whole, tmp_path / "whole.onnx")
    assert report == externalize(
        source, tmp_path / "same/model.onnx", min_tensor_size=0, shard_size=5000
    )
    assert snapshot(result.parent) == snapshot(tmp_path / "same")
    assert models.run(result) == models.run(source)
    assert given.SerializeToString() == untouched


def test_each_array_is_released_before_the_next_is_asked_for(result):
    alive = []

    def make(size):
        assert not any(reference() is not None for reference in alive)
        array = floats(size)
        alive.append(weakref.ref(array))
        return array

    write_model(model(), ((f"w{size}", make(size)) for size in (4, 5000, 400_000, 9)), result)
    assert len(alive) == 4


@pytest.mark.parametrize(
    "array",
    [
        floats(700, 800).T,
        floats(3, 700_000)[::-1, ::2],
        floats(900).astype(">f8"),
        (floats(300) + 1j).astype(">c8"),
        np.broadcast_to(np.int16(7), (1200, 1200)),
        floats(999).astype(ml_dtypes.bfloat16),
        (np.arange(2_500_001) % 7).astype(ml_dtypes.int4),
        floats(5000) > 0,
        np.float32(3),
        floats(0, 4),
        np.array([["a", "é"]]),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_arrays_of_any_layout_keep_their_values(array, result):
    write_model(model(), [("w", array)], result)
    stored = onnx.numpy_helper.to_array(onnx.load(result).graph.initializer[0])
    assert stored.shape == array.shape
    assert (stored == array).all()


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ([("a", floats(4)), ("a", floats(4))], "'a' is repeated"),
        ([("own", floats(4))], "'own' is repeated"),
        ([("", floats(4))], "no usable name"),
        ([("t", np.array(["2020"], "datetime64[Y]"))], "which ONNX lacks"),
        ([("o", np.array([None]))], "objects other than strings"),
    ],
)
def test_bad_tensors_are_refused(tensors, cause, result):
    with pytest.raises(WeightsError, match=cause):
        write_model(model(initializers=[tensor("own", floats(4))]), tensors, result)
    assert snapshot(result.parent) == {}


@pytest.mark.parametrize("error", [FileNotFoundError("theirs"), KeyboardInterrupt()])
def test_an_error_in_the_generator_passes_through_and_harms_nothing(error, result):
    write_model(model(), {"w": floats(5000)}, result)
    before = snapshot(result.parent)

    def failing():
        yield "w", floats(5000, seed=1)
        raise error

    with pytest.raises(type(error)) as caught:
        write_model(model(), failing(), result)
    assert caught.value is error
    assert snapshot(result.parent) == before

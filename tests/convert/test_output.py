import mmap
import os
import sys

import pytest

from hatch_weights import WeightsError, externalize
from hatch_weights._content import Content, SourceFile
from tests.support import needs
from tests.support.apps import python, snapshot
from tests.support.models import meaning, mlp, save, save_external

pytestmark = pytest.mark.fast


@pytest.fixture
def earlier(tmp_path):
    """A sharded output, and another model to convert over it."""
    result = tmp_path / "out/model.onnx"
    externalize(save(mlp(64, 64, 64), tmp_path / "old.onnx"), result, shard_size=20_000)
    return save(mlp(64, 64, 64, seed=5), tmp_path / "new.onnx"), result


def test_stale_shards_go_with_the_output_they_belonged_to(earlier):
    source, result = earlier
    externalize(source, result)
    assert sorted(os.listdir(result.parent)) == ["model.onnx", "model.onnx.data"]


@needs.rlimits
def test_a_full_disk_leaves_the_earlier_output(earlier):
    before = snapshot(earlier[1].parent)
    code = """
        import resource, sys, hatch_weights
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        hatch_weights.externalize(*sys.argv[1:])
    """
    assert "model.onnx cannot be written" in python(code, *earlier, ok=False).output
    assert snapshot(earlier[1].parent) == before


@pytest.mark.parametrize("step", range(5))
@pytest.mark.parametrize("event", ["os.kill(os.getpid(), 9)", "1 / 0"], ids=["kill", "error"])
def test_no_interruption_pairs_a_graph_with_other_data(event, step, earlier):
    source, result = earlier
    before = meaning(result)
    code = f"""
        import itertools, os, sys, hatch_weights
        steps, replace = itertools.count(), os.replace
        os.replace = lambda *paths: {event} if next(steps) == {step} else replace(*paths)
        hatch_weights.externalize(*sys.argv[1:])
    """
    python(code, source, result, ok=False)
    assert meaning(result) == before if "kill" not in event or not step else not result.exists()
    externalize(source, result)
    assert meaning(result) == meaning(source)
    assert not list(result.parent.glob(".*"))


@pytest.mark.parametrize(
    "destination",
    [
        "m.onnx",
        "w.data",
        "w",
        *(pytest.param(name, marks=needs.symlinks) for name in ("link.onnx", "alias/m.onnx")),
    ],
)
def test_the_source_and_its_data_are_never_overwritten(destination, tmp_path):
    source = save_external(mlp(64, 64), tmp_path / "m.onnx", "w.data")
    if needs.HAS_SYMLINKS:
        (tmp_path / "link.onnx").symlink_to(source)
        (tmp_path / "alias").symlink_to(tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(WeightsError, match="would overwrite"):
        externalize(source, tmp_path / destination)
    assert snapshot(tmp_path) == before


def test_a_source_that_changes_midway_is_noticed(tmp_path):
    path = save(bytes(3 << 20), tmp_path / "m.onnx")
    blocks = Content.of(SourceFile.at(path)).blocks()
    next(blocks)
    path.write_bytes(bytes(4 << 20))
    with pytest.raises(WeightsError, match="changed while it was being read"):
        list(blocks)


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows cannot replace an open file")
@pytest.mark.parametrize("is_mapped", [False, True])
def test_an_open_output_is_left_whole_with_nothing_beside_it(is_mapped, earlier):
    before = snapshot(earlier[1].parent)
    with earlier[1].with_suffix(".onnx.data").open("rb") as file:
        mapping = is_mapped and mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with pytest.raises(WeightsError, match="close any program that has it open"):
            externalize(*earlier)
        del mapping
    assert snapshot(earlier[1].parent) == before
    assert not list(earlier[1].parent.glob(".*"))

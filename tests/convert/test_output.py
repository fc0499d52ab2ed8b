import mmap
import os
import shutil
import sys

import onnx
import pytest

from hatch_weights import WeightsError, externalize, write_model
from hatch_weights._archive.content import Content, SourceFile
from tests.support import needs
from tests.support.apps import python, snapshot
from tests.support.models import floats, meaning, mlp, model, save, save_external

pytestmark = pytest.mark.fast


@pytest.fixture
def earlier(tmp_path):
    """A sharded output, and another model to convert over it."""
    result = tmp_path / "out/model.onnx"
    externalize(save(mlp(64, 64, 64), tmp_path / "old.onnx"), result, shard_size=20_000)
    return save(mlp(64, 64, 64, seed=5), tmp_path / "new.onnx"), result


@pytest.mark.windows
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
    assert sorted(os.listdir(result.parent)) == ["model.onnx", "model.onnx.data"]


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


def with_write_model(_, destination, **settings):
    write_model(model(), {"a": floats(5000), "b": floats(5000, seed=1)}, destination, **settings)


def refused(write, source, destination, cause, **settings):
    before = snapshot(source.parent)
    with pytest.raises(WeightsError, match=cause):
        write(source, destination, **settings)
    assert snapshot(source.parent) == before


both_writers = pytest.mark.parametrize("write", [externalize, with_write_model])


@pytest.mark.windows
@both_writers
@pytest.mark.parametrize("keep", [os.rename, shutil.copyfile, os.link])
@pytest.mark.parametrize("name", ["v1.onnx", "model.onnx.bak"])
def test_data_that_a_renamed_or_copied_graph_reads_is_kept(write, keep, name, earlier):
    source, result = earlier
    keep(result, result.with_name(name))
    refused(write, source, result, f"holds the weights of .*{name}")


@pytest.mark.parametrize(
    ("graph", "location"),
    [
        ("out/other.onnx", "./model.onnx.data.1"),
        ("above.onnx", "out/model.onnx.data"),
        pytest.param("out/linked.onnx", "alias.data", marks=needs.symlinks),
    ],
)
def test_data_is_kept_however_another_graph_reaches_it(graph, location, earlier, tmp_path):
    if location == "alias.data":
        (tmp_path / "out/alias.data").symlink_to("model.onnx.data")
    other = model()
    weight = other.graph.initializer.add(name="w", dims=[4], data_type=1, data_location=1)
    weight.external_data.add(key="location", value=location)
    save(other.SerializeToString(), tmp_path / graph)
    refused(externalize, *earlier, "holds the weights of")


@both_writers
@pytest.mark.parametrize("name", ["m.onnx", "m.onnx.data", "m.onnx.data.1"])
def test_a_file_that_only_has_the_name_of_an_output_is_kept(write, name, tmp_path):
    source = save(mlp(64, 64, 64), tmp_path / "source.onnx")
    (tmp_path / name).write_text("Notes.")
    refused(write, source, tmp_path / "m.onnx", f"{name} exists and is not", shard_size=20_000)


@pytest.mark.parametrize(
    ("widths", "data"),
    [
        ((64, 64), None),
        ((64, 64), "weights.bin"),
        ((33, 35, 37), "original.onnx.data"),
        ((64, 1040, 256), "original.onnx.data"),
        ((48, 48, 48), "original.onnx.data"),
    ],
    ids=["inline", "other name", "unaligned", "large tensor unaligned", "on 64 bytes by chance"],
)
def test_a_model_that_another_tool_saved_is_kept(widths, data, earlier, tmp_path):
    original = tmp_path / "original.onnx"
    if data:
        placing = {"location": data, "size_threshold": 0}
        onnx.save_model(mlp(*widths), original, save_as_external_data=True, **placing)
    else:
        (tmp_path / "original.onnx.data").write_text("Notes.")
        save(mlp(*widths), original)
    refused(externalize, earlier[0], original, "original.onnx exists and is not")


def test_a_refusal_comes_before_any_array_is_asked_for(tmp_path):
    (tmp_path / "m.onnx").write_text("Notes.")
    with pytest.raises(WeightsError, match="exists and is not"):
        write_model(model(), iter(pytest.fail, None), tmp_path / "m.onnx")


@pytest.mark.windows
def test_a_folder_is_converted_only_into_a_new_or_empty_folder(cli, tmp_path):
    source = save(mlp(64, 64), tmp_path / "export/m.onnx")
    save(b"Notes.", tmp_path / "full/notes.txt")
    before = snapshot(tmp_path)
    for destination in ("full", "full/notes.txt", "export"):
        assert "already exists" in cli("convert", "export", destination, status=1)
    assert "inside the source" in cli("convert", "export", "export/out", status=1)
    assert snapshot(tmp_path) == before
    (tmp_path / "empty").mkdir()
    assert cli("convert", "export", "empty", "--json").files == ["m.onnx", "m.onnx.data"]
    assert meaning(tmp_path / "empty/m.onnx") == meaning(source)


def test_a_file_after_the_last_shard_is_not_taken_for_a_stale_one(tmp_path):
    source, result = save(mlp(64, 64), tmp_path / "source.onnx"), tmp_path / "m.onnx"
    externalize(source, result)
    (tmp_path / "m.onnx.data.1").write_text("A backup.")
    externalize(source, result)
    assert (tmp_path / "m.onnx.data.1").read_text() == "A backup."


@both_writers
@pytest.mark.parametrize(
    "settings", [{}, {"alignment": 64, "shard_size": 1}, {"min_tensor_size": 1 << 30}]
)
def test_any_earlier_output_is_replaced_whatever_lies_beside_it(write, settings, earlier):
    source, result = earlier
    externalize(source, result.with_name("neighbour.onnx"))
    result.with_name("broken.onnx").write_bytes(source.read_bytes()[:999])
    result.with_name("folder.onnx").mkdir()
    if needs.HAS_SYMLINKS:
        result.with_name("latest.onnx").symlink_to(result)
    write(source, result, **settings)
    externalize(source, result)
    assert meaning(result) == meaning(source)


@both_writers
def test_an_output_with_a_small_alignment_is_replaced_by_the_same_command(write, earlier):
    for _ in range(2):
        write(*earlier, alignment=64)
    externalize(*earlier, alignment=64)
    assert meaning(earlier[1]) == meaning(earlier[0])


def test_an_empty_file_and_an_output_that_lost_its_data_are_replaced(earlier, tmp_path):
    source, result = earlier
    result.with_name("model.onnx.data").unlink()
    (tmp_path / "reserved").touch()
    for destination in (result, tmp_path / "reserved"):
        externalize(source, destination)
        assert meaning(destination) == meaning(source)


def test_a_source_that_changes_midway_is_noticed(tmp_path):
    path = save(bytes(3 << 20), tmp_path / "m.onnx")
    blocks = Content.of(SourceFile.at(path)).blocks()
    next(blocks)
    path.write_bytes(bytes(4 << 20))
    with pytest.raises(WeightsError, match="changed while it was being read"):
        list(blocks)


@pytest.mark.windows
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

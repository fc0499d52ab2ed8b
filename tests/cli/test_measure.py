import os
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest

from hatch_weights import WeightsError
from hatch_weights._convert import conversion
from hatch_weights._measure.arrays import guesses
from hatch_weights._measure.model import ModelReport, measure_model
from hatch_weights._measure.worker import Job, run_once
from tests.support import models, needs
from tests.support.apps import snapshot
from tests.support.models import floats, node, tensor

IDS, FLOATS = "tensor(int64)", "tensor(float)"


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setitem(measure_model.__kwdefaults__, "seconds", 0.01)


@pytest.mark.windows
@pytest.mark.prepares
def test_every_graph_is_measured_in_every_mode_and_nothing_is_left(cli, tmp_path, monkeypatch):
    models.save(models.mlp(1500, 1500, 1501), tmp_path / "export/a.onnx")
    models.save_external(models.mlp(64, 64), tmp_path / "export/onnx/b.onnx")
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    before = snapshot(tmp_path)
    found = cli("measure", "export", "--workers", 4, "--json")
    assert (snapshot(tmp_path), os.listdir(tmp_path / "temporary")) == (before, [])
    rows = {(row["graph"], row["mode"]): row for row in found.rows}
    modes = ("source", "plain", "mapped", "prepared")
    assert list(rows) == [(graph, mode) for graph in ("a.onnx", "onnx/b.onnx") for mode in modes]
    assert all(row["start"] > 0 and row["latency"] > 0 for row in found.rows)
    assert rows["a.onnx", "prepared"]["identical"] is True
    assert found.preparing["cache_size"] > found.size / 2
    assert all(row["peak"] >= row["private"] for row in found.rows)
    if sys.platform == "linux":
        assert rows["a.onnx", "prepared"]["private"] < rows["a.onnx", "source"]["private"] / 2
        assert found.recommended == "prepared"
        assert found.preparing["total_peak_memory"] > found.preparing["peak_memory"] > 20e6


@needs.proc
def test_the_peak_counts_memory_that_a_run_has_given_back():
    opened = run_once(Job("tests.support.spike:workload", {"size": 100_000_000}))
    assert opened.private < 10e6 < 95e6 < opened.peak < 120e6


@pytest.mark.parametrize(
    ("private", "wanted"),
    [
        ((100, 90, 20, 10), "prepared"),
        ((100, 90, 20, 150), "mapped"),
        ((100, 90, 95, 150), "plain"),
        ((100, 101, 130, 150), "source"),
        ((0, 5, 5, 0), "source"),
    ],
)
def test_a_mode_that_takes_more_memory_is_never_recommended(private, wanted):
    modes = zip(("source", "plain", "mapped", "prepared"), private, strict=True)
    rows = {mode: SimpleNamespace(private=size, latency=1, problem=None) for mode, size in modes}
    assert ModelReport(1, {"m.onnx": rows}).recommendation()[0] == wanted


def test_a_mode_that_gives_other_answers_is_named_and_not_recommended(cli, tmp_path, monkeypatch):
    models.save(models.mlp(1501, 1499, 1500), tmp_path / "m.onnx")
    monkeypatch.setattr(conversion, "Zeros", lambda size: bytes(size + 4))  # Shifts every tensor.
    found = cli("measure", "m.onnx", "--json")
    assert [row["identical"] for row in found.rows[:3]] == [True, False, False]
    assert "m.onnx: in plain mode it has an output that differs by up to" in " ".join(found.notes)
    assert found.recommended == "source"


@pytest.mark.windows
@pytest.mark.parametrize(
    ("code", "wanted"),
    [
        ("import os; os.write(2, b'Out of luck.'); os._exit(7)", "with status 7. .*Out of luck"),
        ("print('noise'); raise ValueError('No such kernel.')", "does not load: No such kernel"),
    ],
)
def test_a_worker_that_fails_says_how(code, wanted):
    with pytest.raises(WeightsError, match=wanted):
        run_once(Job("timeit:timeit", {"stmt": code}))


def test_without_usable_inputs_it_reports_the_rest_and_asks_for_them(cli, tmp_path):
    nodes = [node("Reshape", ["x", "shape"], ["y"])]
    models.save(models.model(nodes, [tensor("shape", [37, 3])], x=["n", "m"]), tmp_path / "m.onnx")
    output = cli("measure", "m.onnx")
    assert "pass --inputs. It needs: x tensor(float)['n', 'm']" in output
    assert all(
        f"\n{start}" in output for start in ("source ", "prepared ", "Cache:", "8 workers:", "Use ")
    )
    np.savez(tmp_path / "in.npz", x=floats(3, 37))
    assert all(
        row["identical"] for row in cli("measure", "m.onnx", "--inputs", "in.npz", "--json").rows
    )
    np.savez(tmp_path / "in.npz", z=floats(3, 37))
    assert "in.npz has z, and m.onnx takes x" in cli(
        "measure", "m.onnx", "--inputs", "in.npz", status=1
    )


def test_what_cannot_be_measured_is_an_error(cli, tmp_path):
    assert "does not exist" in cli("measure", "m.onnx", status=1)
    models.save(models.model([node("Unknown", ["x"], ["y"], domain="local")]), tmp_path / "m.onnx")
    assert "m.onnx does not load" in cli("measure", "m.onnx", status=1)
    assert "is not an .npz file" in cli("measure", "m.onnx", "--inputs", "m.onnx", status=1)


def test_generated_inputs_fit_a_decoder_with_a_past():
    feed = next(
        guesses(
            {
                "input_ids": (IDS, ["batch_size", "sequence_length"]),
                "attention_mask": (IDS, ["batch_size", "past_sequence_length + 1"]),
                "position_ids": (IDS, ["batch_size", "sequence_length"]),
                "past_key_values.0.key": (FLOATS, ["batch_size", 12, "past_sequence_length", 64]),
            }
        )
    )
    past = feed["past_key_values.0.key"].shape[2]
    assert feed["input_ids"].shape == (1, 1)
    assert feed["attention_mask"].tolist() == [[1] * (past + 1)]
    assert feed["position_ids"].tolist() == [[past]]


@pytest.mark.parametrize(
    ("name", "shape", "wanted"),
    [
        ("pixel_values", ["batch_size", "num_channels", "height", "width"], (1, 3, 224, 224)),
        ("images", [None, None, None, 3], (1, 224, 224, 3)),
        (
            "input_features",
            ["batch_size", "feature_size", "encoder_sequence_length"],
            (1, 80, 3000),
        ),
        ("input_values", ["batch_size", "sequence_length"], (1, 16000)),
    ],
)
def test_generated_inputs_fit_images_and_speech(name, shape, wanted):
    assert wanted in [feed[name].shape for feed in guesses({name: (FLOATS, shape)})][:3]

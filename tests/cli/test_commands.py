import pytest

from hatch_weights._cli import _parse
from tests.support import cases, models
from tests.support.apps import members, snapshot


def test_help_version_and_usage(cli):
    assert cli("--version").startswith("hatch-weights 0.")
    commands = "init", "plan", "pin", "inspect", "check", "convert", "repair", "wheels", "measure"
    for command in commands:
        assert "--json" in cli(command, "--help")
    assert "usage" in cli(status=2)
    assert "not a size" in cli("convert", "a", "b", "--shard-size", "big", status=2)


@pytest.mark.parametrize(
    "command", [["app"], ["app", "--json", "--", "-x", ""], ["python", "a.onnx"], ["--help"]]
)
def test_measure_passes_on_what_follows_the_separator_untouched(command):
    arguments = _parse(["measure", "--json", "--", *command])
    assert (arguments.model, arguments.command_line, arguments.json) == (None, command, True)


def test_measure_takes_a_model_or_a_command(cli, tmp_path):
    model = models.save(models.mlp(4, 4), tmp_path / "a.onnx")
    for path in (model, tmp_path):
        arguments = _parse(["measure", str(path)])
        assert (arguments.model, arguments.command_line) == (path, [])
    for words in ([], ["--"], ["a.onnx", "--", "app"], ["python", "app.py"]):
        assert "either a model" in cli("measure", *words, status=2)
    assert "not a command" in cli("measure", "--workers", "4", "--", "app", status=2)


def test_convert(cli, tmp_path):
    source = models.save(models.mlp(64, 64, 64), tmp_path / "a.onnx")
    assert "b.onnx: 32.8 kB external" in cli("convert", "a.onnx", "b.onnx")
    report = cli("convert", "a.onnx", "b.onnx", "--shard-size", "20 kB", "--json")
    assert report.files == ["b.onnx", "b.onnx.data", "b.onnx.data.1"]
    assert models.meaning(tmp_path / "b.onnx") == models.meaning(source)
    assert "would overwrite" in cli("convert", "a.onnx", "a.onnx", status=1)
    assert "new/ is a folder" in cli("convert", "a.onnx", "new/", status=1)
    assert "no.onnx does not exist" in cli("convert", "no.onnx", "b.onnx", "--json", status=1).error


def test_inspect_accounts_for_every_byte(cli, tmp_path):
    proto, _ = cases.long_shape_input_through_identity_and_cast()
    proto.graph.initializer.extend(models.tensor(f"w{n}", models.floats(n)) for n in (9000, 300, 2))
    models.save(proto, tmp_path / "a.onnx")
    assert (
        cli("inspect", "a.onnx", "--json").inline_reasons["weights that could be external"] == 37200
    )
    cli("convert", "a.onnx", "b.onnx")
    found = cli("inspect", "b.onnx", "--json")
    assert (found.external_bytes, found.padding_bytes) == (37200, 864)
    assert found.inline_reasons["tensors that shape inference reads"] == 1600
    assert sum(found.inline_reasons.values()) == (tmp_path / "b.onnx").stat().st_size
    assert [tensor["name"] for tensor in found.largest_tensors] == ["w9000", "s", "w300", "w2"]
    assert "█" * 15 in cli("inspect", "b.onnx")


def test_plan_foretells_the_build_without_making_it(cli, app):
    before = snapshot(app.root)
    assert "my_app/_weights/big/big.onnx.data" in cli("plan", app.root)
    plan = cli("plan", "--json", cwd=app.root)
    assert snapshot(app.root) == before
    assert not (app.root / "dist").exists()
    built = members(app.wheel())
    assert [model["action"] for model in plan.models] == ["externalized", "copied"]
    assert all(len(built[f["path"]]) == f["size"] for model in plan.models for f in model["files"])


def test_plan_fails_where_the_build_would(cli, app, tmp_path):
    assert "no pyproject.toml" in cli("plan", status=1)
    app.policy("max-wheel-size: 1kB")
    assert "max-wheel-size" in cli("plan", app.root, status=1)
    models.save(models.mlp(200, 200), app.root / "my_app/stray.onnx")
    assert "source: my_app/stray.onnx" in cli("plan", app.root, status=1)

import json
import zipfile

import pytest

from tests.support import cases, models
from tests.support.apps import members
from tests.support.zips import write_wheel

pytestmark = pytest.mark.fast

DATA = "my_app/_weights/big/big.onnx.data"


def test_our_artifacts_pass_anywhere(cli, app):
    models.save(cases.tree_ensemble(9000)[0], app.root / "models/small.onnx")
    app.edit("models.yaml", "    files:", "    externalize: never\n    reason: vendor\n    files:")
    app.build()
    assert "ships as it is: vendor" in cli("check", *app.root.glob("dist/*"), cwd=app.root)
    assert len(cli("check", app.artifact("*.whl"), "--json").results[0]["models"]) == 2


def test_a_wheel_built_without_the_hook_fails_in_the_apps_repo(cli, app):
    app.build("-t", "wheel", "--no-hooks")
    wheel = app.artifact("*.whl")
    assert "models.yaml:4: models.big" in cli("check", wheel, cwd=app.root / "dist", status=1)
    cli("check", wheel)
    cli("check", wheel.rename(wheel.with_name("other-1-py3-none-any.whl")), cwd=app.root)


@pytest.mark.parametrize(
    ("change", "problems"),
    [
        (lambda data: None, ["in the manifest but is missing", "missing from the wheel"]),
        (lambda data: data[:5000], ["past the end"]),
        (lambda data: b"!" + data[1:], ["hash in RECORD", "sha256 in the manifest"]),
    ],
)
def test_damaged_data_fails(change, problems, cli, app):
    wheel = app.wheel()
    files = members(wheel)
    files[DATA] = change(files[DATA])
    with zipfile.ZipFile(wheel, "w") as archive:
        for name in filter(files.get, files):
            archive.writestr(name, files[name])
    output = cli("check", wheel, status=1)
    assert all(problem in output for problem in problems)


@pytest.mark.parametrize(
    ("store", "problem"), [(models.save, "weights inline"), (models.save_external, "not aligned")]
)
def test_foreign_wheels_and_bare_models_are_held_to_the_policy(store, problem, cli, app):
    source = store(models.mlp(200, 200), app.root / "my_app/m.onnx")
    app.build("-t", "wheel", "--no-hooks")
    for path in (source, app.artifact("*.whl")):
        assert problem in cli("check", path, "--threshold", "100kB", status=1)
    cli("convert", source, "good.onnx")
    cli("check", "good.onnx", "--threshold", "100kB")


def test_what_cannot_be_read_fails(cli, tmp_path):
    for name in ("a.whl", "a.onnx"):
        (tmp_path / name).write_text("junk")
    results = cli("check", "a.whl", "a.onnx", "absent.whl", "--json", status=1).results
    assert [result["ok"] for result in results] == [False] * 3


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest.update(threshold=None),
        lambda manifest: manifest["models"]["big"].update(origin="here"),
        lambda manifest: manifest["models"]["big"]["files"]["big.onnx"].update(size="9"),
        lambda manifest: manifest["models"]["big"]["tensors"][0].pop(),
    ],
)
def test_a_manifest_with_a_value_of_the_wrong_type_is_named(change, cli, app):
    wheel, name = app.wheel(), "my_app/_weights/manifest.json"
    files = members(wheel)
    change(manifest := json.loads(files[name]))
    write_wheel(wheel, {**files, name: json.dumps(manifest).encode()})
    for command in ("check", "inspect"):
        assert "manifest.json is damaged" in cli(command, wheel, status=1)

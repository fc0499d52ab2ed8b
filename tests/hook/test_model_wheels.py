"""A model in a wheel of its own."""

import hashlib
import json
import random
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path

import pytest
import tomlkit

from hatch_weights._archive import deflate
from tests.support import models
from tests.support.apps import call, members, python, unpack
from tests.support.zips import check_strictly

LOAD = """from my_app._weights import load
model = load("big")
model.verify(), model.session()
print(model.tensors["w0"].shape)
"""
OWN, MODEL = "my_app-*.whl", "my_app_big-*.whl"


@pytest.fixture
def app(app):
    app.edit("models.yaml", "    files:", "    wheel: My_App.big\n    files:")
    return app


def optional(app):
    app.edit("models.yaml", "    files:", "    extra: voice\n    files:")


@pytest.mark.parametrize("has_extra", [False, True])
@pytest.mark.windows
def test_the_app_pins_it_and_its_sdist_builds_the_same_wheel(has_extra, app, tmp_path, cli):
    if has_extra:
        optional(app)
    app.edit("models.yaml", "models/big.json", "models/big.json, README.md")
    app.build()
    own, model = app.artifact(OWN), app.artifact(MODEL)
    check_strictly(model)
    assert not members(own).keys() & members(model).keys()
    assert not any("big.onnx" in name for name in members(own))
    pin = f"Requires-Dist: my-app-big=={model.name.split('-')[1]}"
    pin = f"Provides-Extra: voice\n{pin}; extra == 'voice'\n\n" if has_extra else f"{pin}\n\n"
    assert pin in members(own)["my_app-1.0.dist-info/METADATA"].decode()
    with tarfile.open(app.artifact("*.tar.gz")) as sdist:
        assert not any("big.onnx" in name for name in sdist.getnames())
        assert pin in sdist.extractfile("my_app-1.0/PKG-INFO").read().decode()
    assert app.from_sdist(tmp_path / "again").wheel().read_bytes() == own.read_bytes()
    cli("check", "dist/*", cwd=app.root)


def test_an_sdist_with_entries_of_format_2_builds_the_same_wheel(app, tmp_path):
    app.build()
    again = app.from_sdist(tmp_path / "again")
    entries = json.loads((again.root / "_model_wheels.json").read_bytes())
    del entries["big"]["weight_bytes"]
    entries["big"]["tensors"] = []
    again.write("_model_wheels.json", json.dumps(entries))
    name = "my_app/_weights/manifest.json"
    assert json.loads(members(again.wheel())[name]) == json.loads(members(app.artifact(OWN))[name])


def test_its_bytes_do_not_depend_on_the_compressor_that_is_installed(app):
    app.policy("compression: deflate")
    app.build("-t", "wheel")
    before = app.artifact(MODEL).read_bytes()
    code = "import sys; sys.modules['isal'] = None; import hatchling.build as backend\n"
    python(code + "backend.build_wheel('dist')", cwd=app.root)
    assert app.artifact(MODEL).read_bytes() == before


def test_one_version_never_has_two_contents(app, cli, tmp_path, monkeypatch):
    def write():
        (path,) = cli("wheels", app.root, "--json").wheels
        return Path(path).name, Path(path).read_bytes()

    app.policy("compression: deflate")
    app.edit("models.yaml", "[models/big.json]", "[models/big.json, README.md]")
    written = [write()]
    app.edit("models.yaml", "models/big.json, README.md", "README.md, models/big.json")
    written.append(write())
    monkeypatch.setattr(deflate, "_ZLIB_LEVEL", 1)  # It gives other bytes, as zlib-ng does.
    written.append(write())
    assert len(set(written)) == len(dict(written)) == 3


def test_nothing_in_it_names_the_version_of_hatch_weights(app, cli):
    cli("wheels", app.root)
    texts = [data for name, data in members(app.artifact(MODEL)).items() if ".onnx" not in name]
    assert f'"{version("hatch-weights")}"'.encode() not in b"".join(texts)


def test_its_bytes_and_version_come_from_its_content_alone(app, cli, tmp_path):
    app.build("-t", "wheel")
    first = app.artifact(MODEL)
    before = first.read_bytes()
    app.edit("pyproject.toml", '"1.0"', '"2.0"')
    (app.root / "models/big.onnx").rename(app.root / "moved.onnx")
    app.edit("models.yaml", "models/big.onnx", "moved.onnx")
    app.build("-t", "wheel", env={"SOURCE_DATE_EPOCH": 1_700_000_000})
    cli("wheels", app.root, "-w", "alone")
    assert (
        app.artifact(MODEL).read_bytes() == (tmp_path / "alone" / first.name).read_bytes() == before
    )
    changes = [
        lambda: models.save(models.mlp(257, 129, 300, seed=1), app.root / "moved.onnx"),
        lambda: app.write("models/big.json", "{}"),
        lambda: app.policy("compression: deflate"),
        lambda: app.edit("models.yaml", "    files:", "    license: MIT\n    files:"),
    ]
    for change in changes:
        change()
        cli("wheels", app.root)
    assert len(list(app.root.glob(f"dist/{MODEL}"))) == 1 + len(changes)


@pytest.mark.parametrize("has_extra", [False, True])
def test_a_missing_or_mismatched_wheel_gives_the_install_command(has_extra, app, tmp_path):
    if has_extra:
        optional(app)
    app.build("-t", "wheel")
    site, model = unpack(app.artifact(OWN), tmp_path / "site"), app.artifact(MODEL)
    right = model.rename(tmp_path / model.name)
    wanted = "my-app[voice]" if has_extra else f"my-app-big=={model.name.split('-')[1]}"
    assert f'not installed. Run: pip install "{wanted}"' in python(LOAD, path=site, ok=False).stderr
    command = "import runpy; runpy.run_module('my_app._weights', run_name='__main__')"
    assert "small: ok" in python(command, "verify", path=site, ok=has_extra).stdout

    app.write("models/big.json", "{}")
    app.build("-t", "wheel")
    unpack(app.artifact(MODEL), site)
    assert f'is installed. Run: pip install "{wanted}"' in python(LOAD, path=site, ok=False).stderr
    for place in (right, unpack(right, tmp_path / "second site")):
        code = f"import sys; sys.path.append(sys.argv[1]); {LOAD}"
        assert python(code, place, path=site).stdout == "(257, 129)\n"


def test_check_wants_the_matching_model_wheel(app, cli, tmp_path):
    app.build("-t", "wheel")
    own = app.artifact(OWN)
    assert len(cli("check", own, "--json").results) == 2
    app.artifact(MODEL).unlink()
    assert "which is missing" in cli("check", own, status=1)
    app.write("models/big.json", "{}")
    cli("wheels", app.root)
    assert "does not match my_app_big-" in cli("check", own, app.artifact(MODEL), status=1)


def test_the_policy_holds_for_each_wheel_and_a_failure_publishes_none(app):
    app.policy("max-wheel-size: 200kB")
    assert "my_app_big-0." in app.failure()


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ("wheel: my-app", "the app's own name"),
        ("extra: voice", "Add `wheel`"),
        ("wheel: a b", "not a name"),
        ("wheel: a\n    keep-path: true", "Keep one"),
    ],
)
def test_keys_that_do_not_fit(new, message, app):
    app.edit("models.yaml", "wheel: My_App.big", new)
    assert message in app.failure()


@pytest.mark.parametrize(
    "declared",
    [
        "",
        'optional-dependencies.Voice = ["a"]',
        'optional-dependencies = {other = ["b"]}',
        'optional-dependencies.other = ["b"]',
        '[project.optional-dependencies]\nvoice = ["a"]  # Kept.\n[project.urls]',
        '[tool.other]\n[project.optional-dependencies]\nother = ["b"]',
        '[tool.other]\n[project.urls]\nHome = "https://example.org"',
    ],
)
def test_the_sdists_pyproject_has_the_pin_however_extras_are_declared(declared, app, tmp_path):
    optional(app)
    app.edit("pyproject.toml", '"onnxruntime"]\n', f'"onnxruntime"]\n{declared}\n')
    app.build()
    again = app.from_sdist(tmp_path / "again")
    extras = tomlkit.parse((again.root / "pyproject.toml").read_bytes())["project"]
    extras = {name.lower(): items for name, items in extras["optional-dependencies"].items()}
    assert extras["voice"][-1] == f"my-app-big=={app.artifact(MODEL).name.split('-')[1]}"
    assert again.wheel().read_bytes() == app.artifact(OWN).read_bytes()


ADDRESS = "https://example.org/releases/"


@pytest.mark.parametrize("has_extra", [False, True])
def test_a_downloaded_model_is_required_only_through_its_extra(has_extra, app, tmp_path, cli):
    app.edit("models.yaml", "    files:", f"    download: {ADDRESS}\n    files:")
    if has_extra:
        optional(app)
    said = app.build().output
    own, model = app.artifact(OWN), app.artifact(MODEL)
    assert f"Upload {model} to {ADDRESS}{model.name}" in said
    assert f" to {ADDRESS}{model.name}" in cli("wheels", app.root)
    assert has_extra or "warning" not in said

    again = app.from_sdist(tmp_path / "again")
    assert f"Build {model.name} with `hatch-weights wheels`" in again.build("-t", "wheel").output
    assert again.artifact("*.whl").read_bytes() == own.read_bytes()
    metadata = members(own)["my_app-1.0.dist-info/METADATA"].decode()
    for text in (metadata, (again.root / "PKG-INFO").read_text()):
        lines = [line for line in text.splitlines() if "my-app-big" in line]
        assert ["extra ==" in line for line in lines] == [True] * has_extra
    pyproject = tomlkit.parse((again.root / "pyproject.toml").read_bytes())
    assert pyproject["project"]["dependencies"] == ["numpy", "onnxruntime"]
    pytest.importorskip("twine")
    call(sys.executable, "-m", "twine", "check", "--strict", own, app.artifact("*.tar.gz"))


@pytest.mark.parametrize("compression", ["store", "deflate"])
@pytest.mark.parametrize("sizes", [[], [1] * 40, [1 << 20] * 3], ids=["bare", "many", "large"])
def test_the_app_records_how_to_verify_a_download(sizes, compression, app):
    for number, size in enumerate(sizes):
        noise = random.Random(number).randbytes(size)
        models.save(noise, app.root / f"models/{'語' * 20}{number}.json")
    app.edit(
        "models.yaml", "files: [models/big.json]", f"download: {ADDRESS}\n    files: models/*.json"
    )
    app.policy(f"compression: {compression}")
    app.build("-t", "wheel")
    listing = json.loads(members(app.artifact(OWN))["my_app/_weights/manifest.json"])
    download, model = listing["models"]["big"]["wheel"]["download"], app.artifact(MODEL)
    assert download["url"] == ADDRESS + model.name
    text = members(model)["_my_app_big_weights/manifest.json"]
    assert download["manifest_sha256"] == hashlib.sha256(text).hexdigest()
    assert model.stat().st_size <= download["size"] < model.stat().st_size + 400_000

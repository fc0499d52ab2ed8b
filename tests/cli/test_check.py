import hashlib
import io
import json
import tarfile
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


@pytest.mark.parametrize("command", ["check", "repair"])
@pytest.mark.parametrize(
    ("name", "problem"),
    [("words.txt", "Git LFS pointer"), ("page.onnx", "page.onnx"), ("m.onnx", "weights.bin")],
)
def test_what_fails_a_build_fails_in_a_finished_wheel(name, problem, command, cli, app, tmp_path):
    content = {
        "words.txt": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
        "page.onnx": b"<html>Sign in</html>",
        "m.onnx": models.save_external(models.mlp(32, 32), tmp_path / "m.onnx").read_bytes(),
    }[name]
    wheel = app.wheel()
    files = {n: data for n, data in members(wheel).items() if not n.endswith("/RECORD")}
    for base in (files, {"my_app/__init__.py": b""}):
        changed = write_wheel(tmp_path / wheel.name, {**base, f"my_app/{name}": content})
        assert problem in cli(command, changed, status=1)
    models.save(content, app.root / "my_app" / name)
    assert problem in app.failure()


@pytest.mark.windows
def test_an_sdist_must_be_able_to_build_its_wheel(cli, app):
    app.write(".gitignore", "models/big.*")
    assert cli("check", "--run", app.sdist(), "--json").results[0]["models"] == ["big", "small"]
    app.build("-t", "sdist", "--no-hooks")
    sdist = app.artifact("*.tar.gz")
    assert "models/big.onnx does not exist" in cli("check", sdist, status=1)

    app.write("models.yaml", "models: {m: 'https://me:secret@example.org/m.onnx'}")
    app.build("-t", "sdist", "--no-hooks")
    assert "has credentials" in cli("check", sdist, status=1)
    sdist.write_bytes(sdist.read_bytes()[:300])
    assert "is damaged or is not an sdist" in cli("check", sdist, status=1)


@pytest.mark.parametrize(
    ("file", "text", "problem"),
    [
        ("my_app/a.onnx", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("models.yaml", "models: {m: {source: models/big.onnx, wheel: m}}", "model's own wheel"),
        ("models.yaml", "models: {m: 'ROOT/models/big.onnx'}", "does not exist"),
    ],
)
def test_an_sdist_that_the_hook_would_not_have_built_fails(file, text, problem, cli, app):
    app.write(file, text.replace("ROOT", app.root.as_posix()))
    app.build("-t", "sdist", "--no-hooks")
    assert problem in cli("check", app.artifact("*.tar.gz"), status=1)


def test_an_sdist_is_checked_without_its_remote_companions(cli, app, server):
    server.files["/a.txt"] = b"a"
    item = f"source: '{server.url}/a.txt', sha256: '{hashlib.sha256(b'a').hexdigest()}'"
    app.add_line(f"  kept: {{source: my_app/m.onnx, keep-path: true, files: [{{{item}}}]}}")
    models.save(models.mlp(200, 200), app.root / "my_app/m.onnx")
    sdist, before = app.sdist(), len(server.requests)
    assert "kept" in cli("check", sdist, "--json").results[0]["models"]
    assert len(server.requests) == before


def test_credentials_fail_an_sdist_that_has_no_hook(cli, app):
    app.edit("pyproject.toml", "[tool.hatch.build.hooks.weights]", "")
    cli("check", app.sdist())
    app.write("models.yaml", "models: {m: 'https://me:secret@example.org/m.onnx'}")
    assert "has credentials" in cli("check", app.sdist(), status=1)


def test_checking_an_sdist_runs_none_of_its_hooks(cli, app):
    app.write("hatch_build.py", "import os; os.mkdir('trace')")
    app.append("pyproject.toml", "[tool.hatch.metadata.hooks.custom]")
    with tarfile.open(app.root.parent / "my_app-1.0.tar.gz", "w:gz") as sdist:
        sdist.add(app.root, "my_app-1.0")
    cli("check", "my_app-1.0.tar.gz")
    assert not (app.root.parent / "trace").exists()


@pytest.mark.windows
def test_checking_an_sdist_writes_nothing_outside_its_scratch_folder(cli, tmp_path, monkeypatch):
    (scratch := tmp_path / "a/b").mkdir(parents=True)
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    with tarfile.open(tmp_path / "other-1.tar.gz", "w:gz") as sdist:
        for name in ("other-1/../escaped", f"other-1/{tmp_path.as_posix()}/escaped"):
            sdist.addfile(tarfile.TarInfo(name), io.BytesIO())
    assert "does not use the hook" in cli("check", "other-1.tar.gz")
    assert not list(tmp_path.rglob("escaped"))


def test_an_editable_wheel_is_no_release(cli, app):
    app.build("-t", "wheel:editable")
    assert "editable wheel" in cli("check", app.artifact("*.whl"), status=1)


@pytest.fixture
def downloaded(app, server, tmp_path):
    """The wheel of an app with a `download` model, and the model wheel, in another folder."""
    settings = f"license: MIT\n    wheel: my-app-big\n    download: {server.url}/models/"
    app.edit("models.yaml", "    files:", f"    {settings}\n    files:")
    app.build("-t", "wheel")
    model = app.artifact("my_app_big-*.whl")
    return app.artifact("my_app-*.whl"), model.rename(tmp_path / model.name)


def test_a_downloaded_model_needs_no_pin_no_wheel_and_no_network(downloaded, cli, app, server):
    wheel, model = downloaded
    cli("check", wheel, cwd=app.root)
    assert f"--run needs {model.name}" in cli("check", "--run", wheel, status=1)
    assert "big: test passed" in cli("check", "--run", wheel, model)
    assert not server.requests

    address = f"{server.url}/models/{model.name}"
    assert f"big is downloaded from {address}" in cli("inspect", wheel)
    big = cli("inspect", wheel, "--json").models[0]
    assert (big["license"], big["download"]) == ("MIT", address)
    sbom = json.loads(members(wheel)["my_app-1.0.dist-info/sboms/hatch-weights.cdx.json"])
    (package,) = (each for each in sbom["components"] if each["name"] == "my-app-big")
    assert package["externalReferences"] == [{"type": "distribution", "url": address}]
    assert package["components"][0]["licenses"] == [{"expression": "MIT"}]


@pytest.mark.windows
def test_online_passes_only_when_the_address_serves_that_model(downloaded, cli, server):
    wheel, model = downloaded
    place, whole = f"/models/{model.name}", model.read_bytes()
    assert place in cli("check", "--online", wheel, status=1)
    middle = len(whole) // 2
    server.files[place] = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    assert place in cli("check", "--online", wheel, status=1)
    server.files[place] = whole
    assert "serves the model" in cli("check", "--online", wheel)


def test_a_model_wheel_that_the_loader_would_refuse_fails(downloaded, cli):
    wheel, model = downloaded
    files = members(model)
    files["_my_app_big_weights/manifest.json"] += b"\n"
    with zipfile.ZipFile(model, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    assert "differs from the model wheel" in cli("check", wheel, model, status=1)


def repacked(wheel):
    """The wheel with a bare METADATA, and a RECORD that fits."""
    files = {name: data for name, data in members(wheel).items() if not name.endswith("/RECORD")}
    return write_wheel(wheel, files)


def test_a_listed_model_is_held_to_the_threshold_that_check_is_given(cli, app):
    app.edit("models.yaml", "100kB", "1MB")
    output = cli("check", app.wheel(), "--threshold", "100kB", status=1)
    assert "at or over the threshold of 100.0 kB" in output


def test_a_wheel_is_held_to_its_projects_hashes_and_size_limit(cli, app):
    def pin():
        digest = hashlib.sha256((app.root / "models/small.onnx").read_bytes()).hexdigest()
        app.write("models.yaml", f"models: {{m: {{source: models/small.onnx, sha256: {digest}}}}}")

    pin()
    wheel = app.wheel()
    app.add_line("policy: {max-wheel-size: 1kB}")
    assert "max-wheel-size" in cli("check", wheel, cwd=app.root, status=1)
    models.save(models.mlp(4, 4), app.root / "models/small.onnx")
    pin()
    assert "had another sha256" in cli("check", wheel, cwd=app.root, status=1)


@pytest.mark.parametrize("keys", ["", ", extra: big, download: 'https://example.org/'"])
def test_a_wheel_that_lost_its_pin_fails(keys, cli, app):
    app.write("models.yaml", f"models: {{big: {{source: models/big.onnx, wheel: big{keys}}}}}")
    app.build("-t", "wheel")
    cli("check", wheel := app.artifact("my_app-*.whl"))
    assert "which its METADATA lacks" in cli("check", repacked(wheel), status=1)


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
        lambda manifest: manifest["models"]["big"].update(weight_bytes=[]),
    ],
)
def test_a_manifest_with_a_value_of_the_wrong_type_is_named(change, cli, app):
    wheel, name = app.wheel(), "my_app/_weights/manifest.json"
    files = members(wheel)
    change(manifest := json.loads(files[name]))
    write_wheel(wheel, {**files, name: json.dumps(manifest).encode()})
    for command in ("check", "inspect"):
        assert "manifest.json is damaged" in cli(command, wheel, status=1)

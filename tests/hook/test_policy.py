import pytest

from tests.support import models
from tests.support.apps import members, unpack
from tests.support.zips import write_wheel

pytestmark = pytest.mark.fast


@pytest.mark.parametrize("name", ["no", "big"])
@pytest.mark.parametrize("store", [models.save, models.save_external])
def test_an_unlisted_model_fails_with_lines_that_leave_it_in_place(store, name, app, tmp_path):
    app.wheel()
    source = store(models.mlp(200, 200), app.root / f"my_app/data/{name}.onnx")
    output = app.failure("-t", "wheel")
    assert f"my_app/data/{name}.onnx (16" in output
    app.edit("models.yaml", "models:\n", "models:\n" + output.split("models:\n")[1])
    installed = unpack(app.wheel(), tmp_path / "site") / f"my_app/data/{name}.onnx"
    assert models.places(installed)
    assert models.run(installed) == models.run(source)


def test_small_or_unshipped_models_need_no_listing(app):
    models.save(models.mlp(8, 8), app.root / "my_app/tiny.onnx")
    models.save(models.mlp(200, 200), app.root / "research/draft.onnx")
    assert "warning: in the sdist, research/draft.onnx" in app.build().output
    assert "my_app/tiny.onnx" in members(app.artifact("*.whl"))


@pytest.mark.parametrize("table", ["force-include", "shared-data", None])
def test_there_is_no_way_around_the_listing(table, app):
    models.save(models.mlp(200, 200), app.root / "extra/M.ONNX")
    if table:
        app.append(
            "pyproject.toml", f'[tool.hatch.build.targets.wheel.{table}]\nextra = "my_app/x"'
        )
    else:
        app.edit("models.yaml", "models/big.json", "extra")
    assert "without being listed" in app.failure("-t", "wheel")


def test_never_needs_a_reason(app):
    app.edit("models.yaml", "    files:", "    externalize: never\n    files:")
    assert "models.yaml:4: models.big: models/big.onnx is 289.4 kB" in app.failure()
    app.edit("models.yaml", "    files:", "    reason: a vendor tool reads it\n    files:")
    assert (
        members(app.wheel())["my_app/_weights/big/big.onnx"]
        == (app.root / "models/big.onnx").read_bytes()
    )


def test_max_wheel_size(app):
    size = app.wheel().stat().st_size
    app.policy(f"max-wheel-size: {size}")
    app.wheel()
    app.edit("models.yaml", str(size), str(size - 1))
    assert "max-wheel-size" in app.failure()


def test_every_bad_source_is_reported_at_once(app):
    (app.root / "models/big.onnx").unlink()
    app.write("models/big.json", "version https://git-lfs.github.com/spec/v1\n")
    app.edit(
        "models.yaml", "small.onnx", f"small.onnx\n    sha256: {'0' * 64}\n    files: ['*.none']"
    )
    output = app.failure()
    assert "models.yaml:5: models.big.source: models/big.onnx does not exist" in output
    assert "models.yaml:6: models.big.files[0]: models/big.json is a Git LFS pointer" in output
    assert (
        "models.yaml:8: models.small.source: models/small.onnx does not match its sha256" in output
    )
    assert "models.yaml:10: models.small.files[0]: *.none matches no files" in output


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("models.yaml", "models:", "modls:", "Did you mean 'models'"),
        ("models.yaml", "policy:", "package: my_ap\npolicy:", "Did you mean 'my_app'"),
        ("models.yaml", "models/big.json", "{source: README.md, name: BIG.onnx}", "would clash"),
        (
            "models.yaml",
            "models/big.json",
            "models/big.json, {source: README.md, name: big.json}",
            "both ship",
        ),
        ("pyproject.toml", "weights]", 'weights]\nconfig = "m.yml"', "m.yml does not exist"),
        ("pyproject.toml", "weights]", 'weights]\nconfg = "m.yml"', "Did you mean 'config'"),
        (
            "pyproject.toml",
            "weights]",
            'weights]\n[tool.hatch.build]\npackages = ["my_app", "two"]',
            "package: my_app",
        ),
    ],
)
def test_a_wrong_config_fails_cleanly(file, old, new, message, app):
    app.write("two/__init__.py", "")
    app.edit(file, old, new)
    assert message in app.failure()


def test_the_apps_own_weights_module_is_not_overwritten(app):
    app.write("my_app/_weights.py", "")
    assert "my_app/_weights.py is in the way" in app.failure()


@pytest.mark.parametrize("name", ["x.onnx.bak", "x.pb", "decoder"])
def test_a_model_is_known_by_its_content(name, app):
    proto = models.mlp(200, 200)
    models.save(proto, app.root / "my_app" / name)
    assert f"my_app/{name} (16" in app.failure()
    models.save(proto.SerializeToString()[:150_000], app.root / "my_app" / name)
    assert "is cut off" in app.failure()


def test_other_large_files_ship_and_an_ort_file_draws_a_warning(app, cli):
    for name, head in {"a.bin": b"\x08\x01\x3a", "c.ort": b"\0\0\0\0ORTM"}.items():
        models.save(head + models.floats(50_000).tobytes(), app.root / "my_app" / name)
    built = app.build("-t", "wheel").output
    for output in (built, cli("plan", app.root), cli("check", app.artifact("*"))):
        assert output.count("warning: my_app/") == 1
        assert "is an onnxruntime .ort file" in output


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.bin", b"version https://git-lfs.github.com/spec/v1\n", "d.bin is a Git LFS pointer"),
        ("b.onnx", b"\xff" * 99, "b.onnx is not an ONNX model"),
        ("b.onnx", b"", "b.onnx is empty"),
        ("b.onnx", b"<!DOCTYPE html>", "b.onnx is an HTML or XML page"),
        ("b.pb", models.mlp(8, 8).SerializeToString()[:300], "is cut off"),
        ("b.onnx", None, "my_app/weights.bin is missing from the wheel"),
    ],
    ids=["lfs", "garbage", "empty", "page", "cut", "no data"],
)
def test_a_file_that_cannot_load_fails_every_command(name, content, message, app, cli, tmp_path):
    files = {n: data for n, data in members(app.wheel()).items() if ".dist-info/" not in n}
    path = app.root / "my_app" / name
    if content is None:
        models.save_external(models.mlp(8, 8), path)
        app.write(".gitignore", "*.bin\n")
    else:
        models.save(content, path)
    wheel = write_wheel(
        tmp_path / "my_app-1.0-py3-none-any.whl", {**files, f"my_app/{name}": path.read_bytes()}
    )
    assert message in app.failure()
    assert message in app.failure("-t", "sdist")
    assert message in cli("plan", app.root, status=1)
    assert message in cli("check", wheel, status=1)


def test_settings_that_leave_a_model_inline_need_a_true_reason(app):
    app.policy("min-tensor-size: 1MB")
    assert "of weights inline" in app.failure()
    app.edit("models.yaml", "    files:", "    reason: false\n    files:")
    assert "of weights inline" in app.failure()
    app.edit("models.yaml", "false", "a vendor tool reads it")
    app.wheel()


def test_a_graph_under_files_brings_its_data(app, tmp_path):
    source = models.save_external(models.mlp(20, 20), app.root / "other/head.onnx")
    app.edit("models.yaml", "models/big.json", "{source: other/head.onnx, name: sub/h.onnx}")
    site = unpack(app.wheel(), tmp_path / "site")
    assert models.run(site / "my_app/_weights/big/sub/h.onnx") == models.run(source)


@pytest.mark.parametrize(
    ("admitted", "warns"),
    [(">=3.9", True), ("~=3.8.2", True), (">3.9", True), (">=3.10,<4", False)],
)
def test_a_python_that_the_loader_cannot_run_on_draws_a_warning(admitted, warns, app, cli):
    app.edit("pyproject.toml", ">=3.10", admitted)
    assert ("the loader needs Python 3.10" in cli("plan", app.root)) == warns

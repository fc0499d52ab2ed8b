"""Model wheels through real installers and an index, and wheels from other backends."""

import sys

import pytest

from tests.support import models
from tests.support.apps import SCRIPTS, App, call, members

BACKENDS = {
    "setuptools": (
        "setuptools.build_meta",
        '[tool.setuptools.package-data]\nmy_app = ["data/*"]\n',
    ),
    "poetry-core": ("poetry.core.masonry.api", ""),
    "uv_build": ("uv_build", ""),
}
OWN_SESSION = """
import importlib.resources, onnxruntime
from my_app._weights import load
path = importlib.resources.files("my_app") / "data/m.onnx"
print(onnxruntime.InferenceSession(str(path)).get_inputs()[0].name, load("m").path == path)
"""


def weights(*arguments, cwd):
    return call(sys.executable, "-m", "hatch_weights", *arguments, cwd=cwd).output


def publish(server, app):
    """Serve dist/ as a simple index."""
    for wheel in app.root.glob("dist/*.whl"):
        if f"/files/{wheel.name}" not in server.files:
            server.publish(wheel.name, wheel.read_bytes())


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_second_release_downloads_no_weights(installer, app, venv, server):
    app.edit("models.yaml", "    files:", "    wheel: my-app-big\n    extra: voice\n    files:")
    app.edit("pyproject.toml", '"numpy", "onnxruntime"', "")
    options = [
        "--no-cache-dir" if installer == "pip" else "--no-cache",
        "--index-url",
        f"{server.url}/simple",
    ]
    install = getattr(venv, installer)

    def release(version):
        app.build("-t", "wheel")
        publish(server, app)
        server.requests.clear()
        install(*options, f"my-app[voice]=={version}")
        venv.assert_models_load()
        return any("/files/my_app_big" in path for path, _ in server.requests)

    assert release("1.0")
    app.edit("pyproject.toml", '"1.0"', '"1.1"')
    assert not release("1.1")
    app.edit("pyproject.toml", '"1.1"', '"1.2"')
    app.write("models/big.json", "{}")
    assert release("1.2")

    call(SCRIPTS / "uv", "pip", "uninstall", "--python", venv.python, "my-app-big")
    assert 'pip install "my-app[voice]"' in venv.use_models(ok=False).output
    install(*options, "my-app[voice]")
    call(SCRIPTS / "uv", "pip", "uninstall", "--python", venv.python, "my-app")
    install(*options, "my-app")
    venv.assert_models_load()


def test_an_editable_install_needs_nothing_published(make_app, venv_at):
    app = make_app()
    app.edit("models.yaml", "    files:", "    wheel: my-app-big\n    test: true\n    files:")
    (app.root.parent / "small.onnx").rename(app.root / "src/my_app/small.onnx")
    app.edit(
        "models.yaml", "../small.onnx", "src/my_app\n    include: '*.onnx'\n    keep-path: true"
    )
    call(SCRIPTS / "uv", "sync", "--python", sys.executable, cwd=app.root)
    venv_at(app.root / ".venv").assert_models_load()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_project_on_another_backend_adopts_it(backend, venv, tmp_path):
    app = App.bare(tmp_path / "app", layout="src/")
    module, table = BACKENDS[backend]
    app.edit("pyproject.toml", '"hatchling", "hatch-weights"', f'"{backend}"')
    app.edit("pyproject.toml", "hatchling.build", module)
    app.edit("pyproject.toml", "[tool.hatch.build.hooks.weights]\n", table)
    models.save(models.mlp(200, 200), app.root / "src/my_app/data/m.onnx")
    call(SCRIPTS / "uv", "build", "--wheel", "--python", sys.executable, cwd=app.root)
    wheel = app.artifact("*.whl")
    weights("repair", wheel, "--threshold", "100kB", cwd=tmp_path)

    last_line = weights("init", cwd=app.root).splitlines()[-1]
    assert ("repair dist/*.whl" in last_line) == (backend != "uv_build")  # That one is switched.
    weights("repair", "dist/*.whl", "--threshold", "100kB", cwd=app.root)
    for folder in (tmp_path, app.root):
        repaired = folder / "wheelhouse" / wheel.name
        assert "my_app/data/m.onnx.data" in members(repaired)
        weights("check", repaired, cwd=folder)
        venv.uv(
            "--reinstall-package",
            "my-app",
            "--link-mode",
            "hardlink",
            "--cache-dir",
            tmp_path / "uv",
            repaired,
        )
        assert call(venv.python, "-c", OWN_SESSION).stdout == "x True\n"


def test_magikas_published_wheel_still_identifies_files(venv, tmp_path):
    call(
        sys.executable,
        "-m",
        "pip",
        "download",
        "--no-deps",
        "--only-binary=:all:",
        "magika",
        cwd=tmp_path,
    )
    weights("repair", "magika-*.whl", "--threshold", "1MB", cwd=tmp_path)
    (wheel,) = tmp_path.glob("wheelhouse/*")
    assert any(name.endswith("/model.onnx.data") for name in members(wheel))
    weights("check", "--run", wheel, cwd=tmp_path)
    venv.uv(wheel)
    code = "import magika, sys; print(magika.Magika().identify_path(sys.argv[1]).output.label)"
    assert call(venv.python, "-c", code, __file__).stdout == "python\n"


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("extra", ["", "voice"])
def test_installing_the_sdist_brings_the_model_wheel(extra, installer, make_app, venv):
    app = make_app()
    setting = f"    extra: {extra}\n" if extra else ""
    app.edit("models.yaml", "    files:", f"    wheel: my-app-big\n{setting}    files:")
    app.build()
    wanted = f"my-app[{extra}]" if extra else "my-app"
    requirement = f"{wanted} @ {app.artifact('*.tar.gz').as_uri()}"
    getattr(venv, installer)("--find-links", app.root / "dist", requirement)
    venv.assert_models_load()

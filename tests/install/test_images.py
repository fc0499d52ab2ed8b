"""The guide's Dockerfiles, layer by layer."""

from importlib.metadata import version

import pytest

from tests.support import manual, models
from tests.support.apps import REPOSITORY
from tests.support.images import Builder, digest

BUILD = "rm -rf dist && hatch-weights pin && python -m hatchling build -t wheel"


@pytest.fixture
def app(guide_app):
    guide_app.edit("models.yaml", "    test: true\n", "")
    pins = (f"{name}=={version(name)}\n" for name in ("numpy", "onnxruntime"))
    guide_app.write("requirements.txt", "".join(pins))
    return guide_app


@pytest.mark.parametrize("tool", ["uv", "pip"])
def test_a_code_only_release_changes_one_small_layer(tool, app, tmp_path):
    expected = app.train(0)
    (dockerfile,) = manual.blocks("guides/release.md", f"With {tool}", "dockerfile")
    builder = Builder(tmp_path / "docker")

    def release():
        app.shell(BUILD)
        if tool == "uv":
            app.shell("uv lock")
        return builder.build(dockerfile, app.root)

    first = release()
    app.edit("pyproject.toml", '"1.0"', '"1.1"')
    app.append("src/my_app/__main__.py", "print('new')\n")
    second = release()

    assert digest(second.layers[-2].folder) == digest(first.layers[-2].folder)  # The cache.
    assert second.layers[:-1] == first.layers[:-1]
    assert second.layers[-1].size < 1_000_000
    # The container uses the prepared weights of the first release, and does not prepare again.
    assert second.layers[-2].size > 1_000_000
    output, written = builder.run(second)
    assert output == f"{expected}new\n"
    assert written < 100_000


def test_folder_and_share_use_the_cache_of_the_image(app, tmp_path):
    models.save(models.mlp(1200, 1200, 1200), app.root / "models/voice.onnx")
    (dockerfile,) = manual.blocks("guides/release.md", "With pip", "dockerfile")
    path_step = "python -m my_app._weights path voice"
    assert f"| `folder()` | `{path_step}`" in (REPOSITORY / "docs/deployment.md").read_text("utf-8")
    builder = Builder(tmp_path / "docker")
    for mode, step in (("auto", path_step), ("plain", "python -m my_app")):
        code = f"""
            import onnxruntime
            from my_app._weights import load, share, status
            share()
            session = onnxruntime.InferenceSession(load("voice").folder({mode!r}) / "voice.onnx")
            print(status()[0].mode)
        """
        app.write("src/my_app/__main__.py", code)
        app.shell(BUILD)
        changed = dockerfile.replace("python -m my_app._weights prepare voice", step)
        output, written = builder.run(builder.build(changed, app.root))
        assert output == "prepared\n"
        assert written < 100_000

"""The guide's Dockerfiles, layer by layer."""

from importlib.metadata import version

import pytest

from tests.support import manual
from tests.support.images import Builder, digest


@pytest.mark.parametrize("tool", ["uv", "pip"])
def test_a_code_only_release_changes_one_small_layer(tool, guide_app, tmp_path):
    app, expected = guide_app, guide_app.train(0)
    app.edit("models.yaml", "    test: true\n", "")
    pins = (f"{name}=={version(name)}\n" for name in ("numpy", "onnxruntime"))
    app.write("requirements.txt", "".join(pins))
    (dockerfile,) = manual.blocks("guides/release.md", f"With {tool}", "dockerfile")
    builder = Builder(tmp_path / "docker")

    def release():
        app.shell("rm -rf dist && hatch-weights pin && python -m hatchling build -t wheel")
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

"""The guide to adopting hatch-weights in an existing package does what it says."""

import pytest

from tests.support import manual, models
from tests.support.apps import App, members, python, unpack
from tests.support.builds import build

GUIDE = "guides/existing-package.md"
CODE = """\
    from pathlib import Path
    import onnxruntime
    MODEL = Path(__file__).parent / "data/vad.onnx"
    session = onnxruntime.InferenceSession(MODEL)
"""


@pytest.fixture
def app(tmp_path):
    app = App.bare(tmp_path / "project")
    app.edit("pyproject.toml", "[tool.hatch.build.hooks.weights]\n", "")
    models.save(models.mlp(60, 60), app.root / "my_app/data/vad.onnx")
    app.write("my_app/vad.py", CODE)
    return app


def follow(heading, app, cli, *more):
    """Run the commands under a heading. `hatch build` would only fetch Hatchling and call it."""
    (commands,) = manual.blocks(GUIDE, heading, "sh")
    for command in commands.splitlines():
        program, *arguments = command.split()
        if command == "hatch build":
            app.build()
        else:
            assert program == "hatch-weights"
            cli(*arguments, *more, cwd=app.root)


def assert_both_ways_work(wheel, site):
    (use,) = manual.blocks(GUIDE, "Use the loader", "python")
    code = f"import my_app.vad\n{use}\nprint(session.get_inputs()[0].name)"
    assert python(code, path=unpack(wheel, site), cwd=site).stdout == "x\n"


def test_with_hatchling(app, cli, tmp_path):
    follow("With Hatchling", app, cli)
    (listed,) = manual.blocks(GUIDE, "With Hatchling", "yaml")
    assert (app.root / "models.yaml").read_text().endswith(listed)
    assert_both_ways_work(app.artifact("*.whl"), tmp_path / "site")
    app.add_line("    externalize: always")
    assert "my_app/data/vad.onnx.data" in members(build(app.root)[0])


def test_with_another_backend(app, cli, tmp_path):
    wheel, _ = build(app.root)
    follow("With another build backend", app, cli, "--threshold", "10kB")
    assert "my_app/data/vad.onnx.data" in members(app.root / "wheelhouse" / wheel.name)
    assert_both_ways_work(app.root / "wheelhouse" / wheel.name, tmp_path / "site")


def test_the_error_is_the_one_that_is_shown(app, cli):
    app.edit("my_app/vad.py", "(MODEL)", "(MODEL.read_bytes())")
    (shown,) = manual.blocks(GUIDE, "If the build refuses", "")
    assert " ".join(shown.split()[:20]) in cli(
        "repair", build(app.root)[0], "--threshold", "10kB", status=1
    )

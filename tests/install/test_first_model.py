"""The guide to shipping a first model does what it says."""

from tests.support import manual, models
from tests.support.apps import SCRIPTS, App, call, members


def blocks(heading, language):
    return manual.blocks("guides/first-model.md", heading, language)


def test_from_a_plain_project_to_a_session(venv, tmp_path):
    app = App(tmp_path / "project")
    (tree,) = blocks("Start with a project", "text")
    for name in tree.split():
        app.write(name, "")
    app.write("pyproject.toml", *blocks("Start with a project", "toml"))
    models.save(models.mlp(1024, 4096, 4096, 1024), app.root / "models/voice.onnx")

    def follow(heading, programs=SCRIPTS):
        (script,) = blocks(heading, "sh")
        return call("sh", "-ec", script, cwd=app.root, env=manual.path_with(programs)).output

    follow("List the model")
    assert (app.root / "models.yaml").read_text().endswith(*blocks("List the model", "yaml"))

    printed, shipped = blocks("Build", "text")
    assert set(printed.splitlines()) <= set(follow("Build").splitlines())
    assert set(shipped.split()) <= members(app.artifact("*.whl")).keys()

    venv.uv("pip")
    follow("Install and run", venv.root / "bin")
    ran = call(venv.python, "-c", *blocks("Install and run", "python"), cwd=app.root)
    assert [ran.output] == blocks("Install and run", "text")

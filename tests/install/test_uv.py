"""The manual's releases, with the real uv, Hatch, twine and pip, against a loopback index."""

import re
import shutil

import pytest

from tests.support import manual, models

GUIDE = "guides/release.md"
LOGIN = {
    f"{tool}_{key}": "test" for tool in ("TWINE", "UV_PUBLISH") for key in ("USERNAME", "PASSWORD")
}


def at_index(server, script):
    """The manual's text with its index replaced. No upload may be left to a default address."""
    script = script.replace("https://models.example.org", server.url)
    assert "https://" not in script
    addressed = re.findall(rf"(?:twine upload|uv publish) --\w+-url {server.url}/", script)
    assert len(addressed) == len(re.findall("twine upload|uv publish", script))
    return script


def model_uploads(server):
    return [name for name in server.uploads if name.startswith("my_app_voice")]


def test_the_guide_from_pin_to_a_second_release(guide_app, venv, server):
    app, expected = guide_app, guide_app.train(0)
    (lock,) = manual.blocks(GUIDE, "Pin and lock", "sh")
    (printed,) = manual.blocks(GUIDE, "Pin and lock", "text")
    assert re.sub(r"==.*", "", printed) in re.sub(r"==.*", "", app.shell(lock).stdout)
    assert app.answer() == expected
    app.shell("uv sync --locked")
    assert app.answer() == expected

    in_venv = {"VIRTUAL_ENV": venv.root}
    for script in ("uv pip install .", "uv export --locked --no-editable | uv pip install -r -"):
        app.shell(script, in_venv)
        assert app.answer(venv) == expected
        app.shell("uv pip uninstall my-app my-app-voice", in_venv)

    upload, install = (at_index(server, block) for block in manual.blocks(GUIDE, "Upload", "sh"))
    for version in ("1.0", "1.1"):
        app.edit("pyproject.toml", '"1.0"', f'"{version}"')
        app.shell(*manual.blocks(GUIDE, "Build and check", "sh"))
        app.shell(upload, LOGIN)
    assert (len(server.uploads), len(model_uploads(server))) == (5, 1)
    app.shell(install, in_venv, cwd=app.root.parent)
    assert app.answer(venv) == expected

    # A fresh clone takes the model wheel from the index.
    (settings,) = manual.blocks(GUIDE, "The model wheel is on an index", "toml")
    app.edit("pyproject.toml", 'find-links = ["dist"]\n', "")
    app.append("pyproject.toml", at_index(server, settings))
    app.shell("rm -rf dist .venv && uv lock && uv sync --locked --no-editable")
    assert app.answer() == expected


def test_a_missing_or_stale_pin_never_gives_the_wrong_model(guide_app):
    app, first = guide_app, guide_app.train(0)
    app.edit("models.yaml", "    test: true\n", "")
    sync = "uv sync --locked --no-editable"
    app.shell(f"hatch-weights wheels && uv lock && {sync}")
    assert "hatch-weights pin" in app.answer(ok=False)
    assert "hatch-weights pin" in app.shell("uv build").output
    app.shell(f"hatch-weights pin && uv lock && {sync}")
    assert app.answer() == first

    second = app.train(1)
    assert "stale pin" in app.shell(sync, ok=False).output
    app.shell("uv sync --locked")
    assert app.answer() == second

    app.shell("hatch-weights pin && hatch-weights wheels")
    app.shell(sync, ok=False)
    app.shell("uv sync --frozen --no-editable")
    assert "hatch-weights pin" in app.answer(ok=False)
    app.shell(f"uv lock && {sync}")
    assert app.answer() == second


def test_a_workspace_with_a_model_in_an_included_extra(guide_app, tmp_path, venv_at):
    app, expected = guide_app, guide_app.train(0)
    root = tmp_path / "workspace"
    top = '[tool.uv]\nfind-links = ["dist"]\n[tool.uv.workspace]\nmembers = ["apps/*"]\n'
    models.save(top.encode(), root / "pyproject.toml")
    extras = '[project.optional-dependencies]\nvoice = []\nall = ["my-app[voice]"]'
    app.edit("pyproject.toml", '[tool.uv]\nfind-links = ["dist"]', extras)
    app.edit("pyproject.toml", "[tool.hatch.build.hooks.weights]\n", "")
    app.edit("models.yaml", "test: true", "extra: voice")
    app.root = shutil.move(app.root, root / "apps/api")

    app.shell(*manual.blocks(GUIDE, "A workspace", "sh"), cwd=root)
    assert (root / "pyproject.toml").read_text() == top
    assert "my-app[voice]" in app.answer(venv_at(root / ".venv"), ok=False)
    app.shell("uv sync --locked --no-editable --extra all")
    assert app.answer(venv_at(root / ".venv")) == expected

    expected = app.train(1)
    app.shell("hatch-weights pin && hatch-weights wheels -w ../../dist && uv lock")
    app.shell("uv sync --locked --no-editable --extra all")
    assert app.answer(venv_at(root / ".venv")) == expected
    app.edit("models.yaml", "models:\n", "models:\n  forgotten: models/voice.onnx\n")
    for folder, wheels in ((root, "dist"), (app.root, "../../dist")):
        check = f"hatch-weights check {wheels}/my_app-*.whl"
        assert "forgotten" in app.shell(check, cwd=folder, ok=False).output


@pytest.mark.skipif(not shutil.which("curl"), reason="the manual's commands need curl")
def test_two_releases_with_hatch_twine_and_pip(guide_app, venv, server):
    app, expected = guide_app, guide_app.train(0)
    app.edit("models.yaml", "test: true", "extra: voice")
    app.edit("pyproject.toml", '[tool.uv]\nfind-links = ["dist"]', "")
    steps = manual.blocks("releases.md", "End to end", "sh")
    build, upload, install = (at_index(server, step) for step in steps)
    for version in ("1.0", "1.1"):
        app.edit("pyproject.toml", '"1.0"', f'"{version}"')
        app.shell(build + upload, LOGIN)
    assert (len(server.uploads), len(model_uploads(server))) == (5, 1)
    app.shell(install, {"PIP_PYTHON": venv.python})
    assert app.answer(venv) == expected


@pytest.mark.parametrize("mode", ["copy", "hardlink", "symlink"])
def test_the_models_load_however_uv_links_their_files(mode, app, venv, tmp_path):
    venv.uv("--link-mode", mode, "--cache-dir", tmp_path / "uv", app.wheel())
    venv.assert_models_load()

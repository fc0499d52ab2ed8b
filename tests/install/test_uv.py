"""The manual's releases, with the real uv, Hatch, twine and pip, against a loopback index."""

import re
import shutil
import sys

import pytest

from tests.support import manual, models

GUIDE = "guides/release.md"
(INDEX,) = manual.blocks(GUIDE, "Give the model a wheel", "toml")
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
    # The lock file holds for a clone at another path, and from any of its folders.
    app.root = app.root.rename(app.root.with_name("clone"))
    app.shell("rm -rf .venv && cd src && uv sync --locked")
    assert app.answer() == expected

    in_venv = {"VIRTUAL_ENV": venv.root}
    app.shell("uv pip install .", in_venv)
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
    app.edit("pyproject.toml", '"./dist"\nformat = "flat"', f'"{server.url}/simple/"')
    app.shell("rm -rf dist .venv && uv lock && uv sync --locked --no-editable")
    assert app.answer() == expected


def test_a_missing_or_stale_pin_never_gives_the_wrong_model(guide_app):
    app, first = guide_app, guide_app.train(0)
    app.edit("models.yaml", "    test: true\n", "")
    app.edit("pyproject.toml", INDEX, '[tool.uv]\nfind-links = ["dist"]\n')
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
    top = f'{INDEX}[tool.uv.workspace]\nmembers = ["apps/*"]\n'
    models.save(top.encode(), root / "pyproject.toml")
    extras = '[project.optional-dependencies]\nvoice = []\nall = ["my-app[voice]"]'
    app.edit("pyproject.toml", INDEX, extras)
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
    app.edit("pyproject.toml", INDEX, "")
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


FIRST_WEIGHT = "from my_app._weights import load; print(float(load('{}').tensors['w0'][0, 0]))"


def test_the_daily_loop_from_a_fresh_uv_project(guide_app, plugin, tmp_path):
    app = type(guide_app)(tmp_path / "my-app")
    python = "{}.{}".format(*sys.version_info)
    app.shell(f"uv init --package --python {python} my-app", cwd=tmp_path)
    first = app.train(0)
    assert (
        "Switched from uv_build" in app.shell(f"hatch-weights init --requirement '{plugin}'").stdout
    )

    def run(name="voice", flags=""):
        return app.shell(f'uv run {flags} python -c "{FIRST_WEIGHT.format(name)}"')

    app.shell("uv add numpy onnxruntime")
    assert run().stdout == first
    second = app.train(1)
    assert run().stdout == second
    shutil.copy(app.root / "models/voice.onnx", app.root / "models/later.onnx")
    app.add_line("  later: models/later.onnx")
    assert run("later").stdout == second

    # `later` is not among uv's cache keys until `pin` has run.
    assert run("later", "--no-editable").stdout == second
    third = app.train(2)
    assert run("voice", "--no-editable").stdout == third
    shutil.copy(app.root / "models/voice.onnx", app.root / "models/later.onnx")
    assert run("later", "--no-editable").stdout == third
    app.shell("hatch-weights pin && uv sync --no-editable")
    assert "my-app" not in app.shell("uv sync --no-editable").output


def test_a_link_that_is_moved_to_an_older_model_is_seen(guide_app):
    app = guide_app
    app.write("models.yaml", "models: {voice: {source: latest.onnx, externalize: always}}")
    answers = {}
    for seed in (0, 1):
        answers[seed] = app.train(seed)
        (app.root / "models/voice.onnx").rename(app.root / f"models/{seed}.onnx")
    app.shell("mkdir dist")
    for seed in (1, 0):
        app.shell(
            f"ln -sf models/{seed}.onnx latest.onnx && hatch-weights pin && uv sync --no-editable"
        )
        assert app.answer() == answers[seed]


def test_an_older_folder_that_takes_the_place_of_the_models_is_seen(guide_app):
    app, older = guide_app, guide_app.train(0)
    app.write("models.yaml", "models: {voice: {source: models/voice.onnx, externalize: always}}")
    app.shell("mkdir dist && mv models older")
    app.train(1)
    app.shell("hatch-weights pin && uv sync --no-editable")
    app.shell("rm -r models && mv older models && uv sync --no-editable")
    assert app.answer() == older


def test_a_fresh_clone_with_a_downloaded_model_syncs_without_its_wheel(guide_app, server):
    app, expected = guide_app, guide_app.train(0)
    app.edit("models.yaml", "test: true", f"extra: voice\n    download: {server.url}/")
    app.edit("pyproject.toml", INDEX, "")
    app.shell("hatch-weights pin && uv sync --extra voice")
    assert app.answer() == expected


def test_pin_leaves_uv_with_the_index_of_a_parent_folder(guide_app, server):
    app = guide_app
    app.train(0)
    app.edit("pyproject.toml", INDEX, "")
    app.write("uv.lock", "")
    app.write("../uv.toml", f'[[index]]\nurl = "{server.url}/private"\ndefault = true\n')
    assert "/private" in app.shell("hatch-weights pin && uv lock --show-settings").output

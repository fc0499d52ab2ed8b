"""The guide to publishing on PyPI does what it says, with a loopback server as PyPI and as host."""

import re

from tests.support import manual, models
from tests.support.apps import SCRIPTS, App, call


def block(heading, language):
    (text,) = manual.blocks("guides/pypi.md", heading, language)
    return text


def test_from_a_project_to_a_session_on_a_users_machine(venv, server, plugin, tmp_path):
    app = App.bare(tmp_path / "project", requirement=plugin)
    models.save(models.mlp(500, 500), app.root / "models/voice.onnx")
    listing = block("Name the address", "yaml").replace("https://example.org", server.url)
    app.write("models.yaml", f"{listing}policy: {{threshold: 100kB}}\n")
    pypi = {
        "TWINE_REPOSITORY_URL": server.url,
        "TWINE_USERNAME": "author",
        "TWINE_PASSWORD": "any",
        "PIP_INDEX_URL": f"{server.url}/simple/",
        "PIP_EXTRA_INDEX_URL": "",
        "PIP_CONSTRAINT": "",
        "PIP_DISABLE_PIP_VERSION_CHECK": 1,
    }

    def shell(script, programs=SCRIPTS, env=pypi, **more):
        env = {**manual.path_with(programs), **env}
        return call("sh", "-ec", script, cwd=app.root, env=env, **more).output

    built = shell(block("Build", "sh"), env={})
    model_wheel = app.artifact("my_app_voice-*.whl")
    path = f"/releases/models/{model_wheel.name}"
    assert f"{server.url}/releases/models/" in built
    shell("twine check dist/my_app-*")

    assert "HTTP 404" in shell(block("Upload", "sh"), ok=False)
    server.files[path] = model_wheel.read_bytes()
    shell(block("Upload", "sh"))
    assert sorted(server.uploads) == ["my_app-1.0-py3-none-any.whl", "my_app-1.0.tar.gz"]

    venv.uv("pip")
    user = venv.root / "bin"
    shell(block("Use it", "sh"), user)
    assert not any("/simple/my-app-voice" in asked for asked, _ in server.requests)

    def use(cache, offline=1, **more):
        env = {"HATCH_WEIGHTS_CACHE_DIR": tmp_path / cache, "HATCH_WEIGHTS_OFFLINE": offline}
        return call(venv.python, "-I", "-c", block("Use it", "python"), env=env, **more).output

    assert server.url + path in use("first use", offline=0)

    image = {"HATCH_WEIGHTS_CACHE_DIR": tmp_path / "image"}
    shell(f"cd ..\n{block('Download ahead', 'sh')}", user, image)
    assert use("image") == ""

    shell(re.search(r'pip install "[^"]*"', use("empty", ok=False))[0], user)
    assert use("empty") == ""

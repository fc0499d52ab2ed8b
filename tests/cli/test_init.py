import re
import tarfile

import pytest
import tomlkit

from tests.support import models
from tests.support.apps import App, members, snapshot

PROJECT = """\
# About this project.
[build-system]
requires = [
  "hatchling", # The backend.
]
build-backend = "hatchling.build"

[project]
name = "my_app"  # Not My-App.
version = "1.0"
"""


@pytest.fixture
def fresh(tmp_path):
    app = App.bare(tmp_path / "app")
    app.write("pyproject.toml", PROJECT)
    return app


def test_init_then_build_gives_a_release(cli, fresh):
    for name in (
        "a/model.onnx",
        "b/model.onnx",
        "my_app/no.onnx",
        "声 1.onnx",
        "env/x.onnx",
        ".hidden/x.onnx",
    ):
        models.save(models.mlp(4, 4), fresh.root / name)
    fresh.write("env/pyvenv.cfg", "")
    fresh.write("my_app/no.onnx.json", "{}")
    cli("init", cwd=fresh.root)
    text = (fresh.root / "pyproject.toml").read_text()
    kept = [line for line in text.splitlines() if line in PROJECT.splitlines()]
    assert "\n".join(kept).startswith(PROJECT)
    assert '"hatch-weights @ file://' in text
    found = {name.split("_weights/")[-1] for name in members(fresh.wheel()) if ".onnx" in name}
    assert found == {
        "model/model.onnx",
        "b-model/b-model.onnx",
        "my_app/no.onnx",
        "my_app/no.onnx.json",
        "声-1/声-1.onnx",
    }


def test_init_overwrites_nothing(cli, fresh):
    fresh.write("models.yaml", "# mine\n")
    assert cli("init", fresh.root, "--json").written == ["pyproject.toml"]
    before = snapshot(fresh.root)
    assert cli("init", fresh.root, "--json").written == []
    assert snapshot(fresh.root) == before
    assert (fresh.root / "models.yaml").read_text() == "# mine\n"


@pytest.mark.parametrize(
    "text",
    [
        PROJECT.replace("\n", "\r\n"),
        PROJECT[PROJECT.index("[project]") :],
        PROJECT + "[tool.hatch.build.hooks.custom]\n[tool.ruff]\n[tool.hatch.version]\n",
        PROJECT + "[tool.hatch.build]\nhooks = {custom = {}}\n",
        PROJECT + "[tool.hatch]\nbuild.hooks.custom.path = 'x'\n",
    ],
    ids=["crlf", "no build-system", "scattered", "inline", "dotted"],
)
def test_any_layout_of_pyproject_gets_the_hook(text, cli, fresh):
    path = models.save(text.encode(), fresh.root / "pyproject.toml")
    cli("init", fresh.root, "--requirement", "hatch-weights @ git+https://example.org/hw")
    after = path.read_bytes().decode()
    document = tomlkit.parse(after)
    assert set(document["tool"]["hatch"]["build"]["hooks"]) == {
        "weights",
        *["custom"] * ("custom" in text),
    }
    assert document["build-system"]["requires"] == [
        "hatchling",
        "hatch-weights @ git+https://example.org/hw",
    ]
    assert after.count("\r\n") == after.count("\n") * ("\r" in text)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("[", "pyproject.toml"),
        ("[tool.hatch.build]\nexclude = 1", "pyproject.toml"),
        ("[tool.hatch.build.hooks.weights]\nenable-by-default = false", "Remove"),
    ],
)
def test_a_project_that_cannot_take_the_hook_is_left_alone(line, cause, cli, fresh):
    fresh.append("pyproject.toml", line)
    before = snapshot(fresh.root)
    assert cause in cli("init", fresh.root, status=1)
    assert snapshot(fresh.root) == before


@pytest.mark.parametrize("text", ["[build]\nskip-excluded-dirs = true\n", "[envs.default]\n"])
@pytest.mark.parametrize("has_hook", [False, True])
def test_the_hook_goes_where_hatch_will_read_it(text, has_hook, cli, fresh):
    models.save(models.mlp(4, 4), fresh.root / "m.onnx")
    fresh.write("hatch.toml", text)
    fresh.append("pyproject.toml", "[tool.hatch.build.hooks.weights]\n" * has_hook)
    cli("init", fresh.root)
    assert "my_app/_weights/m/m.onnx" in members(fresh.wheel())


@pytest.mark.parametrize("backend", ["flit", "setup.py", "setup.py alone"])
def test_another_backend_gets_models_yaml_and_the_repair_command(backend, cli, fresh):
    if backend == "flit":
        fresh.edit("pyproject.toml", "hatchling.build", "flit_core.buildapi")
    else:
        fresh.write("setup.py", "")
        fresh.write("pyproject.toml", PROJECT[PROJECT.index("[project]") :])
    if backend == "setup.py alone":
        (fresh.root / "pyproject.toml").unlink()
    models.save(models.mlp(4, 4), fresh.root / "my_app/data/vad.onnx")
    before = snapshot(fresh.root)
    output = cli("init", fresh.root)
    assert "hatch-weights repair dist/*.whl" in output
    assert 'build-backend = "hatchling.build"' in output
    assert "keep-path: true" in (fresh.root / "models.yaml").read_text()
    assert before.items() < snapshot(fresh.root).items()


def test_an_export_is_one_model_with_the_merged_decoder_alone(cli, fresh):
    names = ["encoder_model", "decoder_model", "decoder_with_past_model", "decoder_model_merged"]
    for name in names:
        models.save(models.mlp(4, 4), fresh.root / f"models/t5/onnx/{name}.onnx")
    for name in ("config.json", "model.safetensors"):
        fresh.write(f"models/t5/{name}", "{}")
    models.save(models.mlp(4, 4), fresh.root / "voices/en voice.onnx")
    fresh.write("voices/en voice.onnx.json", "{}")
    assert cli("init", fresh.root, "--json").models == ["models/t5", "voices/en voice.onnx"]
    assert "warning: models.yaml" not in cli("plan", fresh.root)
    assert {
        n.split("_weights/")[1] for n in members(fresh.wheel()) if re.search("/(t5|en-)", n)
    } == {
        "t5/config.json",
        "t5/onnx/decoder_model_merged.onnx",
        "t5/onnx/encoder_model.onnx",
        "en-voice/en-voice.onnx",
        "en-voice/en-voice.onnx.json",
    }


@pytest.mark.parametrize("folder", ["my_app/data", "models/export"])
@pytest.mark.parametrize("ignored", ["", "*.onnx\n*.bin\n"])
def test_only_what_libraries_need_ships_and_every_file_is_named(folder, ignored, cli, fresh):
    models.save_external(models.mlp(64, 64), fresh.root / folder / "m [1].onnx", "w.bin")
    needed = ["m [1].onnx", "w.bin", "tokenizer.json", "1_Pooling/config.json"]
    private = ["credentials.json", "config.json", "db_config.json", "api_tokens.txt", "license.key"]
    for name in (*needed[2:], *private):
        fresh.write(f"{folder}/{name}", '"SECRET"' if name in private else "{}")
    fresh.write(".gitignore", ignored + "".join(f"/{folder}/{name}\n" for name in private))
    listed, others = cli("init", fresh.root).split("It does not list these")
    assert all(f"{folder}/{name}\n" in listed for name in needed)
    assert all(f"{folder}/{name}\n" in others for name in private)

    shipped = members(fresh.wheel())
    assert all(any(n.endswith(name) for n in shipped) for name in needed if name != "w.bin")
    assert not any(b'"SECRET"' in content for content in shipped.values())
    assert not any(n.endswith("credentials.json") for n in names_in(fresh.sdist()))


def names_in(sdist):
    with tarfile.open(sdist) as archive:
        return {name.partition("/")[2] for name in archive.getnames()}


def test_an_export_that_git_ignores_whole_keeps_its_config(cli, fresh):
    models.save(models.mlp(4, 4), fresh.root / "models/t5/m.onnx")
    for name in ("config.json", "token.txt"):
        fresh.write(f"models/t5/{name}", "{}")
    fresh.write(".gitignore", "models/\n")
    cli("init", fresh.root)
    shipped = {name.split("/t5/")[1] for name in members(fresh.wheel()) if "/t5/" in name}
    assert shipped == {"m.onnx", "config.json"}


@pytest.mark.parametrize("table", ["build", "build.targets.wheel"])
def test_what_hatch_excludes_is_passed_over(table, cli, fresh):
    for name in ("my_app/m.onnx", "my_app/internal.onnx", "research/next.onnx"):
        models.save(models.mlp(4, 4), fresh.root / name)
    fresh.append("pyproject.toml", f"[tool.hatch.{table}]\nexclude = ['internal.*', '/research']\n")
    assert cli("init", fresh.root, "--json").models == ["my_app/m.onnx"]


def test_so_is_a_model_of_the_package_that_hatchs_include_does_not_name(cli, fresh):
    for name in ("my_app/m.onnx", "my_app/internal.onnx"):
        models.save(models.mlp(4, 4), fresh.root / name)
    fresh.append("pyproject.toml", "[tool.hatch.build]\ninclude = ['my_app/*.py', 'm.onnx']\n")
    assert cli("init", fresh.root, "--json").models == ["my_app/m.onnx"]


def test_a_hook_on_the_wheel_alone_is_given_to_the_sdist_too(cli, fresh):
    models.save(models.mlp(4, 4), fresh.root / "m.onnx")
    fresh.write(".gitignore", "*.onnx\n")
    fresh.append(
        "pyproject.toml", "[tool.hatch.build.targets.wheel.hooks.weights]\nconfig = 'a/m.yml'"
    )
    cli("init", fresh.root)
    assert {"a/m.yml", "m.onnx"} <= names_in(fresh.sdist())


UV_BUILD = '[build-system]\nrequires = ["uv_build>=0.8"]\nbuild-backend = "uv_build"\n'


@pytest.fixture(params=[UV_BUILD, ""], ids=["uv_build", "no backend"])
def without_hatchling(request, tmp_path):
    app = App.bare(tmp_path / "app", layout="src/")
    app.write("pyproject.toml", request.param + PROJECT[PROJECT.index("[project]") :])
    models.save(models.mlp(4, 4), app.root / "src/my_app/vad.onnx")
    app.write(".gitignore", "*.onnx\n_version.py\n")
    return app


def test_the_backend_is_switched_where_that_ships_the_same_files(without_hatchling, cli):
    app = without_hatchling
    app.write("notes.txt", "Private.")
    assert "Switched from" in cli("init", app.root)
    assert "uv_build" not in (app.root / "pyproject.toml").read_text()
    assert {"my_app/__init__.py", "my_app/vad.onnx"} <= members(app.wheel()).keys()
    assert "notes.txt" not in names_in(app.sdist())
    assert cli("init", app.root, "--json").written == []


def test_it_is_also_switched_where_models_yaml_lists_the_ignored_model(without_hatchling, cli):
    without_hatchling.write("models.yaml", "models: {vad: src/my_app/vad.onnx}")
    assert "Switched from" in cli("init", without_hatchling.root)


def test_the_backend_stays_where_hatchling_would_lose_a_file(without_hatchling, cli):
    app = without_hatchling
    app.write("src/my_app/_version.py", "")
    before = snapshot(app.root)
    assert "Hatchling would leave out my_app/_version.py" in cli("init", app.root)
    assert before.items() < snapshot(app.root).items()


@pytest.mark.parametrize(
    ("backend", "name", "line"),
    [
        ("", "src/helpers/__init__.py", ""),
        ("", "src/my_app/settings.json", ""),
        (UV_BUILD, "data/a.txt", "[tool.uv.build-backend]\ndata = {data = 'data'}"),
        (UV_BUILD, "a.txt", "dependencies = ['tool @ https://example.org/tool.zip']"),
    ],
)
def test_the_backend_stays_where_the_result_could_differ(backend, name, line, cli, tmp_path):
    app = App.bare(tmp_path / "app", layout="src/")
    app.write("pyproject.toml", backend + PROJECT[PROJECT.index("[project]") :] + line)
    app.write(name, "")
    assert cli("init", app.root, "--json").written == ["models.yaml"]


def workspace(root, top, *names):
    """A uv workspace whose root has a model of its own, and these members."""
    text = f"{top}[tool.uv.workspace]\nmembers = ['apps/*']\n"
    models.save(text.encode(), root / "pyproject.toml")
    models.save(models.mlp(4, 4), root / "models/shared.onnx")
    apps = [App.bare(root / "apps" / name) for name in names]
    for app in apps:
        app.write("pyproject.toml", PROJECT)
    return text, apps


TOP = '[project]\nname = "top"\nversion = "0"\n'


@pytest.mark.parametrize("top", ["", TOP, PROJECT + "[tool.uv]\npackage = false\n"])
@pytest.mark.parametrize("folder", [".", "apps/api"])
def test_the_only_package_of_a_workspace_gets_the_roots_models(folder, top, cli, tmp_path):
    text, (api,) = workspace(tmp_path, top, "api")
    cli("init", folder)
    assert (tmp_path / "pyproject.toml").read_text() == text
    assert not (tmp_path / "models.yaml").exists()
    assert "source: ../../models/shared.onnx" in (api.root / "models.yaml").read_text()
    assert "my_app/_weights/shared/shared.onnx" in cli("plan", api.root)


def test_a_virtual_root_sets_up_the_members_that_have_models(cli, tmp_path):
    _, (api, _) = workspace(tmp_path, "", "api", "plain")
    assert "Run this in the member" in cli("init", status=1)
    models.save(models.mlp(4, 4), api.root / "own.onnx")
    found = cli("init", "--json")
    assert found.written == ["apps/api/models.yaml", "apps/api/pyproject.toml"]
    assert found.models == ["apps/api/own.onnx"]
    assert "models/shared.onnx is in no member" in cli("init")


def test_a_root_that_is_a_package_leaves_its_members_models_alone(cli, tmp_path):
    _, (api,) = workspace(tmp_path, PROJECT, "api")
    models.save(models.mlp(4, 4), api.root / "own.onnx")
    assert cli("init", "--json").models == ["models/shared.onnx"]
    assert "has models of its own" in cli("init")

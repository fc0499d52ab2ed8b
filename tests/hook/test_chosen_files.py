"""Nothing ships that the user did not choose: no file that git ignores, and no credential."""

import gzip
import hashlib
import shutil

import pytest

from tests.support import models
from tests.support.apps import App, call, members

pytestmark = pytest.mark.fast

MODEL = models.mlp(8, 8).SerializeToString()
HOOK = "[tool.hatch.build.hooks.weights]\n"
WHEEL_HOOK = "[tool.hatch.build.targets.wheel.hooks.weights]\n"
SDIST_HOOK = "[tool.hatch.build.targets.sdist.hooks.weights]\n"
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")


@pytest.fixture
def app(tmp_path):
    app = App.bare(tmp_path / "project")
    models.save_external(models.mlp(8, 8), app.root / "d/m.onnx")
    app.write("d/config.json", "{}"), app.write("d/sub/key.json", "secret")
    return app


def listing(app, keys):
    app.write("models.yaml", f"models:\n  m: {{{keys}}}\n")


def has_the_key(app):
    return b"secret" in members(app.wheel()).values()


@pytest.mark.parametrize("in_repository", [False, pytest.param(True, marks=needs_git)])
@pytest.mark.parametrize(
    ("keys", "ignored", "outcome"),
    [
        ("source: d", "key.json", "fails"),
        ("source: d", "sub/", "fails"),
        ("source: d", "*.json\n!config.json", "fails"),
        ("source: d, wheel: my-app-m", "key.json", "fails"),
        ("source: d, include: ['*.onnx', '*.json']", "key.json", "fails"),
        ("source: d/m.onnx, files: d/sub", "key.json", "fails"),
        ("source: d/m.onnx, files: 'd/**/*.json'", "key.json", "fails"),
        ("source: d", "*.onnx\n*.bin", "ships"),
        ("source: d", "d/", "ships"),
        ("source: d", "/d/*\n!/d/.keep", "ships"),
        ("source: d, include: ['*', sub/key.json]", "key.json", "ships"),
        ("source: d, include: [m.onnx, sub]", "sub/", "ships"),
        ("source: d, files: {source: d/sub/key.json, name: sub/key.json}", "key.json", "ships"),
        ("source: d/m.onnx, files: d/sub/key.json", "key.json", "ships"),
        ("source: d/m.onnx, files: d/sub", "d/", "ships"),
        ("source: d/m.onnx, files: 'd/sub/*.json'", "*.json", "ships"),
        ("source: d, exclude: sub/key.json", "key.json", "is left out"),
    ],
)
def test_a_file_that_git_ignores_ships_only_if_it_was_chosen(
    keys, ignored, outcome, in_repository, app, cli
):
    if in_repository:
        call("git", "init", app.root)
    app.write(".gitignore", ignored)
    listing(app, keys)
    if outcome == "fails":
        said = [app.failure(), app.failure("-t", "sdist"), cli("plan", app.root, status=1)]
        assert all("d/sub/key.json would ship with this model, and git ignores" in s for s in said)
    else:
        assert has_the_key(app) == (outcome == "ships")


def test_an_ignored_graph_ships_if_git_ignores_all_of_the_folders_graphs(app):
    models.save(MODEL, app.root / "d/private.onnx")
    app.write(".gitignore", "private.onnx")
    listing(app, "source: d")
    assert "d/private.onnx would ship with this model" in app.failure()
    for keys, ignored in {"include: [m.onnx, private.onnx]": "", "": "m.onnx"}.items():
        app.append(".gitignore", f"\n{ignored}")
        listing(app, f"source: d, {keys}")
        assert "my_app/_weights/m/private.onnx" in members(app.wheel())


@pytest.mark.windows
@pytest.mark.parametrize("rules", ["d/sub/.gitignore", "../.gitignore", "../.git/info/exclude"])
def test_each_of_gits_files_counts(rules, app):
    app.write(rules, "\ufeffkey.json\r\n")
    listing(app, "source: d")
    assert "git ignores it" in app.failure()
    app.write("d/sub/.gitignore", "!key.json")
    assert has_the_key(app)


@needs_git
def test_in_a_repository_git_itself_decides(app, tmp_path):
    call("git", "init", app.root)
    (tmp_path / "personal").write_text("key.json")
    call("git", "config", "core.excludesFile", tmp_path / "personal", cwd=app.root)
    listing(app, "source: d")
    assert "git ignores it" in app.failure()
    call("git", "add", "--force", "d/sub/key.json", cwd=app.root)
    assert has_the_key(app)


@pytest.fixture
def with_password(app, server):
    server.files["/m.onnx"] = MODEL
    url = server.url.replace("://", "://me:swordfish@")
    listing(app, f"source: '{url}/m.onnx', sha256: {hashlib.sha256(MODEL).hexdigest()}")
    app.write("other.yaml", "models: {}")
    return app


@pytest.mark.parametrize(
    "tables",
    [
        WHEEL_HOOK,
        f"{WHEEL_HOOK}{SDIST_HOOK}config = 'other.yaml'\n",
        f"{HOOK}{SDIST_HOOK}enable-by-default = false\n",
    ],
    ids=["wheel only", "another file", "off by default"],
)
def test_a_hook_that_could_not_clean_the_sdist_fails_the_build(tables, with_password, cli):
    app = with_password
    app.edit("pyproject.toml", HOOK, tables)
    for said in (app.failure(), cli("plan", app.root, status=1)):
        assert "could publish the credentials in models.yaml" in said
        assert "swordfish" not in said


def test_so_does_the_wheel_that_a_front_end_builds_from_that_sdist(with_password, tmp_path):
    with_password.edit("pyproject.toml", HOOK, WHEEL_HOOK)
    with_password.sdist()
    assert "the credentials" in with_password.from_sdist(tmp_path / "again").failure()


def test_a_table_for_each_target_is_as_good_as_one_for_all(with_password):
    with_password.edit("pyproject.toml", HOOK, WHEEL_HOOK + SDIST_HOOK)
    with_password.build()
    assert b"swordfish" not in gzip.decompress(with_password.artifact("*.tar.gz").read_bytes())


def test_a_hook_for_the_wheel_alone_cannot_keep_a_model_out_of_the_sdist(app):
    app.edit("pyproject.toml", HOOK, WHEEL_HOOK)
    listing(app, "source: d/m.onnx, wheel: my-app-m")
    assert "could publish the models that have wheels" in app.failure()
    listing(app, "source: d/m.onnx")
    app.wheel()


def test_a_hook_for_the_sdist_alone_is_refused(app):
    app.edit("pyproject.toml", HOOK, SDIST_HOOK)
    listing(app, "source: d")
    assert "the wheel would lack those models" in app.failure("-t", "sdist")

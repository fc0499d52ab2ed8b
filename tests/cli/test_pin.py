"""`hatch-weights pin`: commits, hashes, licences and the pins of model wheels."""

import hashlib
import os

import pytest
import tomlkit

from tests.support import models
from tests.support.apps import App, members, snapshot
from tests.support.hub import Hub

MODEL = models.mlp(8, 8).SerializeToString()
RETRAINED = models.mlp(8, 8, seed=1).SerializeToString()


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def text_of(app, name="models.yaml"):
    return (app.root / name).read_bytes().decode()


@pytest.fixture
def hub(server, tmp_path):
    return Hub(server, tmp_path / "hf")


@pytest.fixture
def filled(server):
    """Puts the addresses and hashes of two files in place of URL, HASH, TXT and SUM."""
    server.files.update({"/m.onnx": MODEL, "/v.txt": b"words"})
    words = {"URL": f"{server.url}/m.onnx", "HASH": sha256(MODEL)}
    words.update({"TXT": f"{server.url}/v.txt", "SUM": sha256(b"words")})

    def fill(text):
        for word, value in words.items():
            text = text.replace(word, value)
        return text

    return fill


LAYOUTS = {
    "block": (
        "#\nmodels:\n  m:  # One.\n    source: 'URL'  # Two.\n\n    # Three.\n    license: MIT",
        "#\nmodels:\n  m:  # One.\n    source: 'URL'  # Two.\n    sha256: HASH\n\n"
        "    # Three.\n    license: MIT",
    ),
    "bare": (
        "models:\n    m: URL # Kept.\n    n:\n        URL\n",
        "models:\n    m:\n        source: URL # Kept.\n        sha256: HASH\n"
        "    n:\n        source: URL\n        sha256: HASH\n",
    ),
    "flow": (
        'models: {m: "URL", n: {source: "URL", files: ["TXT", source: "TXT"]}}',
        'models: {m: {source: "URL", sha256: HASH}, n: {source: "URL", sha256: HASH, files: '
        '[{source: "TXT", sha256: SUM}, {source: "TXT", sha256: SUM}]}}',
    ),
    "files": (
        "models:\n  m:\n    files:\n    - TXT # A.\n    - name: b\n      source: TXT\n"
        "    source: models/small.onnx\n  n:\n    source: models/small.onnx\n    files: TXT",
        "models:\n  m:\n    files:\n    - source: TXT # A.\n      sha256: SUM\n    - name: b\n"
        "      source: TXT\n      sha256: SUM\n    source: models/small.onnx\n  n:\n"
        "    source: models/small.onnx\n    files:\n      source: TXT\n      sha256: SUM",
    ),
    "empty": (
        "models:\n  m:\n    source: URL\n    sha256:  # Soon.\n  n: {sha256: ~, source: 'URL'}\n",
        "models:\n  m:\n    source: URL\n    sha256: HASH  # Soon.\n"
        "  n: {sha256: HASH, source: 'URL'}\n",
    ),
    "folded": (
        "models:\n  m:\n    source: >-\n      URL\n    license: MIT\n",
        "models:\n  m:\n    source: >-\n      URL\n    sha256: HASH\n    license: MIT\n",
    ),
    "aliases": (
        "x-u: &u URL\nx-f: &f [TXT]\nmodels:\n  m: *u\n  n: &n\n    source: *u\n    files: *f\n"
        "  o: *n\n",
        "x-u: &u URL\nx-f: &f [{source: TXT, sha256: SUM}]\nmodels:\n  m:\n    source: *u\n"
        "    sha256: HASH\n  n: &n\n    source: *u\n    sha256: HASH\n    files: *f\n  o: *n\n",
    ),
    "merges": (
        "x-b: &b {source: 'URL'}\nmodels:\n  m: &m\n    <<: *b\n"
        "  local:\n    <<: *m\n    source: models/small.onnx\n",
        "x-b: &b {source: 'URL'}\nmodels:\n  m: &m\n    sha256: HASH\n    <<: *b\n"
        "  local:\n    <<: *m\n    source: models/small.onnx\n    sha256: null\n",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_url_gets_its_hash_and_nothing_else_changes(layout, app, cli, filled):
    before, after = map(filled, LAYOUTS[layout])
    app.write("models.yaml", before)
    assert "has no sha256" in cli("pin", app.root, "--check", status=1)
    assert text_of(app) == before
    cli("pin", app.root)
    assert text_of(app) == after
    assert cli("pin", app.root) == cli("pin", app.root, "--check") == "Every pin is up to date.\n"
    cli("plan", app.root)


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
@pytest.mark.parametrize(
    ("bom", "encoding"), [("\ufeff", "utf-8"), ("\ufeff", "utf-16-be"), ("", "utf-16-le")]
)
def test_the_encoding_and_line_endings_stay(bom, encoding, newline, app, cli, filled):
    before, after = (
        f"{bom}# 声 🙂\n{filled(text)}".replace("\n", newline).encode(encoding)
        for text in LAYOUTS["bare"]
    )
    path = models.save(before, app.root / "models.yaml")
    cli("pin", app.root)
    assert path.read_bytes() == after


def test_the_data_files_of_a_url_are_pinned_too(app, cli, server, tmp_path):
    source = models.save_external(models.mlp(64, 64), tmp_path / "remote/m.onnx", "w.bin")
    server.files.update({f"/{path.name}": path.read_bytes() for path in source.parent.iterdir()})
    url = server.url.replace("//", "//me:SECRET@") + "/m.onnx?token=SECRET"
    start = f"models:\n  m:\n    source: {url}\n    sha256: {sha256(source.read_bytes())}\n"
    app.write("models.yaml", start)
    assert "data-sha256.w.bin" in cli("pin", app.root, "--check", status=1)
    assert "SECRET" not in cli("pin", app.root)
    digest = sha256(server.files["/w.bin"])
    assert text_of(app) == f"{start}    data-sha256:\n      w.bin: {digest}\n"
    assert "warning" not in cli("plan", app.root)


@pytest.mark.parametrize(
    ("body", "cause"), [(None, "404"), (b"<html>Sign in", "HTML"), (MODEL[:-9], "truncated")]
)
def test_a_failure_leaves_both_files_as_they_were(body, cause, app, cli, server, filled):
    server.files.update({"/bad.onnx": body} if body else {})
    text = f"models:\n  m: {{source: 'URL', wheel: my-app-m}}\n  n: {server.url}/bad.onnx\n"
    app.write("models.yaml", filled(text))
    before = snapshot(app.root)
    output = cli("pin", app.root, status=1)
    assert "models.yaml:3: models.n" in output
    assert cause in output
    assert snapshot(app.root) == before


@pytest.mark.parametrize("name", ["models.yaml", "pyproject.toml"])
def test_a_file_that_cannot_be_replaced_undoes_the_other(name, app, cli, filled, monkeypatch):
    app.write("models.yaml", filled("models: {m: {source: 'URL', wheel: my-app-m}}"))
    before, replace = snapshot(app.root), type(app.root).replace

    def refusing(source, target):
        if target.name == name:
            raise PermissionError(13, "It is open", os.fspath(source), None, os.fspath(target))
        return replace(source, target)

    monkeypatch.setattr(type(app.root), "replace", refusing)
    assert f"{name} cannot be written: It is open" in cli("pin", app.root, status=1)
    assert snapshot(app.root) == before


def test_a_hash_that_is_written_down_is_never_replaced_for_a_url(app, cli, filled):
    app.write("models.yaml", filled(f"models: {{m: {{source: 'URL', sha256: {'a' * 64}}}}}"))
    assert "does not match its sha256" in cli("pin", app.root, "--upgrade", status=1)


def test_hub_sources_get_commits_and_licences_and_then_upgrade(app, hub, server):
    first = hub.commit({"m.onnx": MODEL, "v.txt": b"1"}, card={"license": "apache-2.0"})
    card = b"---\nlicense: other\nlicense_name: 'ours: #1'\n---\n"
    tagged = hub.commit({"m.onnx": RETRAINED, "README.md": card}, "v1")
    text = (
        "models:\n  a:\n    source: hf://org/repo{}/m.onnx  # Kept.\n{}"
        "  b:\n    source: 'hf://models/org/repo{}/'\n    license: MIT\n"
        "  c:\n    source: hf://org/repo{}/m.onnx\n    sha256: {}\n{}"
    )
    app.write("models.yaml", text.format("", "", "@main", "@v1", sha256(RETRAINED), ""))
    assert "hatch-weights pin" in hub.run("plan", app.root, ok=False)
    server.requests.clear()
    assert hub.run("pin", app.root, "--check", ok=False).count("has no commit") == 3
    assert server.requests == []
    assert f"models.c.source: v1 -> {tagged}" in hub.run("pin", app.root)
    apache, own = "    license: Apache-2.0\n", '    license: "ours: #1"\n'
    at = f"@{first}"
    assert text_of(app) == text.format(at, apache, at, f"@{tagged}", sha256(RETRAINED), own)

    second = hub.commit({"m.onnx": MODEL, "v.txt": b"2"}, card={"license": "cc-by-nc-4.0"})
    assert hub.run("pin", app.root) == "Every pin is up to date.\n"
    output = hub.run("pin", app.root, "--upgrade")
    assert f"models.a.source: {first} -> {second}" in output
    assert "`license` is Apache-2.0, but the card of the new commit says CC-BY-NC-4.0" in output
    at = f"@{second}"
    assert text_of(app) == text.format(at, apache, at, at, sha256(MODEL), own)
    assert members(app.wheel(env=hub.env))["my_app/_weights/b/v.txt"] == b"2"

    hub.commit({"renamed.onnx": MODEL})
    before = snapshot(app.root)
    assert "m.onnx could not be downloaded" in hub.run("pin", app.root, "--upgrade", ok=False)
    assert snapshot(app.root) == before


@pytest.fixture
def split(app):
    """The app, with `big` in a wheel of its own."""
    app.edit("models.yaml", "    files:", "    wheel: my-app-big\n    files:")
    return app


def built_pin(app, cli):
    (wheel,) = cli("wheels", app.root, "--json").wheels
    return f"my-app-big=={os.path.basename(wheel).split('-')[1]}"


def requirements(app):
    metadata = members(app.artifact("my_app-*.whl"))["my_app-1.0.dist-info/METADATA"].decode()
    return {line[15:] for line in metadata.splitlines() if line.startswith("Requires-Dist: my")}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_pyproject_gets_the_pin_and_keeps_its_layout(newline, split, cli):
    listed = '[\n    "numpy",  # Arrays.\n    # Next.\n    "onnxruntime",\n]'
    before = text_of(split, "pyproject.toml").replace('["numpy", "onnxruntime"]', listed)
    models.save(before.replace("\n", newline).encode(), split.root / "pyproject.toml")
    for _ in range(2):
        assert "dependencies: " in cli("pin", split.root, "--check", status=1)
        cli("pin", split.root)
        after = before.replace('time",\n', f'time",\n    "{built_pin(split, cli)}",\n')
        assert text_of(split, "pyproject.toml") == after.replace("\n", newline)
        cli("pin", split.root, "--check")
        split.write("models/big.json", "{}")


@pytest.mark.parametrize("command", ["pin", "init"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_bom_in_pyproject_is_named_as_the_cause(encoding, command, split, cli):
    models.save(text_of(split, "pyproject.toml").encode(encoding), split.root / "pyproject.toml")
    before = snapshot(split.root)
    assert "pyproject.toml starts with a byte order mark" in cli(command, split.root, status=1)
    assert snapshot(split.root) == before


def test_a_new_key_does_not_part_a_comment_from_its_table(split, cli):
    split.edit("models.yaml", "    files:", "    extra: voice\n    files:")
    split.edit("pyproject.toml", "[tool.hatch", "# The hook.\n[tool.hatch")
    before = text_of(split, "pyproject.toml")
    cli("pin", split.root)
    added = f'optional-dependencies = {{voice = ["{built_pin(split, cli)}"]}}\n'
    assert text_of(split, "pyproject.toml") == before.replace("\n# The", f"{added}\n# The")


def test_the_pin_follows_the_model_between_extras_and_goes_with_its_wheel(split, cli):
    def declared():
        cli("pin", split.root)
        table = tomlkit.parse(text_of(split, "pyproject.toml")).unwrap()["project"]
        return table["dependencies"][2:], table.get("optional-dependencies", {})

    pin = built_pin(split, cli)
    assert declared() == ([pin], {})
    split.edit("models.yaml", "    files:", "    extra: voice\n    files:")
    assert declared() == ([], {"voice": [pin]})
    split.edit("models.yaml", "extra: voice", "extra: tts")
    assert declared() == ([], {"voice": [], "tts": [pin]})
    split.edit("models.yaml", "    wheel: my-app-big\n    extra: tts\n", "")
    assert declared() == ([], {"voice": [], "tts": []})


def test_a_build_warns_of_a_missing_pin_and_refuses_a_stale_one(split, cli):
    for target in ("wheel", "sdist"):
        assert "Run `hatch-weights pin`" in split.build("-t", target).output
    cli("pin", split.root)
    assert "warning" not in split.build().output
    split.write("models/big.json", "{}")
    for target in ("wheel", "sdist"):
        assert "stale pin" in split.build("-t", target, ok=False).output


def test_an_extra_that_includes_the_models_extra_requires_its_wheel(split, cli, tmp_path):
    split.edit("models.yaml", "    files:", "    extra: voice\n    files:")
    extras = 'Voice = []\nall = ["My_App[voice, b]"]\nb = []\ndev = ["my-app[all]"]\n'
    split.append("pyproject.toml", f"[project.optional-dependencies]\n{extras}")
    pin = built_pin(split, cli)
    for _ in ("before pin", "after"):
        split.build()
        assert requirements(split) == {f"{pin}; extra == '{e}'" for e in ("voice", "all", "dev")}
        again = split.from_sdist(tmp_path / "again").wheel()
        assert again.read_bytes() == split.artifact("my_app-*.whl").read_bytes()
        cli("pin", split.root)


def test_dynamic_requirements_must_supply_the_pin_themselves(split, cli):
    split.edit("pyproject.toml", 'dependencies = ["numpy", "onnxruntime"]', "")
    split.edit("pyproject.toml", "readme", 'dynamic = ["dependencies"]\nreadme')
    split.append("pyproject.toml", "[tool.hatch.metadata.hooks.custom]\n")
    hook = """
        from hatchling.metadata.plugin.interface import MetadataHookInterface
        class Hook(MetadataHookInterface):
            def update(self, metadata):
                metadata["dependencies"] = ["numpy", "onnxruntime", {}]
    """
    split.write("hatch_build.py", hook.format(""))
    pin = built_pin(split, cli)
    assert f"{pin}  # in dependencies" in cli("pin", split.root, status=1)
    assert "hatch-weights pin" in split.build("-t", "wheel").output
    split.write("hatch_build.py", hook.format(repr(pin)))
    cli("pin", split.root, "--check")


def test_a_real_dependency_is_not_replaced(split, cli):
    split.edit("models.yaml", "my-app-big", "numpy")
    before = snapshot(split.root)
    assert "numpy" in cli("pin", split.root, status=1)
    assert snapshot(split.root) == before


@pytest.mark.parametrize(
    "settings",
    [
        "",
        "[tool.uv]\nfind-links = ['dist']\n",
        "[tool.uv.sources]\n[tool.ruff]\n[tool.uv.pip]\n",
        "[tool]\nuv.package = true\n",
        "[tool.uv]\ncache-keys = [{ file = 'pyproject.toml' }, { dir = 'src' }]\n",
    ],
)
def test_uv_is_told_to_build_again_when_a_model_changes(settings, split, cli):
    assert "run this again after `uv lock`" in cli("pin", split.root)
    split.write("uv.lock", "")
    split.append("pyproject.toml", settings)
    cli("pin", split.root, "--check")
    before = tomlkit.parse(text_of(split, "pyproject.toml")).unwrap()["tool"]
    cli("pin", split.root)
    files = [{"file": name} for name in ("models.yaml", "models/big.onnx", "models/big.json")]
    keys = [{"file": "pyproject.toml"}, {"dir": "src"}, *files]
    after = tomlkit.parse(text_of(split, "pyproject.toml")).unwrap()["tool"]
    assert after == {**before, "uv": {**before.get("uv", {}), "cache-keys": keys}}


def test_at_a_workspace_root_every_member_is_pinned(cli, tmp_path):
    models.save(b"[tool.uv.workspace]\nmembers = ['apps/*']\n", tmp_path / "pyproject.toml")
    App.bare(tmp_path / "apps/plain").edit("pyproject.toml", "hooks.weights", "hooks")
    for name in ("one", "two"):
        member = App.standard(tmp_path / f"apps/{name}", package=name)
        member.edit("models.yaml", "    files:", f"    wheel: {name}-big\n    files:")
    changes = cli("pin", "--json").changes
    assert {c["file"] for c in changes} == {f"apps/{n}/pyproject.toml" for n in ("one", "two")}
    cli("pin", "--check", cwd=tmp_path / "apps/two")

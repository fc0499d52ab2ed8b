"""`hatch-weights pin`: commits, hashes, licences and the pins of model wheels."""

import hashlib
import json
import os
import re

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
        'models: {m: "URL", n: {source: "URL", files: ["TXT", {source: "TXT"}]}}',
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
    "defaults": (
        "x-d: &d {license: MIT}\nmodels:\n  m: &m\n    <<: *d\n    source: URL\n  n: *m\n",
        "x-d: &d {license: MIT}\nmodels:\n  m: &m\n    <<: *d\n    source: URL\n    sha256: HASH\n"
        "  n: *m\n",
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


@pytest.mark.parametrize(
    "text",
    [
        "x-u: &u URL\nmodels:\n  m:\n    source: *u\n",
        "x-b: &b {source: 'URL'}\nmodels:\n  m:\n    <<: *b\n",
    ],
)
def test_for_an_aliased_or_merged_entry_the_lines_are_printed(text, app, cli, filled):
    app.write("models.yaml", filled(text))
    output = cli("pin", app.root, status=1)
    assert text_of(app) == filled(text)
    app.write("models.yaml", filled(text) + output.partition("models.m:\n")[2])
    cli("pin", app.root, "--check")


def test_an_entry_that_another_merges_is_not_edited(app, cli, filled):
    text = "models:\n  m: &m\n    source: URL\n  n:\n    <<: *m\n    source: models/small.onnx\n"
    app.write("models.yaml", filled(text))
    assert filled("sha256: HASH") in cli("pin", app.root, status=1)
    assert text_of(app) == filled(text)


@pytest.mark.parametrize("name", ["models.yaml", "pyproject.toml"])
def test_a_file_that_changes_during_a_download_is_left_alone(name, app, cli, server, filled):
    class Editing(dict):
        def __contains__(self, path):
            app.append(name, "\n# Mine.\n")
            return super().__contains__(path)

        def get(self, path, default=None):
            return self[path] if path in self else default  # noqa: SIM401

    server.files = Editing(server.files)
    app.write("models.yaml", filled("models: {m: {source: 'URL', wheel: my-app-m}}"))
    assert f"{name} changed meanwhile" in cli("pin", app.root, status=1)
    assert "# Mine." in text_of(app, name)
    assert "sha256" not in text_of(app)
    assert "my-app-m" not in text_of(app, "pyproject.toml")


@pytest.mark.windows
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


@pytest.mark.windows
@pytest.mark.parametrize("name", ["models.yaml", "pyproject.toml"])
def test_a_file_that_cannot_be_replaced_undoes_the_other(name, app, cli, filled, monkeypatch):
    app.write("models.yaml", filled("models: {m: {source: 'URL', wheel: my-app-m}}"))
    before, replace = snapshot(app.root), os.replace

    def refusing(source, target):
        if os.path.basename(target) == name:
            raise PermissionError(13, "It is open")
        return replace(source, target)

    monkeypatch.setattr(os, "replace", refusing)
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
    output = hub.run("pin", app.root)
    assert f"models.c.source: v1 -> {tagged}" in output
    assert "`license` is MIT, but the card of the new commit says Apache-2.0" in output
    apache, own = "    license: Apache-2.0\n", "    license: 'ours: #1'\n"
    at = f"@{first}"
    assert text_of(app) == text.format(at, apache, at, f"@{tagged}", sha256(RETRAINED), own)

    second = hub.commit({"m.onnx": MODEL, "v.txt": b"2"}, card={"license": "cc-by-nc-4.0"})
    assert hub.run("pin", app.root) == "Every pin is up to date.\n"
    before = snapshot(app.root)
    assert "models.b: `license` is MIT, but" in hub.run("pin", app.root, "--upgrade", ok=False)
    assert snapshot(app.root) == before

    app.edit("models.yaml", "license: MIT", "license: apache-2.0")
    output = hub.run("pin", app.root, "--upgrade")
    assert f"models.a.source: {first} -> {second}" in output
    assert "models.a.license: Apache-2.0 -> CC-BY-NC-4.0" in output
    at, new = f"@{second}", "    license: CC-BY-NC-4.0\n"
    quoted = "    license: 'CC-BY-NC-4.0'\n"
    text = text.replace("    license: MIT\n", new)
    assert text_of(app) == text.format(at, new, at, at, sha256(MODEL), quoted)
    assert members(app.wheel(env=hub.env))["my_app/_weights/b/v.txt"] == b"2"

    hub.commit({"renamed.onnx": MODEL})
    before = snapshot(app.root)
    assert "m.onnx could not be downloaded" in hub.run("pin", app.root, "--upgrade", ok=False)
    assert snapshot(app.root) == before


def test_an_upgrade_keeps_the_users_licence_while_the_card_stays_the_same(app, hub):
    first = hub.commit({"m.onnx": MODEL}, card={"license": "llama2"})
    second = hub.commit({"m.onnx": RETRAINED}, card={"license": "llama2"})
    text = "models:\n  m:\n    source: hf://org/repo@{}/m.onnx\n    license: LicenseRef-Llama\n"
    app.write("models.yaml", text.format(first))
    hub.run("pin", app.root, "--upgrade")
    assert text_of(app) == text.format(second)


def test_an_upgrade_drops_the_hash_of_a_data_file_that_is_gone(app, hub):
    first, second = hub.commit({"old": b""}), hub.commit({"m.onnx": MODEL})
    text = "models:\n  m:\n    source: hf://org/repo@{}/m.onnx\n    data-sha256:\n      {}\n"
    app.write("models.yaml", text.format(first, f"w.bin: {'a' * 64}"))
    hub.run("pin", app.root, "--upgrade")
    assert text_of(app) == text.format(second, "{}")


def test_a_hub_folder_without_a_commit_names_the_command_that_pins_it(app, cli):
    app.write("models.yaml", "models:\n  m: hf://me/m@main/")
    assert "`hatch-weights pin`" in cli("plan", app.root, status=1)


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


def declared(app):
    """The requirements besides numpy and onnxruntime, and the extras."""
    table = tomlkit.parse(text_of(app, "pyproject.toml")).unwrap()["project"]
    return table["dependencies"][2:], table.get("optional-dependencies", {})


def require(app, *items):
    app.edit("pyproject.toml", '"onnxruntime"', ", ".join(map(json.dumps, ["onnxruntime", *items])))


def test_a_comment_after_the_last_requirement_stays_a_comment(split, cli, tmp_path):
    split.edit("pyproject.toml", '"onnxruntime"]', '\n  "onnxruntime"\n  # "scipy"\n]')
    split.sdist()
    assert declared(split.from_sdist(tmp_path / "sdist")) == ([built_pin(split, cli)], {})
    cli("pin", split.root)
    assert declared(split) == ([built_pin(split, cli)], {})
    assert '\n  # "scipy"\n' in text_of(split, "pyproject.toml")


def test_a_pin_keeps_its_marker_in_every_file(split, cli, tmp_path):
    marker = "; sys_platform != 'emscripten'"
    require(split, f"My_App_Big==0{marker}")
    pin = built_pin(split, cli) + marker
    split.build()
    assert requirements(split) == {pin}
    assert declared(split.from_sdist(tmp_path / "sdist")) == ([pin], {})
    cli("pin", split.root)
    assert declared(split) == ([pin], {})
    split.edit("models.yaml", "    files:", "    extra: voice\n    files:")
    cli("pin", split.root)
    assert declared(split) == ([], {"voice": [pin]})


def test_pins_that_are_not_this_projects_stay(split, cli):
    version = "0.1404836013.87223431.950111273"
    theirs = [f"other-voice=={version}", "my-app-pro", f"my-app-pro-voice=={version}"]
    theirs.append("my-app-firmware==0.2024.1015.1200")
    require(split, *theirs, f"my-app-earlier=={version}")
    cli("pin", split.root)
    assert declared(split) == ([*theirs, built_pin(split, cli)], {})


@pytest.mark.parametrize("extra", [None, "voice"])
def test_a_downloaded_wheel_is_required_only_by_a_published_extra(extra, split, cli, tmp_path):
    split.edit("models.yaml", "    files:", f"    extra: {extra or '~'}\n    files:")
    cli("pin", split.root)
    pin = built_pin(split, cli)
    split.edit("models.yaml", "    files:", "    download: https://example.org/m/\n    files:")
    for _ in ("with the earlier pin", "without"):
        split.build()
        assert requirements(split) == ({f"{pin}; extra == 'voice'"} if extra else set())
        unpacked = split.from_sdist(tmp_path / "sdist")
        assert declared(unpacked) == ([], {"voice": [pin]} if extra else {})
        assert unpacked.wheel().read_bytes() == split.artifact("my_app-*.whl").read_bytes()
        cli("pin", split.root)
        assert declared(split) == ([], {"voice": []} if extra else {})


def test_the_pin_follows_the_model_between_extras_and_goes_with_its_wheel(split, cli):
    def pinned():
        cli("pin", split.root)
        return declared(split)

    pin = built_pin(split, cli)
    assert pinned() == ([pin], {})
    split.edit("models.yaml", "    files:", "    extra: voice\n    files:")
    assert pinned() == ([], {"voice": [pin]})
    split.edit("models.yaml", "extra: voice", "extra: tts")
    assert pinned() == ([], {"voice": [], "tts": [pin]})
    split.edit("models.yaml", "    wheel: my-app-big\n    extra: tts\n", "")
    assert pinned() == ([], {"voice": [], "tts": []})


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


@pytest.mark.parametrize("item", ["kokoro", "kokoro==0.4.9", "kokoro==0.4.9.1", "my-app-ui>=1"])
def test_a_real_dependency_is_not_replaced(item, split, cli):
    require(split, item)
    split.edit("models.yaml", "my-app-big", re.split("[=>]", item)[0])
    before = snapshot(split.root)
    assert f"the app requires `{item}`" in cli("pin", split.root, status=1)
    assert f"the app requires `{item}`" in split.failure()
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
    assert "cache-keys" not in cli("pin", split.root)
    split.write("uv.lock", "")
    split.append("pyproject.toml", settings)
    cli("pin", split.root, "--check")
    before = tomlkit.parse(text_of(split, "pyproject.toml")).unwrap()["tool"]
    cli("pin", split.root)
    names = "models.yaml", "models/big.onnx", "models/big.json", "models/small.onnx"
    files = [{"file": name} for name in names]
    keys = [{"file": "pyproject.toml"}, {"dir": "src"}, *files, {"dir": "models"}]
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


@pytest.mark.parametrize(
    ("name", "text"), [("uv.toml", "offline = true"), ("pyproject.toml", "[tool.uv]")]
)
def test_a_parent_folders_uv_settings_are_not_hidden(name, text, split, cli):
    split.write("uv.lock", "")
    split.write(f"../{name}", text)
    cli("pin", split.root)
    assert "tool.uv" not in text_of(split, "pyproject.toml")


def test_projects_that_uv_leaves_out_of_a_workspace_are_not_pinned(cli, tmp_path):
    top = b"[tool.uv.workspace]\nmembers = ['apps/*', 'apps/old/*']\nexclude = ['./*-old']\n"
    models.save(top, tmp_path / "pyproject.toml")
    for folder in ("apps/one", "apps/old/two-old", "apps/unmanaged"):
        member = App.standard(tmp_path / folder)
        member.edit("models.yaml", "    files:", "    wheel: my-app-big\n    files:")
    member.append("pyproject.toml", "[tool.uv]\nmanaged = false\n")
    assert {change["file"] for change in cli("pin", "--json").changes} == {
        "apps/one/pyproject.toml"
    }

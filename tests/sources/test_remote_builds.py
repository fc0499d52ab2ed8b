import hashlib
import json
import re
import tarfile

import pytest

from tests.support import models, needs
from tests.support.apps import App, members, python, unpack

COMMIT = "c" * 40


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.fixture
def remote(server, tmp_path):
    """A model with external data and a companion, at a URL and in a mock of the hub."""
    source = models.save_external(models.mlp(64, 64), tmp_path / "remote/m.onnx", "data/w.bin")
    models.save(b"{}", source.with_name("tokens.json"))
    for name in ("m.onnx", "data/w.bin", "tokens.json"):
        body = (source.parent / name).read_bytes()
        for folder in ("/files", f"/org/repo/resolve/{COMMIT}/onnx", "/org/repo/resolve/main/onnx"):
            server.files[f"{folder}/{name}"] = body
            server.headers[f"{folder}/{name}"] = {"X-Repo-Commit": COMMIT, "ETag": sha256(body)}
    return source


def pin_data(app, remote):
    digest = sha256((remote.parent / "data/w.bin").read_bytes())
    app.edit(
        "models.yaml", "    license", f"    data-sha256: {{data/w.bin: {digest}}}\n    license"
    )


def configure(app, source, digest, tokens=None):
    lines = [f"source: {source}", f"sha256: {digest}" * bool(digest), "license: MIT"]
    if tokens:
        lines.append(f"files: [{{source: '{tokens}', sha256: {sha256(b'{}')}}}]")
    app.write("models.yaml", "models:\n  m:\n" + "".join(f"    {line}\n" for line in lines))


def test_a_remote_model_brings_its_data_and_builds_again_offline(app, server, remote, tmp_path):
    digest = sha256(remote.read_bytes())
    configure(app, f"{server.url}/files/m.onnx", digest, f"{server.url}/files/tokens.json")
    # The graph's hash does not cover its data, so the build asks for that hash too.
    lines = re.search(r"    data-sha256:\n.*\n", app.failure())[0]
    app.edit("models.yaml", "    license", f"{lines}    license")
    first = app.wheel().read_bytes()
    folder = unpack(app.artifact("*.whl"), tmp_path / "site") / "my_app/_weights"
    assert models.meaning(folder / "m/m.onnx") == models.meaning(remote)
    assert (folder / "m/tokens.json").read_text() == "{}"
    entry = json.loads((folder / "manifest.json").read_text())["models"]["m"]
    assert entry["origin"] == {"source": f"{server.url}/files/m.onnx", "sha256": digest}
    assert entry["license"] == "MIT"

    server.requests.clear()
    assert app.wheel().read_bytes() == first
    assert server.requests == []
    app.edit("models.yaml", sha256(server.files["/files/data/w.bin"]), "0" * 64)
    assert "w.bin does not match" in app.failure()


@pytest.mark.parametrize("digest", [None, "0" * 64])
def test_a_missing_or_wrong_hash_fails_with_the_one_to_paste(digest, app, server, remote):
    configure(app, f"{server.url}/files/m.onnx", digest)
    output = app.failure()
    assert "models.yaml:3: models.m.source" in output
    assert f"    sha256: {sha256(remote.read_bytes())}" in output


def test_the_hash_of_an_error_page_is_not_offered(app, server):
    server.files["/m.onnx"] = b"<html>Sign in</html>"
    configure(app, f"{server.url}/m.onnx", None)
    assert "HTML" in app.failure()


def test_credentials_reach_no_log_or_artifact(app, server, remote, tmp_path):
    url = server.url.replace("//", "//me:SECRET@") + "/files/m.onnx?token=SECRET"
    configure(app, url, sha256(remote.read_bytes()))
    pin_data(app, remote)
    app.append("models.yaml", f"# was {url}2\n")
    seen = [app.build().output.encode(), *members(app.artifact("*.whl")).values()]
    assert server.requests[-1][0] == "/files/data/w.bin?token=SECRET"
    with tarfile.open(app.artifact("*.tar.gz")) as sdist:
        seen += [sdist.extractfile(member).read() for member in sdist]
        sdist.extractall(tmp_path / "sdist", filter="data")
    rebuilt = App(tmp_path / "sdist/my_app-1.0").wheel()
    assert rebuilt.read_bytes() == app.artifact("*.whl").read_bytes()
    for broken in (
        url.replace("m.onnx", "absent"),
        url.replace("http", "ftp"),
        f"[{url}",
        f"{url}: x",
    ):
        configure(app, broken, "0" * 64)
        seen.append(app.failure().encode())
    assert not any(b"SECRET" in text for text in seen)


def test_hub_sources_use_the_cache_and_need_a_commit_or_a_hash(
    app, server, remote, tmp_path, cache
):
    hub = hub_at(server, tmp_path)
    configure(
        app, f"hf://org/repo@{COMMIT}/onnx/m.onnx", None, f"hf://org/repo@{COMMIT}/onnx/tokens.json"
    )
    folder = unpack(app.wheel(env=hub), tmp_path / "site") / "my_app/_weights/m"
    assert models.meaning(folder / "m.onnx") == models.meaning(remote)
    assert (cache / "huggingface").is_dir()
    server.requests.clear()
    app.wheel(env=hub)
    assert server.requests == []

    configure(app, "hf://org/repo/onnx/m.onnx", None)
    assert f"sha256: {sha256(remote.read_bytes())}" in app.failure(env=hub)
    configure(app, f"hf://org/repo@{COMMIT}/absent.onnx", None)
    assert "absent.onnx could not be downloaded" in app.failure(env=hub)


def test_huggingface_hub_is_requested_only_when_it_is_used(app):
    code = "import hatchling.build as b; print(b.get_requires_for_build_wheel())"
    assert python(code, cwd=app.root).stdout == "[]\n"
    configure(app, f"hf://org/repo@{COMMIT}/m.onnx", None)
    assert "huggingface_hub" in python(code, cwd=app.root).stdout


@pytest.mark.parametrize("name", ["m.onnx", "data/w.bin", "tokens.json"])
@pytest.mark.parametrize("harm", [lambda body: body[:-1], lambda _: b"<form>Sign in</form>"])
def test_no_hash_is_offered_for_a_body_that_is_cut_short_or_a_login_page(
    harm, name, app, server, remote, cli
):
    files = f"{server.url}/files"
    configure(app, f"{files}/m.onnx", sha256(remote.read_bytes()), f"{files}/tokens.json")
    pin_data(app, remote)
    server.files[f"/files/{name}"] = body = harm(server.files[f"/files/{name}"])
    assert sha256(body) not in cli("plan", app.root, status=1)


def test_a_bad_download_of_unpinned_data_is_not_kept(app, server, remote):
    configure(app, f"{server.url}/files/m.onnx", sha256(remote.read_bytes()))
    good, server.files["/files/data/w.bin"] = server.files["/files/data/w.bin"], b"back soon"
    app.failure()
    server.files["/files/data/w.bin"] = good
    assert sha256(good) in app.failure()
    pin_data(app, remote)
    app.wheel()


def test_a_models_yaml_that_ships_loses_every_password(app, server, remote):
    url = server.url.replace("//", "//me:SECRET@") + "/files/m.onnx"
    configure(app, url, sha256(remote.read_bytes()))
    pin_data(app, remote)
    app.edit("models.yaml", "MIT", f"see {url}\n    files: ['*.yaml']")
    app.append("models.yaml", f"x-spare: {url}?token=SECRET\n")
    (app.root / "models.yaml").rename(app.root / "my_app/m.yaml")
    app.append("pyproject.toml", 'config = "my_app/m.yaml"\n[tool.hatch.build.force-include]\n')
    app.append("pyproject.toml", '"copy.txt" = "my_app/copy.txt"')
    (app.root / "copy.txt").write_bytes((app.root / "my_app/m.yaml").read_bytes())
    app.build()
    seen = list(members(app.artifact("*.whl")).values())
    with tarfile.open(app.artifact("*.tar.gz")) as sdist:
        seen += [sdist.extractfile(member).read() for member in sdist]
    assert sum(b"x-spare" in text for text in seen) >= 4
    assert not any(b"SECRET" in text for text in seen)


def hub_at(server, tmp_path):
    return {
        "HF_ENDPOINT": server.url,
        "HF_HOME": tmp_path / "hf",
        "HF_HUB_DISABLE_XET": 1,
        "HF_HUB_OFFLINE": 0,
    }


def test_a_hub_folder_downloads_only_what_is_chosen_and_only_once(
    app, server, remote, tmp_path, cache
):
    names = [
        "README.md",
        *(f"onnx/{n}" for n in ("m.onnx", "data/w.bin", "tokens.json", "q.onnx", "q.onnx_data")),
    ]
    listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
    server.files[f"/api/models/org/repo/tree/{COMMIT}"] = json.dumps(listing).encode()
    app.write(
        "models.yaml",
        f"models: {{m: {{source: 'hf://models/org/repo@{COMMIT}/onnx/', exclude: q.onnx}}}}",
    )
    hub = hub_at(server, tmp_path)
    first = members(app.wheel(env=hub))
    assert {name.split("/m/")[1] for name in first if "/m/" in name} == {
        "m.onnx",
        "m.onnx.data",
        "tokens.json",
    }
    assert not any("q.onnx" in path for path, _ in server.requests)
    server.requests.clear()
    assert members(app.wheel(env=hub)) == first
    assert server.requests == []
    # Damage is noticed with or without the links that the hub's cache makes where it can.
    next(cache.rglob("tokens.json")).write_text("[]")
    assert members(app.wheel(env=hub)) == first


@needs.symlinks
def test_a_hub_cache_whose_blobs_link_on_is_sound(app, remote, tmp_path):
    body, hub = models.mlp(8, 8).SerializeToString(), tmp_path / "hub"
    chain = [models.save(body, hub / f"blobs/bb/{'b' * 64}")]
    for name in (f"blobs/{sha256(body)}", f"snapshots/{COMMIT}/m.onnx"):
        chain.append(hub / "models--org--repo" / name)
        chain[-1].parent.mkdir(parents=True)
        chain[-1].symlink_to(chain[-2])
    configure(app, f"hf://org/repo@{COMMIT}/m.onnx", None)
    assert body in members(app.wheel(env={"HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": hub})).values()

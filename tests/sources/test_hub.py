"""What huggingface_hub leaves undone: checking a download's hash, and retrying."""

import copy
import json
import re

import pytest

from tests.support import models
from tests.support.apps import members, python
from tests.support.hub import Hub

FILES = {"m.onnx": models.mlp(16, 16).SerializeToString(), "vocab.txt": b"one two three"}


@pytest.fixture
def hub(server, tmp_path):
    return Hub(server, tmp_path / "hf")


@pytest.fixture
def commit(hub, app):
    commit = hub.commit(FILES)
    app.write("models.yaml", f"models: {{m: 'hf://org/repo@{commit}/'}}")
    return commit


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("name", FILES)
def test_a_first_download_must_have_the_hubs_hash(name, has_links, app, hub, commit, server):
    path, env = (
        f"/org/repo/resolve/{commit}/{name}",
        {"HF_HUB_DISABLE_SYMLINKS": int(not has_links)},
    )
    body = FILES[name]
    server.files[path] = body[:-12] + bytes([body[-12] ^ 1]) + body[-11:]
    assert f"{name} was downloaded twice" in hub.run("plan", app.root, env=env, ok=False)
    server.files[path] = body
    shipped = app.wheel(env={**hub.env, **env})
    assert body in members(shipped).values()


def test_a_folder_that_cannot_be_listed_does_not_ship_in_part(app, hub, commit, server):
    app.edit("models.yaml", "/'", "/m.onnx'")
    hub.run("plan", app.root)
    app.edit("models.yaml", "/m.onnx'", "/'")
    server.faults[f"/api/models/org/repo/tree/{commit}"] = [401]
    assert "could not be listed: HTTP 401" in hub.run("plan", app.root, ok=False)
    assert "could not be listed" in hub.run("plan", app.root, env={"HF_HUB_OFFLINE": 1}, ok=False)
    assert "vocab.txt" in hub.run("plan", app.root)


def test_offline_a_folder_from_another_tool_is_used_only_if_it_is_whole(app, hub, commit):
    def download(function):
        code = f"import huggingface_hub as hub; hub.{function}, revision='{commit}')"
        python(code, env=hub.env)

    offline = {"HF_HUB_OFFLINE": 1}
    download("hf_hub_download('org/repo', 'm.onnx'")
    assert "build once online" in hub.run("plan", app.root, env=offline, ok=False)
    download("snapshot_download('org/repo', allow_patterns='*.onnx'")
    assert "vocab.txt could not be" in hub.run("plan", app.root, env=offline, ok=False)
    download("snapshot_download('org/repo'")
    assert "vocab.txt" in hub.run("plan", app.root, env=offline)


def test_another_commit_than_the_pinned_one_is_refused(app, hub, commit, server):
    listing = f"/api/models/org/repo/tree/{commit}"
    true_listing, true_headers = server.files[listing], copy.deepcopy(server.headers)
    server.files[listing] = json.dumps(json.loads(true_listing)[:1]).encode()
    for headers in server.headers.values():
        headers["X-Repo-Commit"] = "b" * 40
    for _ in ("downloaded", "cached"):
        assert f"answered with commit {'b' * 40}" in hub.run("plan", app.root, ok=False)
    server.files[listing], server.headers = true_listing, true_headers
    assert "vocab.txt" in hub.run("plan", app.root)


def test_the_licence_of_another_commit_is_not_pinned(app, hub, commit, server):
    info = {"id": "org/repo", "sha": "b" * 40, "cardData": {"license": "mit"}}
    server.files[f"/api/models/org/repo/revision/{commit}"] = json.dumps(info).encode()
    assert "answered with commit" in hub.run("pin", app.root, ok=None)
    assert "MIT" not in (app.root / "models.yaml").read_text()


def test_a_card_that_cannot_be_read_is_not_taken_for_one_with_no_licence(app, hub, commit, server):
    server.faults[f"/org/repo/resolve/{commit}/README.md"] = [401]
    assert "licence was not looked up" in hub.run("pin", app.root)
    assert "licence was not looked up" not in hub.run("pin", app.root)


def test_the_rate_limit_is_waited_for(app, hub, commit, server):
    limit = ("reply", 429, {"RateLimit": '"api";r=0;t=2'})
    server.faults[f"/api/models/org/repo/revision/{commit}"] = [limit]
    assert re.search(r"(?i)rate limit.* Waiting [23]", hub.run("pin", app.root))


@pytest.mark.parametrize("status", [429, 520])
def test_every_request_is_retried(status, app, hub, commit, server):
    server.faults[f"/api/models/org/repo/tree/{commit}"] = [status]
    server.faults[f"/org/repo/resolve/{commit}/m.onnx"] = [status]
    server.faults[f"/org/repo/resolve/{commit}/vocab.txt"] = [(None,), status]  # HEAD, then GET.
    assert "vocab.txt" in hub.run("plan", app.root)
    assert not any(server.faults.values())

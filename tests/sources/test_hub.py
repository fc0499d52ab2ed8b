"""What huggingface_hub leaves undone: checking a download's hash, and retrying."""

import shutil

import pytest

from tests.support import models
from tests.support.apps import members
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


def test_offline_a_snapshot_from_another_tool_is_used_with_a_warning(app, hub, commit, cache):
    hub.run("plan", app.root)
    shutil.rmtree(cache / "downloads")
    output = hub.run("plan", app.root, env={"HF_HUB_OFFLINE": 1})
    assert "vocab.txt" in output
    assert "only the files in the local cache" in output


def test_every_request_is_retried_after_a_429(app, hub, commit, server):
    server.faults[f"/api/models/org/repo/tree/{commit}"] = [429]
    server.faults[f"/org/repo/resolve/{commit}/m.onnx"] = [429]
    server.faults[f"/org/repo/resolve/{commit}/vocab.txt"] = [(None,), 429]  # HEAD, then GET.
    assert "vocab.txt" in hub.run("plan", app.root)
    assert not any(server.faults.values())

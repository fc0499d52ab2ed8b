"""In an editable install, the manifest names a model's source files instead of shipping them."""

import json
import pickle

import pytest

from tests.support import models


@pytest.fixture(params=[models.save, models.save_external], ids=["inline", "external"])
def train(request, site, tmp_path):
    """Point the model `big` at sources with other names. Returns a function that writes them."""
    graph, settings = tmp_path / "sources/export.onnx", tmp_path / "elsewhere/settings.json"
    manifest = json.loads((site.folder / "manifest.json").read_bytes())
    sources = {"big.onnx": str(graph), "big.onnx.json": str(models.save(b"{}", settings))}
    manifest["models"]["big"].update(sources=sources, files={}, data=[], tensors=[])
    (site.folder / "manifest.json").write_text(json.dumps(manifest))

    def write(seed):
        request.param(models.mlp(1536, 1536, seed=seed), graph)
        return models.run(graph)

    return write


def test_a_changed_source_is_seen_at_the_next_load(train, loader, entries, can_prepare):
    for seed in range(2):
        expected, model = train(seed), loader.load("big")
        assert (model.tensors["w0"] == models.floats(1536, 1536, seed=seed)).all()
        assert models.run(model.session("plain")) == expected
        assert models.run(model.session()) == expected or not can_prepare
        assert len(entries()) == can_prepare
        model.verify()
        model.close()


def test_files_have_the_names_of_a_release(train, loader):
    expected, model = train(0), pickle.loads(pickle.dumps(loader.load("big")))
    assert model.view("big.onnx.json") == b"{}"
    for folder in (model.path.parent, model.folder(), model.folder("plain")):
        assert models.run(folder / "big.onnx") == expected
        assert (folder / "big.onnx.json").read_text() == "{}"
    assert model.path.name == "big.onnx"

"""A Model is one version of its files."""

import json
import pickle
import shutil

import pytest

from tests.support import models

OLD, NEW = ({"m.onnx": models.mlp(64, 64, seed=seed)} for seed in (1, 2))
USES = {
    "auto": lambda model: model.session(),
    "mapped": lambda model: model.session("mapped"),
    "plain": lambda model: model.session("plain"),
    "folder": lambda model: model.folder(),
    "path": lambda model: model.path,
    "tensors": lambda model: model.tensors["w0"],
    "view": lambda model: model.view("m.onnx.data"),
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
}


def test_after_an_upgrade_every_use_is_an_error_and_nothing_is_cached(install, entries):
    loader = install(OLD).loader()
    model = loader.load("m")
    install(NEW)
    for use in USES.values():
        with pytest.raises(loader.WeightsError, match="replaced while in use"):
            use(model)
    assert entries() == []
    assert (loader.load("m").tensors["w0"] == models.floats(64, 64, seed=2)).all()


@pytest.mark.windows
@pytest.mark.parametrize("use", USES)
def test_a_reinstall_of_the_same_model_is_no_upgrade(use, install):
    model = install(OLD).load("m")
    install(OLD)
    assert USES[use](model) is not None


@pytest.mark.windows
def test_a_file_that_is_overwritten_in_place_is_noticed(install):
    site = install(OLD)
    model = site.load("m")
    assert model.tensors["w0"].shape == (64, 64)
    with (site.folder / "m/m.onnx.data").open("r+b") as file:
        file.write(b"next")
    with pytest.raises(Exception, match="replaced while in use"):
        model.tensors["w0"]


@pytest.mark.prepares
def test_a_version_that_comes_and_goes_while_preparing_never_enters_the_cache(
    install, monkeypatch, tmp_path
):
    install(NEW, to="new"), install(OLD, to="old")
    site = install(OLD)
    model = site.load("m")
    runner = site.private("_prepare.runner").Runner
    real = runner.open

    def put(version):
        shutil.rmtree(site.folder / "m")
        shutil.copytree(tmp_path / version / "my_app/_weights/m", site.folder / "m")

    def open_during_an_upgrade(*arguments, **more):
        put("new")
        try:
            return real(*arguments, **more)
        finally:
            put("old")

    with monkeypatch.context() as patch:
        patch.setattr(runner, "open", open_during_an_upgrade)
        model.session()
    source = models.save(OLD["m.onnx"], tmp_path / "source.onnx")
    assert models.run(site.load("m").session("prepared")) == models.run(source)


def test_a_loader_whose_code_is_gone_falls_back(site, foreign, caplog, can_prepare):
    """The code that prepares is imported only when it is needed."""
    loader = site.loader()
    shutil.rmtree(site.path)
    assert models.run(loader.open_model(foreign).session()) == models.run(foreign)
    assert ("replaced while in use" in caplog.text) == can_prepare


def test_the_manifest_is_read_once_for_all_models(site, monkeypatch):
    loader, reads = site.loader(), []
    real = json.loads
    monkeypatch.setattr(json, "loads", lambda text: reads.append(1) or real(text))
    assert all(loader.load(name).tensors for name in loader.names())
    assert reads == [1]

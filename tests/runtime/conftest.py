import hashlib
import importlib
import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from tests.support import cases, models
from tests.support.apps import App, python, unpack
from tests.support.models import floats, tensor

CAN_PREPARE = models.ORT_VERSION >= (1, 21)


def pytest_runtest_setup(item):
    if item.get_closest_marker("prepares") and not CAN_PREPARE:
        pytest.skip("onnxruntime before 1.21 cannot prepare")


@pytest.fixture
def can_prepare():
    return CAN_PREPARE


def _assorted():
    proto, _ = cases.same_name_in_both_branches()
    proto.graph.node.insert(0, cases.constant("constant", floats(600)))
    proto.graph.initializer.extend(
        [
            tensor("w", floats(3, 500)),
            tensor("tiny", [1, 2, 3], np.int64),
            tensor("empty", floats(0, 2)),
            tensor("brain", floats(900), ml_dtypes.bfloat16),
            tensor("eighth", floats(2000), ml_dtypes.float8_e4m3fn),
            tensor("nibbles", [1, 2, 3, 4], ml_dtypes.uint4),
            tensor("words", ["a"]),
            helper.make_tensor("typed", 1, [2], [1.5, 2.5]),
            helper.make_tensor("varints", 7, [1], [4]),
        ]
    )
    return proto


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """The standard app with a few more models, built once."""
    app = App.standard(tmp_path_factory.mktemp("project"))
    models.save(_assorted(), app.root / "assorted.onnx")
    models.save_external(_assorted(), app.root / "apart.onnx")
    models.save(models.mlp(1024, 1024, 1024, 1024, 1024, 1024, 1024), app.root / "heavy.onnx")
    app.write("notes.txt", "compressible " * 999)
    app.write("empty.txt", "")
    app.policy("shard-size: 9MB")
    app.edit(
        "models.yaml",
        "models:\n",
        "models:\n"
        "  heavy: heavy.onnx\n"
        "  inline: {source: assorted.onnx, files: [notes.txt, empty.txt]}\n"
        "  outline: {source: assorted.onnx, externalize: always}\n"
        "  repacked: apart.onnx\n"
        "  verbatim: {source: apart.onnx, externalize: never}\n",
    )
    app.wheel()
    return app


@dataclass
class Site:
    """A place on sys.path that holds the app."""

    path: Path
    monkeypatch: pytest.MonkeyPatch

    @property
    def folder(self):
        return self.path / "my_app/_weights"

    def loader(self):
        _forget()
        self.monkeypatch.syspath_prepend(self.path)
        return importlib.import_module("my_app._weights")

    def private(self, module):
        """A module of the loader that was imported last, for a fault that has no other way in."""
        return importlib.import_module(f"my_app._weights.{module}")

    def load(self, name):
        return self.loader().load(name)

    def python(self, code, *arguments, **more):
        return python(code, *arguments, path=self.path, **more)

    def command(self, *arguments, **more):
        code = "import runpy; runpy.run_module('my_app._weights', run_name='__main__')"
        return self.python(code, *arguments, **more).output

    def cached(self):
        """What `info` says of each cache entry of this app, by the entry's path."""
        code = "import runpy; runpy.run_module('my_app._weights', run_name='__main__')"
        facts = json.loads(self.python(code, "info", "--json").stdout)
        owners = facts["models"] + facts["unlisted"]
        return {Path(entry["path"]): entry for owner in owners for entry in owner["cache"]}


def _forget():
    for name in [name for name in sys.modules if name.split(".")[0] == "my_app"]:
        del sys.modules[name]


@pytest.fixture
def sites():
    return {}


@pytest.fixture
def site_at(monkeypatch, sites):
    yield lambda path: sites.setdefault(path, Site(path, monkeypatch))
    _forget()


@pytest.fixture
def site(project, tmp_path, site_at):
    yield site_at(unpack(project.artifact("*.whl"), tmp_path / "site"))
    shutil.rmtree(tmp_path, ignore_errors=True)  # Windows keeps what a session still maps.


@pytest.fixture
def install(tmp_path, site_at):
    """Build and unpack an app whose models are given by name, each as a proto or a folder's."""

    def make(protos, *, to="site", policy="threshold: 0", hard_links=False):
        app = App.bare(tmp_path / f"project-{len(list(tmp_path.iterdir()))}")
        for name, proto in protos.items():
            models.save(proto, app.root / name)
        sources = dict.fromkeys(name.split("/")[0] for name in protos)
        listed = "".join(f"  {source.removesuffix('.onnx')}: {source}\n" for source in sources)
        app.write("models.yaml", f"policy: {{{policy}}}\nmodels:\n{listed}")
        path = unpack(app.wheel(), app.root / "unpacked")
        shutil.rmtree(tmp_path / to, ignore_errors=True)
        shutil.copytree(path, tmp_path / to, copy_function=os.link if hard_links else shutil.copy)
        return site_at(tmp_path / to)

    return make


@pytest.fixture
def expected(project):
    """The outputs of the model `big`, from its source."""
    return models.run(project.root / "models/big.onnx")


@pytest.fixture
def entries(sites):
    """The paths of the cache entries that any of the test's apps shows in `info`."""
    return lambda: sorted({path for s in sites.values() if s.path.exists() for path in s.cached()})


@pytest.fixture
def cache_size(cache):
    return lambda: sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())


@pytest.fixture
def hashed(monkeypatch):
    """A list with the size of each block that this process hashes from now on."""
    sizes, real = [], hashlib.sha256

    class Counting:
        def __init__(self, first=b""):
            self._hasher = real()
            self.hexdigest, self.digest = self._hasher.hexdigest, self._hasher.digest
            self.update(first)

        def update(self, block):
            sizes.append(len(block))
            self._hasher.update(block)

    monkeypatch.setattr(hashlib, "sha256", Counting)
    return sizes


@pytest.fixture
def loader(site):
    return site.loader()


@pytest.fixture
def foreign(tmp_path):
    """An inline model with 9 MiB of weights, which no build has seen."""
    return models.save(models.mlp(1536, 1536), tmp_path / "volume/m.onnx")

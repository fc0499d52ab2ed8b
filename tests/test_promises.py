"""What a release has offered or stored, every later one keeps. Add to these; never edit them."""

import hashlib
import importlib.util
import inspect
import json
import sys

import pytest
from onnx import TensorProto, helper

import hatch_weights
from hatch_weights.runtime._shared import manifest
from tests.support.apps import python, unpack

MANIFEST_FORMAT_1 = """{
  "format": 1, "threshold": 100000000, "alignment": 4096,
  "models": {"old": {
    "graph": "old.onnx", "data": ["old.onnx.data"],
    "files": {
      "old.onnx": {"size": 0,
        "sha256": "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"},
      "old.onnx.data": {"size": 3,
        "sha256": "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"}},
    "origin": {"source": "old.onnx", "sha256": null}, "license": null,
    "externalize": "always", "reason": null, "free_dimensions": [["batch", ""]],
    "tensors": [["w", 2, [1, 2], 1, 1, 2]]}}
}"""
MANIFEST_FORMAT_2 = """{
  "format": 2, "version": null, "threshold": 100000000, "alignment": 4096,
  "models": {"old": {
    "graphs": ["old.onnx"], "data": ["old.onnx.data"], "paths": {}, "wheel": null,
    "files": {
      "old.onnx": {"size": 0,
        "sha256": "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"},
      "old.onnx.data": {"size": 3,
        "sha256": "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"}},
    "origin": {"source": "old.onnx", "sha256": null}, "license": null,
    "externalize": "always", "reason": null, "free_dimensions": [["batch", ""]],
    "test": {"max_private_memory": 1000, "has_inputs": false},
    "tensors": [["w", 2, [1, 2], 1, 1, 2]]}}
}"""
MANIFEST_FORMAT_3 = """{
  "format": 3, "version": null, "threshold": 100000000, "alignment": 4096,
  "models": {"old": {
    "graphs": ["old.onnx"], "data": ["old.onnx.data"], "paths": {}, "wheel": null,
    "files": {
      "old.onnx": {"size": 0,
        "sha256": "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"},
      "old.onnx.data": {"size": 3,
        "sha256": "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"}},
    "origin": {"source": "old.onnx", "sha256": null}, "license": null,
    "externalize": "always", "reason": null, "free_dimensions": [["batch", ""]],
    "test": null, "weight_bytes": 2}}
}"""
MANIFESTS = [MANIFEST_FORMAT_1, MANIFEST_FORMAT_2, MANIFEST_FORMAT_3]


@pytest.fixture
def runtime(app, tmp_path):
    """The loader, as an app has it."""
    folder = unpack(app.wheel(), tmp_path / "site") / "my_app/_weights"
    spec = importlib.util.spec_from_file_location("promised_loader", folder / "__init__.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    yield module
    for name in [name for name in sys.modules if name.startswith(spec.name)]:
        del sys.modules[name]


def old_graph():
    """The graph whose one tensor the manifests above describe."""
    tensor = TensorProto(name="w", data_type=2, dims=[1, 2], data_location=TensorProto.EXTERNAL)
    for key, value in {"location": "old.onnx.data", "offset": "1", "length": "2"}.items():
        tensor.external_data.add(key=key, value=value)
    return helper.make_model(helper.make_graph([], "old", [], [], [tensor])).SerializeToString()


@pytest.mark.parametrize("text", MANIFESTS, ids=["1", "2", "3"])
def test_a_manifest_of_every_format_opens_whole(text, app, tmp_path):
    folder = unpack(app.wheel(), tmp_path / "site") / "my_app/_weights"
    stored, graph = json.loads(text), old_graph()
    identity = {"size": len(graph), "sha256": hashlib.sha256(graph).hexdigest()}
    stored["models"]["old"]["files"]["old.onnx"] = identity
    (folder / "manifest.json").write_text(json.dumps(stored))
    (folder / "old").mkdir()
    (folder / "old/old.onnx").write_bytes(graph)
    (folder / "old/old.onnx.data").write_bytes(b"abc")
    code = "from my_app._weights import load; m = load('old'); m.verify(); print(m.tensors['w'])"
    assert python(code, path=tmp_path / "site").stdout == "[[98 99]]\n"
    assert manifest.decode(text.encode(), "", "")["models"]["old"]["weight_bytes"] == 2


def test_a_manifest_from_a_later_release_asks_for_an_upgrade():
    later = json.dumps({"format": manifest.FORMAT + 1}).encode()
    with pytest.raises(hatch_weights.WeightsError, match="Upgrade hatch-weights"):
        manifest.decode(later, "manifest.json", "")


def test_the_public_surface(runtime):
    def parameters(function):
        return {p.name: p.default for p in inspect.signature(function).parameters.values()}.items()

    settings = {"min_tensor_size": 1024, "alignment": 4096, "shard_size": None}.items()
    assert set(hatch_weights.__all__) >= {"Report", "WeightsError", "externalize", "write_model"}
    assert parameters(hatch_weights.externalize) >= settings
    assert parameters(hatch_weights.write_model) >= settings
    assert set(runtime.__all__) >= {"Model", "WeightsError", "load", "names"}
    members = "name path files tensors view session prefetch verify close"
    assert set(dir(runtime.Model)) >= set(members.split())
    defaults = {"mode": "auto", "options": None, "providers": None}
    assert parameters(runtime.Model.session) >= defaults.items()


def test_the_public_surface_of_0_3(runtime):
    def default(function, name):
        return inspect.signature(function).parameters[name].default

    assert set(runtime.__all__) >= {"open_model", "share", "status"}
    assert default(runtime.share, "memory") == default(runtime.Model.session, "memory") == "default"


def test_the_public_surface_of_0_4(runtime):
    assert set(hatch_weights.__all__) >= {"open_model", "share", "status"}
    parameter = inspect.signature(runtime.Model.session).parameters["provider_options"]
    assert (parameter.kind, parameter.default) == (parameter.KEYWORD_ONLY, None)


def test_a_manifest_with_a_download_address_opens_whole():
    download = {"url": "https://example.org/m-1-py3-none-any.whl", "size": 9, "manifest_sha256": ""}
    pin = {"name": "m", "version": "1", "extra": None, "app": "app", "download": download}
    stored = json.loads(MANIFEST_FORMAT_3)
    stored["models"]["old"].update(wheel=pin, graphs=[], data=[], files={})
    assert manifest.decode(json.dumps(stored).encode(), "manifest.json", "") == stored

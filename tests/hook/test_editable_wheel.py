"""An editable wheel points at the models. tests/install has the same with real installers."""

import hashlib
import json
import shutil

import numpy as np
import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.support import models
from tests.support.apps import App, python, unpack

DESCRIBE = """
import json, pickle, site, sys
site.addsitedir(sys.argv[1])
import numpy, onnxruntime
from my_app._weights import load
model = pickle.loads(pickle.dumps(load(sys.argv[2])))
model.verify()
x = {"x": numpy.ones((1, len(model.tensors["w0"])), "f")}
graph, folder = model.graphs[0], model.folder()
(answer,) = model.session(graph=graph).run(None, x)
(again,) = onnxruntime.InferenceSession(folder / graph).run(None, x)
assert numpy.array_equal(answer, again)
texts = {name: path.read_text() for name, path in model.files.items() if name.endswith("json")}
assert texts == {name: (folder / name).read_text() for name in texts}
print(json.dumps({"answer": answer.tolist(), "graphs": model.graphs, "texts": texts}))
"""


def install(app):
    (wheel,) = WheelBuilder(str(app.root)).build(versions=["editable"])
    return unpack(wheel, app.root.parent / "site")


def describe(site, name="big"):
    return json.loads(python(DESCRIBE, site, name).stdout)


def refusal(site, name="big"):
    return python(DESCRIBE, site, name, ok=False).output


def stock_answer(path, width):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return session.run(None, {"x": np.ones((1, width), "f")})[0].tolist()


@pytest.mark.windows
def test_the_wheel_has_no_weights_and_a_changed_model_is_seen(app):
    source = models.save(models.mlp(1536, 1536), app.root / "models/big.onnx")
    site = install(app)
    assert sum(path.stat().st_size for path in site.rglob("*") if path.is_file()) < 700_000
    assert describe(site) == {
        "answer": stock_answer(source, 1536),
        "graphs": ["big.onnx"],
        "texts": {"big.json": '{"rate": 1}'},
    }
    models.save_external(models.mlp(300, 200, seed=1), source)
    app.write("models/big.json", '{"rate": 2}')
    found = describe(site)
    assert (found["answer"], found["texts"]) == (
        stock_answer(source, 300),
        {"big.json": '{"rate": 2}'},
    )


def test_only_a_change_to_the_list_of_models_needs_a_reinstall(app):
    app.add_line("  test: models/small.onnx")
    site, text = install(app), (app.root / "models.yaml").read_text()
    harmless = text.replace("100kB", "1MB").replace(
        "models/big.onnx", "'models/big.onnx' # It's big."
    )
    harmless = "# Ours.\n\n" + harmless.replace("  small:\n", "  small:\n    license: MIT\n")
    (app.root / "models.yaml").write_bytes(harmless.replace("\n", "\r\n").encode("utf-16"))
    assert describe(site)["graphs"] == ["big.onnx"]
    for name, changed in (
        ("big", text.replace("models/big.onnx", "models/small.onnx")),
        ("test", text.replace("test: models/small", "test: models/big")),
        ("new", text + "  new: models/small.onnx\n"),
    ):
        app.write("models.yaml", changed)
        assert "The list of models" in (output := refusal(site, name))
        assert "uv sync --reinstall-package my-app" in output


def test_the_same_list_of_models_can_be_written_in_any_way(app):
    app.write("models.yaml", "models:\n  big: models/big.onnx\n  small: models/small.onnx\n")
    site = install(app)
    app.write(
        "models.yaml",
        """
        ---
        x-shared: &shared {license: MIT, test: true}
        models:
            small: {source: ./models/small.onnx, externalize: always, files: []}\t# It's small.
            big:
                <<: *shared
                reason: >
                    It's a long
                    story.
                source: models\\big.onnx
        policy:
          licenses:
            - MIT
        """,
    )
    without_pyyaml = f"import sys; sys.modules['yaml'] = None\n{DESCRIBE}"
    assert "big.onnx" in python(without_pyyaml, site, "big").stdout
    app.append("models.yaml", "models: [")
    assert "not valid YAML" in refusal(site)


def test_the_wheel_has_no_credential(app, server):
    server.files["/m.onnx"] = body = models.mlp(8, 8).SerializeToString()
    url, digest = server.url.replace("://", "://me:swordfish@"), hashlib.sha256(body).hexdigest()
    app.write("models.yaml", f"models: {{m: {{source: '{url}/m.onnx', sha256: {digest}}}}}")
    files = (path for path in install(app).rglob("*") if path.is_file())
    assert [path for path in files if b"swordfish" in path.read_bytes()] == []


def test_files_that_join_or_leave_a_folder_or_a_glob_are_seen(tmp_path):
    app = App.bare(tmp_path / "project")
    models.save(models.mlp(16, 8), app.root / "t5/a.onnx")
    for name in ("t5/old.json", "t5/skip-1.json", "voices/one.json"):
        app.write(name, "{}")
    app.write("models.yaml", "models: {t5: {source: t5, exclude: [skip*], files: [voices]}}")
    site = install(app)
    (app.root / "t5/old.json").unlink()
    shutil.copy(app.root / "t5/a.onnx", app.root / "t5/b.onnx")
    for name in ("t5/new.json", "t5/skip-2.json", "t5/.hidden.json", "voices/two.json"):
        app.write(name, "{}")
    found = describe(site, "t5")
    assert found["graphs"] == ["a.onnx", "b.onnx"]
    assert sorted(found["texts"]) == ["new.json", "voices/one.json", "voices/two.json"]


def test_a_remote_model_with_a_data_file_is_read_from_the_cache(tmp_path, server, cache, cli):
    source = models.save_external(models.mlp(300, 200), tmp_path / "remote/m.onnx")
    for path in source.parent.iterdir():
        server.files[f"/{path.name}"] = path.read_bytes()
    app = App.bare(tmp_path / "project")
    app.write("models.yaml", f"models:\n  big:\n    source: {server.url}/m.onnx\n")
    cli("pin", app.root)
    site = install(app)
    assert describe(site)["answer"] == stock_answer(source, 300)
    shutil.rmtree(cache)
    assert "has been removed since my-app was installed" in refusal(site)

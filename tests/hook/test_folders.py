"""A folder is one model."""

import json
from pathlib import Path

import pytest

from tests.support import models
from tests.support.apps import App, members, python, unpack
from tests.support.models import floats

GRAPHS = ["decoder.onnx", "encoder.onnx", "sub/head.onnx"]
USE = """
    import sys, numpy, onnxruntime
    from my_app._weights import load
    model = load("m")
    model.verify(), model.prefetch()
    feed = {"x": numpy.ones((1, 200), "f")}
    for graph in model.graphs:
        wanted = onnxruntime.InferenceSession(f"{sys.argv[1]}/{graph}").run(None, feed)[0]
        sessions = [model.session(mode, graph=graph) for mode in ("prepared", "mapped", "plain")]
        for mode in ("auto", "plain"):
            assert (model.folder(mode) / "sub/config.json").read_text() == "{}"
            sessions.append(onnxruntime.InferenceSession(model.folder(mode) / graph))
        assert all(numpy.allclose(s.run(None, feed)[0], wanted, atol=1e-4) for s in sessions)
    print(*model.graphs)
"""


@pytest.fixture
def app(tmp_path):
    """Two graphs share their first layer, and no graph reaches the threshold alone."""
    app = App.bare(tmp_path / "project")
    models.save(models.mlp(200, 200), app.root / "export/encoder.onnx")
    models.save_external(models.mlp(200, 200, 20), app.root / "export/decoder.onnx", "raw.bin")
    models.save(models.mlp(200, 10), app.root / "export/sub/head.onnx")
    for name in ("config.json", "sub/config.json", ".gitattributes"):
        app.write(f"export/{name}", "{}")
    app.write("models.yaml", "policy:\n  threshold: 200kB\nmodels:\n  m:\n    source: export\n")
    return app


def shipped(app):
    files = members(app.wheel()).items()
    return {n.split("/m/")[1]: data for n, data in files if n.startswith("my_app/_weights/m/")}


def test_files_keep_their_names_and_a_tensor_is_stored_once(app, cli, tmp_path):
    files = shipped(app)
    assert set(files) == {
        *GRAPHS,
        "config.json",
        "sub/config.json",
        "m.onnx.data",
        "sub/head.onnx.data",
    }
    assert files["m.onnx.data"].count(floats(200, 200).tobytes()) == 1
    cli("check", app.artifact("*.whl"))
    site = unpack(app.artifact("*.whl"), tmp_path / "site")
    python(USE, app.root / "export", path=site)
    code = "import runpy; runpy.run_module('my_app._weights', run_name='__main__')"
    (described,) = json.loads(python(code, "info", "--json", path=site).stdout)["models"]
    entries = [Path(entry["path"]) for entry in described["cache"]]
    folder = Path(python(code, "path", "m", path=site).stdout.strip())
    assert any(map(folder.is_relative_to, entries))
    assert (folder / "sub/config.json").is_file()


@pytest.mark.parametrize(
    "policy", ["compression: store", "compression: deflate", "shard-size: 20kB"]
)
def test_it_runs_from_an_archive_and_in_shards(policy, app):
    app.policy(policy)
    assert python(USE, app.root / "export", path=app.wheel()).stdout.split() == GRAPHS


def test_tensors_are_named_by_graph_only_where_they_differ(app):
    code = """
        from my_app._weights import load
        tensors = load("m").tensors
        print(*(f"{name}{tensors[name].shape}" for name in tensors if "w" in name), sep=";")
    """
    assert sorted(python(code, path=app.wheel()).stdout.strip().split(";")) == [
        "decoder.onnx/w0(200, 200)",
        "encoder.onnx/w0(200, 200)",
        "sub/head.onnx/w0(200, 10)",
        "w1(200, 20)",
    ]


@pytest.mark.parametrize("use", ["session()", "path", "session(graph='encodr.onnx')"])
def test_a_missing_or_wrong_graph_name_lists_the_graphs(use, app):
    output = python(f"import my_app._weights as w; w.load('m').{use}", path=app.wheel(), ok=False)
    assert "'decoder.onnx', 'encoder.onnx', 'sub/head.onnx'" in output.stderr


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ("include: [decoder.onnx]", {"decoder.onnx", "decoder.onnx.data"}),
        ("exclude: [decoder.onnx, sub]", {"encoder.onnx", "config.json"}),
        (
            "include: ['*.json', '**/enc*', .git*]",
            {"encoder.onnx", "config.json", "sub/config.json", ".gitattributes"},
        ),
    ],
)
def test_data_follows_its_graph_and_the_sdist_builds_the_same_wheel(keys, wanted, app, tmp_path):
    app.add_line(f"    {keys}")
    assert set(shipped(app)) == wanted
    app.sdist()
    again = app.from_sdist(tmp_path / "again")
    assert not (again.root / "export/sub/head.onnx").exists()
    assert again.wheel().read_bytes() == app.artifact("*.whl").read_bytes()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            "include: [model.onnx]",
            "'model.onnx' matches nothing in export, which has: decoder.onnx",
        ),
        ("exclude: ['*.pt']", "'*.pt' matches nothing"),
        ("include: ['*.json']", "has no .onnx graph among"),
        (f"sha256: {'0' * 64}", "cannot have a sha256"),
    ],
)
def test_a_wrong_choice_says_what_is_there(keys, message, app):
    app.add_line(f"    {keys}")
    assert message in app.failure()


def test_inspect_takes_a_folder_and_convert_pools_it(app, cli, tmp_path):
    assert list(cli("inspect", app.root / "export", "--json").graphs) == GRAPHS
    assert "not aligned" in cli("check", app.root / "export", "--threshold", "200kB", status=1)
    cli("convert", app.root / "export", "out")
    for graph in GRAPHS:
        assert models.meaning(tmp_path / "out" / graph) == models.meaning(
            app.root / "export" / graph
        )
    assert (tmp_path / "out/sub/config.json").read_text() == "{}"
    cli("check", "out", "--threshold", "200kB")
    assert "already" in cli("convert", app.root / "export", "out", status=1)


@pytest.mark.parametrize(
    ("item", "wanted"),
    [
        ("export/encoder.onnx.json", {"encoder.onnx.json", "m.onnx.json"}),
        ("export/encoder.json", {"encoder.json", "m.json"}),
        ("{source: export/encoder.json, name: encoder.json}", {"encoder.json"}),
        ("export/config.json", {"config.json"}),
    ],
)
def test_a_sidecar_follows_its_graphs_new_name(item, wanted, app, tmp_path):
    app.write("export/encoder.onnx.json", "{}"), app.write("export/encoder.json", "{}")
    app.write("models.yaml", f"models: {{m: {{source: export/encoder.onnx, files: [{item}]}}}}")
    files = shipped(app)
    assert {name: files[name] for name in files.keys() - {"m.onnx"}} == dict.fromkeys(wanted, b"{}")
    app.sdist()
    again = app.from_sdist(tmp_path / "again")
    assert again.wheel().read_bytes() == app.artifact("*.whl").read_bytes()


def test_a_large_sidecar_needs_its_name_chosen(app):
    models.save(bytes(1_000_000), app.root / "export/encoder.bin")
    app.write(
        "models.yaml", "models: {m: {source: export/encoder.onnx, files: export/encoder.bin}}"
    )
    assert "Give it `name: m.bin`" in app.failure()

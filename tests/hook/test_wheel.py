import json
import os
import zipfile

import numpy as np
import pytest

from tests.support import models
from tests.support.apps import App, members, python, snapshot, unpack
from tests.support.zips import check_strictly

FOLDER = "my_app/_weights"


def shipped(wheel, model):
    prefix = f"{FOLDER}/{model}/"
    return sorted(name.removeprefix(prefix) for name in members(wheel) if name.startswith(prefix))


@pytest.mark.windows
def test_a_build_ships_each_model_by_the_policy_and_leaves_the_tree_clean(app, tmp_path):
    before = snapshot(app.root)
    output = app.build().output
    assert snapshot(app.root) == before
    assert "big: 289.4 kB, externalized (288.6 kB external, " in output
    assert "small: 2.4 kB, copied as it is (0 B external, 2.4 kB inline)" in output
    assert "warning" not in output
    folder = unpack(app.artifact("*.whl"), tmp_path / "site") / FOLDER
    assert models.meaning(folder / "big/big.onnx") == models.meaning(app.root / "models/big.onnx")
    assert set(models.places(folder / "big/big.onnx")) == {"w0", "w1", "b1"}
    assert (folder / "small/small.onnx").read_bytes() == (
        app.root / "models/small.onnx"
    ).read_bytes()
    assert (folder / "py.typed").exists()


def test_the_threshold_is_inclusive(app):
    size = (app.root / "models/small.onnx").stat().st_size
    app.edit("models.yaml", "100kB", str(size + 1))
    assert shipped(app.wheel(), "small") == ["small.onnx"]
    app.edit("models.yaml", str(size + 1), str(size))
    assert shipped(app.wheel(), "small") == ["small.onnx", "small.onnx.data"]


def test_a_small_model_with_external_data_ships_with_it(app, tmp_path):
    source = models.save_external(models.mlp(32, 32), app.root / "models/small.onnx")
    folder = unpack(app.wheel(), tmp_path / "site") / FOLDER
    assert models.run(folder / "small/small.onnx") == models.run(source)


@pytest.mark.windows
def test_files_may_be_globs_and_folders(app):
    for name in ("voices/en/a.bin", "voices/b.bin", "voices/.DS_Store", "odd[1].txt", "x/y/z.txt"):
        app.write(name, name)
    listed = (
        "['models/big*', voices/, 'odd[1].txt', 'x/**/*.txt', {source: README.md, name: doc/r.md}]"
    )
    app.edit("models.yaml", "[models/big.json]", listed)
    assert shipped(app.wheel(), "big") == [
        *("big.json", "big.onnx", "big.onnx.data", "doc/r.md", "odd[1].txt"),
        *("voices/b.bin", "voices/en/a.bin", "y/z.txt"),
    ]


@pytest.mark.parametrize("layout", ["", "src/"])
@pytest.mark.windows
def test_each_weight_ships_once_wherever_its_source_is(layout, tmp_path):
    app = App.bare(tmp_path, layout=layout)
    package = f"{layout}my_app"
    models.save_external(models.mlp(257, 129), tmp_path / package / "m[1].onnx")
    app.write(f"{package}/m.json", "{}")
    app.write(".gitignore", "*.bin\n")
    app.write(
        "models.yaml",
        f"models:\n  m:\n    source: {package}/m[1].onnx\n    files: {package}/m.json",
    )
    app.append(
        "pyproject.toml",
        f'[tool.hatch.build]\nartifacts = ["*.bin"]\n'
        f'force-include = {{"{package}/m[1].onnx" = "my_app/f.onnx"}}',
    )
    names = [
        name for name in members(app.wheel()) if "dist-info" not in name and FOLDER not in name
    ]
    assert names == ["my_app/__init__.py"]
    assert shipped(app.wheel(), "m") == ["m.json", "m.onnx", "m.onnx.data"]


def test_the_package_may_be_nested_and_the_config_elsewhere(tmp_path):
    app = App.standard(tmp_path, layout="space/")
    app.write("conf/m.yaml", "models: {m: ../models/small.onnx}")
    app.append("pyproject.toml", 'config = "conf/m.yaml"')
    assert f"space/{FOLDER}/m/m.onnx" in members(app.wheel())


@pytest.mark.parametrize(
    ("compression", "deflated"),
    [("auto", {"int8", "text"}), ("store", set()), ("deflate", {"big", "int8", "text"})],
)
def test_compression(compression, deflated, app):
    quantized = models.tensor("w", models.floats(2_000_000) * 12, np.int8)
    models.save(models.model(initializers=[quantized]), app.root / "models/small.onnx")
    app.write("models/big.json", "words " * 500)
    app.policy(f"compression: {compression}")
    wheel = app.wheel()
    starts = check_strictly(wheel)
    files = {"big": "big/big.onnx.data", "int8": "small/small.onnx.data", "text": "big/big.json"}
    with zipfile.ZipFile(wheel) as archive:
        assert archive.testzip() is None
        assert archive.namelist()[-1].endswith(".dist-info/RECORD")
        for kind, name in files.items():
            assert bool(archive.getinfo(f"{FOLDER}/{name}").compress_type) == (kind in deflated)
            assert kind in deflated or starts[f"{FOLDER}/{name}"] % 4096 == 0


def test_zlib_stands_in_for_isal_and_heavy_libraries_stay_unimported(app):
    app.policy("compression: deflate")
    wanted = members(app.wheel())
    code = """
        import sys
        sys.modules["isal"] = None
        import hatchling.build as backend
        backend.build_sdist("dist"), backend.build_wheel("dist")
        print({"onnx", "numpy", "tqdm", "tomlkit", "huggingface_hub", "ssl"} & set(sys.modules))
    """
    assert python(code, cwd=app.root).stdout == "set()\n"
    assert members(app.artifact("*.whl")) == wanted


def test_other_projects_do_not_pay_for_the_plugin():
    code = "import sys, hatch_weights.hooks; print(sum('hatch_weights' in m for m in sys.modules))"
    assert python(code).stdout == "4\n"


def test_builds_are_reproducible_and_honour_source_date_epoch(app, tmp_path):
    elsewhere = App.standard(tmp_path / "elsewhere")
    os.utime(elsewhere.root / "models/big.onnx", (0, 0))
    for seed, each in enumerate((app, elsewhere)):
        each.build(env={"SOURCE_DATE_EPOCH": 1_700_000_000, "PYTHONHASHSEED": seed})
    for pattern in ("*.whl", "*.tar.gz"):
        assert app.artifact(pattern).read_bytes() == elsewhere.artifact(pattern).read_bytes()
    with zipfile.ZipFile(app.artifact("*.whl")) as wheel:
        assert {info.date_time for info in wheel.infolist()} == {(2023, 11, 14, 22, 13, 20)}


def test_text_from_the_config_is_only_data(app):
    loader = {name: text for name, text in members(app.wheel()).items() if name.endswith(".py")}
    name = "'); raise SystemExit(3) #,"
    app.edit("models.yaml", "  small:", f"  {json.dumps(name)}:")
    wheel = app.wheel()
    assert loader.items() <= members(wheel).items()
    code = "import sys, my_app._weights as w; print(len(w.load(sys.argv[1]).tensors))"
    assert python(code, name, path=wheel).stdout == "2\n"


def test_warnings_for_undeclared_libraries_and_pypis_limit(app):
    app.edit("pyproject.toml", '"numpy", "onnxruntime"', '"onnxruntime-gpu>=1.20"')
    app.policy("compression: store")
    os.truncate(app.root / "models/big.json", 105_000_000)
    output = app.build().output
    assert "does not declare numpy" in output
    assert "declare onnxruntime" not in output
    assert output.count("over PyPI's default limit") == 2
    assert "a `download` address" in output
    keys = "    wheel: my-app-big\n    download: https://example.org/\n    files:"
    app.edit("models.yaml", "    files:", keys)
    assert "PyPI" not in app.build().output
    app.build("--clean-only")

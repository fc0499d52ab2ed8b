import os
import pickle
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.support.models import floats, mlp

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

pytestmark = [pytest.mark.fast, pytest.mark.onnxruntime]


def mappings(path):
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line]


@pytest.mark.windows
def test_names_paths_files_and_views(site):
    loader = site.loader()
    assert loader.names()[-2:] == ["big", "small"]
    model = loader.load("big")
    assert model.path == site.folder / "big/big.onnx"
    assert list(model.files) == ["big.onnx", "big.onnx.data", "big.json"]
    assert model.files["big.json"].read_bytes() == model.view("big.json") == b'{"rate": 1}'
    assert model.view("big.json").readonly
    assert loader.load("inline").view("empty.txt") == b""
    assert pickle.loads(pickle.dumps(model)).path == model.path
    model.verify()


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["inline", "outline", "repacked", "verbatim"])
def test_tensors_are_the_same_however_the_model_is_stored(name, site):
    tensors = site.load(name).tensors
    wanted = {
        "w": floats(3, 500),
        "constant": floats(600),
        "If_3/then_branch/w": floats(2, 4, seed=1),
        "If_3/else_branch/w": floats(2, 4, seed=2),
        "tiny": np.array([1, 2, 3]),
        "empty": floats(0, 2),
        "brain": floats(900).astype(ml_dtypes.bfloat16),
        "eighth": floats(2000).astype(ml_dtypes.float8_e4m3fn),
        "nibbles": np.array([0x21, 0x43], np.uint8),
        "typed": np.array([1.5, 2.5], np.float32),
    }
    assert set(tensors) == set(wanted)
    for key, array in wanted.items():
        found = tensors[key]
        assert (found.dtype, found.shape, found.tobytes()) == (
            array.dtype,
            array.shape,
            array.tobytes(),
        )
        assert not found.flags.writeable


def test_tensors_are_read_from_every_shard(site):
    model = site.load("heavy")
    assert len(model.files) == 4
    for layer in range(6):
        assert (model.tensors[f"w{layer}"] == floats(1024, 1024, seed=layer)).all()


def test_arrays_cross_to_other_frameworks_without_a_copy(site):
    model = site.load("big")
    array = model.tensors["w0"]
    whole = np.frombuffer(model.view("big.onnx.data"), np.uint8)
    for other in (array, np.from_dlpack(array), np.asarray(memoryview(array))):
        assert np.shares_memory(other, whole)
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True


@linux
def test_a_file_has_one_read_only_mapping_that_lasts_as_long_as_its_views(site):
    loader, data = site.loader(), site.folder / "big/big.onnx.data"
    with loader.load("big") as model, loader.load("big") as again:
        assert mappings(data) == []
        model.view("big.onnx.data").release()
        arrays = model.tensors["w0"], again.tensors["w1"]
        assert [line.split()[1] for line in mappings(data)] == ["r--s"]
    assert (arrays[0] == floats(257, 129)).all()
    del arrays
    assert mappings(data) == []


@linux
def test_opening_and_closing_leaks_nothing(site):
    loader = site.loader()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(200):
        with loader.load("big") as model:
            model.tensors["w0"].sum()
            model.prefetch()
    assert len(os.listdir("/proc/self/fd")) == before
    assert mappings(site.folder) == []


@linux
def test_prefetch_makes_the_weights_resident(site):
    model = site.load("heavy")
    model.prefetch()
    after = Path("/proc/self/smaps").read_text().split(f"{site.folder}/heavy/heavy.onnx.data\n")[1]
    size, resident = (after.split(key)[1].split()[0] for key in ("Size:", "Rss:"))
    assert resident == size


def test_loading_imports_only_the_standard_library_and_creates_nothing(site, cache):
    code = """
        import sys, threading
        before = set(sys.modules)
        from my_app._weights import load
        model = load("big")
        model.view("big.json"), model.prefetch(), model.verify(), len(model.tensors)
        new = {name.split(".")[0] for name in set(sys.modules) - before}
        print(new - sys.stdlib_module_names, threading.active_count())
    """
    assert site.python(code).stdout == "{'my_app'} 1\n"
    assert not cache.exists()


def test_unknown_names_get_a_suggestion(site):
    loader = site.loader()
    with pytest.raises(loader.WeightsError, match="Did you mean 'big'"):
        loader.load("bigg")
    model = loader.load("big")
    with pytest.raises(KeyError, match="Did you mean 'w0'"):
        model.tensors["W0"]
    with pytest.raises(KeyError, match=r"It has: 'big\.onnx'"):
        model.view("../manifest.json")
    with pytest.raises(ValueError, match="auto, prepared, mapped, plain"):
        model.session("fast")
    assert model.tensors.get("absent") is None


@pytest.mark.parametrize("file", ["big/big.onnx.data", "big/big.json", "manifest.json"])
@pytest.mark.parametrize(
    "harm", [os.unlink, lambda path: os.truncate(path, 5)], ids=["gone", "short"]
)
def test_a_missing_or_short_file_is_named_with_the_fix(harm, file, site):
    harm(site.folder / file)
    loader = site.loader()
    with pytest.raises(loader.WeightsError, match=f"{Path(file).name}.*Reinstall"):
        loader.load("big")


def test_verify_finds_a_flipped_byte(site):
    with (site.folder / "big/big.onnx.data").open("r+b") as file:
        file.write(b"!")
    loader = site.loader()
    with pytest.raises(loader.WeightsError, match=r"big\.onnx\.data is damaged"):
        loader.load("big").verify()


def test_missing_libraries_are_named_with_the_fix(site, monkeypatch, caplog):
    model = site.load("inline")
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    assert model.tensors["brain"].dtype == np.uint16
    assert "ml_dtypes" in caplog.text
    for module, use in (("numpy", lambda: model.tensors["w"]), ("onnxruntime", model.session)):
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, module, None)
            with pytest.raises(ImportError, match=f"pip install {module}"):
                use()


@pytest.mark.windows
def test_info_survives_a_pipe_that_cannot_spell_its_folder(install):
    site = install({"m.onnx": mlp(8, 8)}, to="模型")
    assert "\\u6a21\\u578b" in site.command("info", env={"PYTHONIOENCODING": "cp1252"})

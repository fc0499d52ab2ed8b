import random
import warnings
import zipfile

import pytest

from tests.support import models
from tests.support.apps import App, members, python, snapshot, unpack
from tests.support.builds import build
from tests.support.zips import check_strictly, write_wheel

NAME = "my_app-1.0-cp310-abi3-linux_x86_64.whl"
LARGE = models.mlp(200, 200).SerializeToString()
FILES = {
    "my_app/__init__.py": b"",
    "my_app/native.so": b"\x7fELF" * 99,
    "my_app/data/large.bin": LARGE,
    "my_app/data/small.onnx": models.mlp(4, 4).SerializeToString(),
    "other/__init__.py": b"",
    "my_app-1.0.data/scripts/tool": b"#!python\n",
}


def repair(cli, wheel, folder="wheelhouse", **more):
    return cli("repair", wheel, "-w", folder, "--threshold", "100kB", **more)


def raw_member(name, mode=0o100644):
    info = zipfile.ZipInfo()
    info.filename, info.external_attr = name, mode << 16  # The constructor would clean the name.
    return info


def test_a_large_model_is_converted_where_it_lies_and_all_else_is_kept(cli, tmp_path):
    wheel = write_wheel(tmp_path / NAME, FILES)
    before = wheel.read_bytes()
    repair(cli, wheel)
    result = tmp_path / "wheelhouse" / NAME
    assert wheel.read_bytes() == before
    check_strictly(result)
    cli("check", result)
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(result) as new:
        for info in old.infolist():
            name, now = info.filename, new.getinfo(info.filename)
            assert (now.external_attr, now.date_time) == (info.external_attr, info.date_time)
            assert (new.read(name) == old.read(name)) != name.endswith(("RECORD", "large.bin"))
    site = unpack(result, tmp_path / "site")
    assert models.run(site / "my_app/data/large.bin") == models.run(
        models.save(LARGE, tmp_path / "m")
    )
    code = "from my_app._weights import *; load('large').session('prepared'); print(names())"
    assert python(code, path=site).stdout == "['large']\n"
    repair(cli, result, "twice")
    assert (tmp_path / "twice" / NAME).read_bytes() == result.read_bytes()
    assert "would change the input" in repair(cli, result, status=1)


@pytest.mark.windows
def test_a_wheel_with_no_large_model_is_copied(cli, tmp_path):
    wheel = write_wheel(tmp_path / NAME, FILES)
    cli("repair", "*.whl")
    assert (tmp_path / "wheelhouse" / NAME).read_bytes() == wheel.read_bytes()


@pytest.mark.windows
def test_a_failed_repair_sets_the_earlier_result_aside(cli, tmp_path):
    repair(cli, write_wheel(tmp_path / NAME, FILES))
    earlier = (tmp_path / "wheelhouse" / NAME).read_bytes()
    broken = write_wheel(tmp_path / NAME, {**FILES, "my_app/data/small.onnx": b"<html>"})
    assert "is from an earlier build, and was moved" in repair(cli, broken, status=1)
    assert not list(tmp_path.glob("wheelhouse/*.whl"))
    assert [path.read_bytes() for path in tmp_path.glob("wheelhouse/**/*.whl")] == [earlier]


def test_graphs_that_share_data_still_do_also_below_purelib(cli, tmp_path):
    graph = models.save_external(models.mlp(200, 200), tmp_path / "a.onnx").read_bytes()
    files = {"__init__.py": b"", "a.onnx": graph, "b.onnx": graph}
    files["weights.bin"] = (tmp_path / "weights.bin").read_bytes()
    prefix = "my_app-1.0.data/purelib/my_app/"
    repair(cli, write_wheel(tmp_path / NAME, {prefix + n: data for n, data in files.items()}))
    result = tmp_path / "wheelhouse" / NAME
    found = {name.removeprefix(prefix) for name in members(result) if "_weights/" not in name}
    assert {n for n in found if "dist-info" not in n} == {
        "__init__.py",
        "a.onnx",
        "b.onnx",
        "a.onnx.data",
    }
    assert "a: test passed" in cli("check", "--run", result)


@pytest.mark.windows
def test_with_models_yaml_it_gives_what_the_hook_gives(cli, app, tmp_path):
    models.save(LARGE, app.root / "my_app/data/kept.onnx")
    models.save(models.mlp(200, 201), app.root / "my_app/moved.onnx")
    app.add_line("  kept: {source: my_app/data/kept.onnx, keep-path: true}")
    app.add_line("  moved: {source: my_app/moved.onnx, wheel: my-app-moved}")
    app.build("-t", "wheel")
    app.build("-t", "wheel", "--no-hooks", "-d", "bare")
    cli("repair", "bare/*.whl", cwd=app.root)
    cli("repair", "wheelhouse/*.whl", "-w", "twice", cwd=app.root)
    hooked, once, twice = (snapshot(app.root / name) for name in ("dist", "wheelhouse", "twice"))
    assert once == twice
    assert once.keys() == hooked.keys()
    for name in once:
        ours, theirs = (members(app.root / folder / name) for folder in ("wheelhouse", "dist"))
        assert {n: d for n, d in ours.items() if "RECORD" not in n} == {
            n: d for n, d in theirs.items() if "RECORD" not in n
        }


@pytest.mark.fast
@pytest.mark.parametrize("command", ["repair", "check"])
@pytest.mark.parametrize(
    ("harm", "message"),
    [
        ("/_weights/x.py", "is an absolute path"),
        ("C:/x.py", "is an absolute path"),
        ("my_app/../../x.py", "climbs out"),
        ("my_app/native.so", "twice"),
        (raw_member("my_app\\..\\..\\x.py"), "climbs out"),
        (raw_member("my_app/link", mode=0o120777), "is a symbolic link"),
        ("my_app/new.py", "no hash in RECORD"),
        (lambda data: data[: len(data) // 2], "is damaged or is not a wheel"),
        (lambda data: data[:5000] + bytes(9) + data[5009:], "is damaged or is not a wheel"),
    ],
)
def test_a_damaged_or_unsafe_archive_is_refused(harm, message, command, cli, tmp_path):
    wheel = write_wheel(tmp_path / NAME, FILES)
    if callable(harm):
        wheel.write_bytes(harm(wheel.read_bytes()))
    else:
        with zipfile.ZipFile(wheel, "a") as archive, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            archive.writestr(harm, "")
    assert message in cli(command, wheel, status=1)
    assert not list(tmp_path.glob("wheelhouse/*"))


def rewritten(wheel, ending, change):
    """The wheel with one member changed, and its RECORD left as it was."""
    files = members(wheel)
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, change(data) if name.endswith(ending) else data)
    return wheel


EMPTY_ROW = b"sha256=47DEQpj8HBSa-_TImW-5JCeuQeRkm5NMpJWZG3hSuFU,0"


@pytest.mark.fast
@pytest.mark.parametrize("command", ["repair", "check"])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"md5=1B2M2Y8AsgTpgAmY7PhCfg,0", "weak or unknown hash in RECORD, 'md5'"),
        (b"sha1=2jmj7l5rSw0yVb_vlWAYkK_YBwk,0", "weak or unknown hash in RECORD, 'sha1'"),
        (EMPTY_ROW + b"1", "has 0 bytes, and its size in RECORD is '01'"),
        (EMPTY_ROW[:-1] + b"many", "its size in RECORD is 'many'"),
        (EMPTY_ROW + b"\nmy_app/gone.py," + EMPTY_ROW, "gone.py is in RECORD but is missing"),
        (b"sha256=wrong,0\nmy_app/__init__.py," + EMPTY_ROW, "does not match its hash"),
    ],
)
def test_a_weak_hash_or_a_wrong_size_is_refused(row, message, command, cli, tmp_path):
    wheel = write_wheel(tmp_path / NAME, FILES)
    rewritten(wheel, "RECORD", lambda text: text.replace(EMPTY_ROW, row, 1))
    assert message in cli(command, wheel, status=1)


@pytest.mark.fast
@pytest.mark.parametrize("command", ["repair", "check"])
@pytest.mark.parametrize("member", ["RECORD", "METADATA"])
def test_oversized_metadata_is_refused(member, command, cli, tmp_path):
    wheel = rewritten(write_wheel(tmp_path / NAME, FILES), member, lambda t: t + b"\n" * (17 << 20))
    assert f"dist-info/{member} is too large" in cli(command, wheel, status=1)


@pytest.mark.fast
@pytest.mark.parametrize("command", ["repair", "check"])
def test_a_wheel_that_lost_bytes_anywhere_is_refused(command, cli, tmp_path):
    files = {**FILES, "my_app/data/large.bin": b""}
    whole, chance = write_wheel(tmp_path / NAME, files).read_bytes(), random.Random(0)
    for start in range(0, len(whole) - 30, 23):
        (tmp_path / NAME).write_bytes(whole[:start] + whole[start + chance.randint(1, 20) :])
        assert "is damaged or is not a wheel" in cli(command, NAME, status=1)


@pytest.mark.parametrize("keys", ["keep-path: true", "keep-path: false"])
def test_it_never_swaps_a_wheels_model_silently(keys, cli, tmp_path):
    app = App.bare(tmp_path / "project")
    models.save(LARGE, app.root / "my_app/m.onnx")
    app.write("models.yaml", f"models: {{m: {{source: my_app/m.onnx, {keys}}}}}")
    (bare, _), (hooked, _) = build(app.root, hooks=False, folder="bare"), build(app.root)
    models.save(models.mlp(200, 200, seed=1), app.root / "my_app/m.onnx")
    assert "my_app/m.onnx in the wheel differs from" in cli("repair", bare, cwd=app.root, status=1)
    assert "the model 'm' with other files" in cli("repair", hooked, cwd=app.root, status=1)
    app.write("models.yaml", "models: {}")
    assert "so it would be lost" in cli("repair", hooked, cwd=app.root, status=1)


@pytest.mark.parametrize(
    ("file", "text"), [("setup.cfg", "[metadata]\nname = My.App\n"), ("setup.py", "setup()")]
)
def test_models_go_only_into_the_projects_own_wheel(file, text, cli, tmp_path):
    app = App(tmp_path / "project")
    app.write(file, text), app.write("src/my_app/__init__.py", "")
    app.write("models.yaml", "models: {m: m.onnx}"), app.write("tests/__init__.py", "")
    models.save(LARGE, app.root / "m.onnx")
    own = write_wheel(tmp_path / NAME, {"my_app/__init__.py": b""})
    other = tmp_path / "dep-1.0-py3-none-any.whl"
    write_wheel(other, dict.fromkeys(["dep/__init__.py", "tests/__init__.py"], b""))
    cli("repair", own, other, cwd=app.root)
    assert (app.root / "wheelhouse" / other.name).read_bytes() == other.read_bytes()
    assert "my_app/_weights/m/m.onnx" in members(app.root / "wheelhouse" / NAME)
    cli("check", "wheelhouse/*.whl", cwd=app.root)


def test_the_packages_own_copy_of_a_listed_model_stays(cli, app):
    copy = models.save((app.root / "models/small.onnx").read_bytes(), app.root / "my_app/own.onnx")
    bare, _ = build(app.root, hooks=False, folder="bare")
    cli("repair", bare, cwd=app.root)
    assert members(app.root / "wheelhouse" / bare.name)["my_app/own.onnx"] == copy.read_bytes()

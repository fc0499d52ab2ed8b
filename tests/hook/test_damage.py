"""Each known way to damage a package is refused or avoided, with a message that says why."""

import cProfile
import glob
import os
import pstats
import tarfile

import pytest
from packaging.tags import sys_tags

from hatch_weights._archive.wheel import WheelWriter
from tests.support import models, needs
from tests.support.apps import App, members
from tests.support.builds import Refusal, build, files_of, wheel_from_sdist

pytestmark = pytest.mark.fast

LARGE, SMALL = models.mlp(60, 60).SerializeToString(), models.mlp(4, 4).SerializeToString()
WHEEL = "[tool.hatch.build.targets.wheel."


@pytest.fixture
def app(tmp_path):
    return App.bare(tmp_path / "project")


def listing(app, keys, **files):
    app.write("models.yaml", f"policy: {{threshold: 10kB}}\nmodels:\n  m: {{{keys}}}\n")
    for name, content in files.items():
        models.save(content, app.root / name)


def failure(app, target="wheel"):
    with pytest.raises(Refusal) as caught:
        build(app.root, target)
    return str(caught.value)


def refusal(app, target="wheel"):
    said = failure(app, target)
    assert "models.yaml:3: models.m" in said or "in the way" in said
    return said


def assert_sdist_builds_the_same(app):
    wheel, _ = build(app.root)
    assert wheel_from_sdist(app.root, app.root.parent / "sdist").read_bytes() == wheel.read_bytes()
    return files_of(wheel)


@pytest.mark.parametrize("ignored", ["", "*.data\n*.bin\n"])
@pytest.mark.parametrize(
    ("keys", "location", "fate"),
    [
        ("keep-path: true", "a.onnx.data", "overwritten"),
        ("keep-path: true", "w.bin", "removed"),
        ("", "w.bin", "removed"),
    ],
)
def test_a_neighbour_never_loses_its_weights(keys, location, fate, ignored, app):
    source = models.save_external(models.mlp(60, 60), app.root / "my_app/a.onnx", location)
    listing(app, f"source: my_app/a.onnx, {keys}", **{"my_app/b.pb": source.read_bytes()})
    app.write(".gitignore", ignored)
    if ignored:  # The backend's own wheel lacks the data too.
        assert f"my_app/{location} is missing from the wheel" in failure(app)
    else:
        assert f"my_app/b.pb reads its weights from my_app/{location}, which would be {fate}" in (
            refusal(app)
        )


def test_a_neighbour_may_share_data_that_is_only_copied(app):
    source = models.save_external(models.mlp(8, 8), app.root / "my_app/a.onnx")
    listing(app, "source: my_app/a.onnx, keep-path: true", **{"my_app/b.onnx": source.read_bytes()})
    assert {"my_app/b.onnx", "my_app/weights.bin"} <= assert_sdist_builds_the_same(app).keys()


@pytest.mark.parametrize(
    ("own", "name"),
    [
        ("utils.py", "utils.py"),
        ("utils.py", "utils/__init__.py"),
        ("utils.py", "utils.abi3.so"),
        ("utils/text.py", "utils.py"),
        ("Vocab.txt", "vocab.txt"),
        ("vocab/a.txt", "vocab"),
        ("vocab", "vocab/a.txt"),
    ],
)
def test_a_companion_never_takes_the_place_of_the_apps_file(own, name, app):
    files = {"my_app/m.onnx": SMALL, f"my_app/{own}": b"own", "other": b"other"}
    listing(
        app,
        f"source: my_app/m.onnx, keep-path: true, files: {{source: other, name: {name}}}",
        **files,
    )
    assert f"from other, would take the place of my_app/{own}" in refusal(app)


@pytest.mark.parametrize(
    ("code", "is_refused"),
    [
        ({"a.py": "open(Path(__file__).parent / 'd/m.onnx')"}, True),
        ({"a.py": 'NAME = "m.onnx"'}, True),
        ({"a.py": "resources.files('my_app') / 'm.onnx'", "b.py": "import my_app._weights"}, True),
        ({"a.py": 'NAME = "m.onnx"', "b.py": "from ._weights import load"}, False),
        ({"a.py": "from ._weights import load\nload('m').folder() / 'm.onnx', __file__"}, False),
        ({"a.py": "Path(__file__).with_name('from.onnx')  # Not m.onnx"}, False),
    ],
)
def test_a_graph_that_the_app_opens_by_its_path_does_not_move(code, is_refused, app):
    files = {f"my_app/{name}": text.encode() for name, text in code.items()}
    listing(app, "source: my_app/d/m.onnx", **files, **{"my_app/d/m.onnx": SMALL})
    if is_refused:
        assert "my_app/a.py names my_app/d/m.onnx" in refusal(app)
        listing(app, "source: my_app/d/m.onnx, ignore-uses: true")
    assert "my_app/_weights/m/m.onnx" in members(build(app.root)[0])


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("(HERE / 'd' / 'words.txt').read_text()", "words.txt"),
        ("files('my_app.d').joinpath('words.txt')", "words.txt"),
        ("from ._weights import load\nstart(HERE / 'd/m.onnx')", "m.onnx"),
        ("start(os.path.join(HERE, 'd', f'{name}.onnx'))", "m.onnx"),
        ("from ._weights import load\nload('m').path.parent / 'words.txt'", None),
        ("HERE / 'words.txt', HERE / 'd' / name, model.files['words.txt']", None),
        ("HERE / 'd' / f'{language}.txt'", None),
        ("try: from ._weights import load\nexcept ImportError: HERE / 'd/m.onnx'", None),
    ],
)
def test_no_file_moves_from_a_path_that_the_app_puts_together(code, named, app):
    files = {"my_app/d/m.onnx": SMALL, "my_app/d/words.txt": b"a", "my_app/d/en.txt": b"b"}
    listing(app, "source: my_app/d/m.onnx, files: my_app/d/words.txt", **files)
    app.write("my_app/a.py", f"HERE = Path(__file__).parent\n{code}")
    if named:
        assert f"my_app/a.py names my_app/d/{named}" in refusal(app)
        app.edit("models.yaml", "files:", "ignore-uses: true, files:")
    assert "my_app/_weights/m/words.txt" in members(build(app.root)[0])


def test_a_folder_that_the_app_hands_to_a_library_does_not_move(app):
    listing(app, "source: my_app/t5", **{"my_app/t5/m.onnx": SMALL, "my_app/t5/a.json": b"{}"})
    app.write("my_app/a.py", "from_pretrained(Path(__file__).parent / 't5')")
    assert "my_app/a.py names my_app/t5," in refusal(app)
    app.edit("models.yaml", "source:", "keep-path: true, source:")
    build(app.root)


def test_the_attributes_that_macos_keeps_beside_a_model_are_no_damaged_model(app):
    listing(app, "source: m.onnx", **{"m.onnx": SMALL, "my_app/._a.onnx": b"\0\5\26\7"})
    assert "my_app/._a.onnx" in members(build(app.root)[0])


def test_a_failed_build_sets_aside_the_wheels_for_this_machine_only(app):
    listing(app, "source: absent.onnx")
    own, other = (f"my_app-1.0-{tag}.whl" for tag in (next(sys_tags()), "py3-none-elsewhere"))
    app.write(f"dist/{own}", ""), app.write(f"dist/{other}", "")
    assert f"{other} is from an earlier build." in failure(app)
    assert [path.name for path in app.root.glob("dist/*.whl")] == [other]
    assert [path.name for path in app.root.glob("dist/.earlier/*/*")] == [own]


@pytest.mark.parametrize("fault", ["lost", "changed"])
def test_a_fault_in_writing_a_member_stops_the_release(fault, app, monkeypatch):
    listing(app, "source: m.onnx", **{"m.onnx": SMALL, "my_app/a.txt": b"mine"})
    finish = WheelWriter.finish_with_base

    def faulty(writer, dropped, replaced):
        if fault == "lost":
            return finish(writer, {*dropped, "my_app/a.txt"}, replaced)
        return finish(writer, dropped, {**replaced, "my_app/a.txt": b"mind"})

    monkeypatch.setattr(WheelWriter, "finish_with_base", faulty)
    assert "my_app/a.txt would differ from the backend's wheel" in failure(app)


@pytest.mark.windows
def test_a_failed_build_sets_the_earlier_wheel_aside(app):
    listing(app, "source: m.onnx", **{"m.onnx": SMALL})
    wheel, _ = build(app.root)
    earlier = wheel.read_bytes()
    (app.root / "m.onnx").unlink()
    said = failure(app)
    assert glob.glob("dist/*", root_dir=app.root) == []
    (kept,) = app.root.rglob("*.whl")
    assert kept.read_bytes() == earlier
    assert f"was moved to {kept}" in said


@pytest.mark.parametrize("name", ["_Weights/a.txt", "_weights.abi3.so"])
def test_the_loader_hides_nothing(name, app):
    listing(app, "source: m.onnx", **{"m.onnx": SMALL, f"my_app/{name}": b""})
    assert f"my_app/{name} is in the way" in refusal(app)


@pytest.mark.parametrize("target", ["wheel", "sdist"])
@pytest.mark.parametrize("required", ["numpy", "tqdm>=4", "tqdm==4.1", "tqdm[slack]"])
def test_a_pin_never_replaces_another_requirement(required, target, app):
    listing(
        app, f"source: m.onnx, wheel: {required[:4].replace('nump', 'numpy')}", **{"m.onnx": SMALL}
    )
    app.edit("pyproject.toml", '"numpy"', f'"{required}"')
    assert f"the app requires `{required}`" in refusal(app, target)


@needs.modes
@pytest.mark.parametrize("keys", ["keep-path: true", "keep-path: false"])
def test_an_executable_in_a_models_folder_keeps_its_mode(keys, app):
    listing(app, f"source: my_app/d, {keys}", **{"my_app/d/m.onnx": LARGE})
    app.write("my_app/d/tool.py", "#!/bin/sh\n").chmod(0o755)
    assert assert_sdist_builds_the_same(app)["my_app/d/tool.py"] == (b"#!/bin/sh\n", 0o100755)


@needs.modes
def test_an_executable_that_moves_stays_executable_except_in_a_model_wheel(app):
    listing(app, "source: my_app/d", **{"my_app/d/m.onnx": LARGE})
    tool = app.write("my_app/d/tool.sh", "#!/bin/sh\n")
    tool.chmod(0o755)
    assert assert_sdist_builds_the_same(app)["my_app/_weights/m/tool.sh"][1] == 0o100755
    listing(app, "source: my_app/d, wheel: my-app-m")
    build(app.root)
    first = app.artifact("my_app_m-*").read_bytes()
    tool.chmod(0o644)
    build(app.root)
    assert app.artifact("my_app_m-*").read_bytes() == first


def test_what_exclude_names_stays_in_the_package_unless_it_is_a_graph(app):
    files = {"my_app/d/m.onnx": SMALL, "my_app/d/old.onnx": SMALL, "my_app/d/a.txt": b"mine"}
    listing(app, "source: my_app/d, exclude: [a.txt, old.onnx]", **files)
    shipped = assert_sdist_builds_the_same(app)
    assert [name for name in shipped if name.startswith("my_app/d/")] == ["my_app/d/a.txt"]


@pytest.mark.parametrize(("source", "own"), [("f", "f/export.py"), (".", "manual/a.md")])
def test_the_sdist_keeps_the_projects_own_files_that_a_model_wheel_ships(source, own, app):
    listing(app, f"source: {source}, wheel: my-app-m", **{"f/m.onnx": SMALL, own: b"mine"})
    assert (unpacked_sdist(app) / own).read_bytes() == b"mine"


def test_two_kept_models_never_give_one_file_two_contents(app):
    files = {"my_app/m.onnx": SMALL, "my_app/n.onnx": SMALL, "a/v.txt": b"a", "b/v.txt": b"b"}
    listing(app, "source: my_app/m.onnx, keep-path: true, files: a/v.txt", **files)
    app.add_line("  n: {source: my_app/n.onnx, keep-path: true, files: b/v.txt}")
    assert "my_app/v.txt would have two different contents" in failure(app)
    app.write("b/v.txt", "a")
    assert members(build(app.root)[0])["my_app/v.txt"] == b"a"


def test_a_second_repair_leaves_a_graph_that_is_no_longer_a_kept_model(app, cli):
    listing(app, "source: my_app/m.onnx, keep-path: true", **{"my_app/m.onnx": SMALL})
    wheel, _ = build(app.root)
    listing(app, "source: m.onnx", **{"m.onnx": SMALL})
    cli("repair", wheel, cwd=app.root)
    assert members(app.root / "wheelhouse" / wheel.name)["my_app/m.onnx"] == SMALL


def test_a_native_library_in_a_models_folder_stays_in_the_package(app):
    listing(app, "source: my_app/d", **{"my_app/d/m.onnx": LARGE, "my_app/d/libops.so.1.2": b"x"})
    assert "my_app/d/libops.so.1.2" in assert_sdist_builds_the_same(app)


def test_a_model_in_the_shared_data_stays_there_unless_it_is_large(app):
    listing(app, "source: m.onnx", **{"m.onnx": SMALL})
    app.append("pyproject.toml", f'{WHEEL}shared-data]\n"m.onnx" = "share/m.onnx"\n')
    assert assert_sdist_builds_the_same(app)["my_app-1.0.data/data/share/m.onnx"][0] == SMALL
    models.save(LARGE, app.root / "m.onnx")
    said = failure(app)
    assert "Move it into a package and list it, or exclude it" in said
    assert "models:" not in said


@pytest.mark.parametrize("keys", ["keep-path: true", "keep-path: false"])
@pytest.mark.windows
def test_the_sdists_own_files_stay_out_of_the_wheel(keys, app):
    files = {"my_app/m.onnx": LARGE, "n.onnx": SMALL, "../a.json": b"{}", "../b.py": b""}
    listing(app, f"source: my_app/m.onnx, {keys}, files: [../a.json, ../b.py]", **files)
    app.add_line("  n: {source: n.onnx, wheel: my-app-n}")
    app.append("pyproject.toml", f'{WHEEL[:-1]}]\ninclude = ["*.py", "*.json"]\n')
    tops = {name.split("/")[0] for name in assert_sdist_builds_the_same(app)}
    assert tops == {"my_app", "my_app-1.0.dist-info"}


def unpacked_sdist(app):
    with tarfile.open(build(app.root, "sdist")[0]) as sdist:
        sdist.extractall(app.root.parent, filter="data")
    return app.root.parent / "my_app-1.0"


def test_the_sdist_drops_only_the_weights_that_include_passes_over(app):
    files = {"f/a.onnx": LARGE, "f/labels.txt": b"x", "f/model.safetensors": bytes(1_000_000)}
    listing(app, "source: f, include: a.onnx", **files)
    models.save_external(models.mlp(8, 8), app.root / "f/b.onnx")
    assert {path.name for path in unpacked_sdist(app).glob("f/*")} == {"a.onnx", "labels.txt"}


def test_a_graph_in_the_sdist_never_loses_the_data_that_it_shares(app):
    source = models.save_external(models.mlp(20, 20), app.root / "f/a.onnx")
    listing(app, "source: f/a.onnx, wheel: my-app-m", **{"f/b.pb": source.read_bytes()})
    assert "f/b.pb reads its weights from f/weights.bin" in refusal(app, "sdist")


@pytest.mark.parametrize("link", [pytest.param(os.symlink, marks=needs.symlinks), os.link])
def test_a_link_to_a_file_that_leaves_the_sdist_becomes_a_copy(link, app):
    listing(app, "source: f, wheel: my-app-m", **{"f/a.onnx": LARGE, "f/card.md": b"card"})
    (app.root / "manual").mkdir()
    link(app.root / "f/card.md", app.root / "manual/card.md")
    assert (unpacked_sdist(app) / "manual/card.md").read_bytes() == b"card"


def test_the_work_for_a_kept_model_grows_in_step_with_its_files(tmp_path):
    calls = {}
    for count in (1, 100, 400):  # The first build also imports.
        app = App.bare(tmp_path / str(count))
        files = {f"{top}/{n}.txt": b"x" for top in ("my_app/words", "voices") for n in range(count)}
        files["my_app/m.onnx"] = SMALL
        listing(app, "source: my_app/m.onnx, keep-path: true, files: voices", **files)
        with cProfile.Profile() as profile:
            build(app.root)
        calls[count] = pstats.Stats(profile).total_calls
    assert calls[400] < 4 * calls[100]


@pytest.mark.parametrize("folder", ["f", "my_app/f"])
@pytest.mark.parametrize("keys", ["wheel: my-app-m", "include: '*.onnx'", ""])
def test_the_files_that_the_metadata_needs_stay(keys, folder, app):
    names = [f"{folder}/{name}" for name in ("TERMS", "about.md", "table.txt")]
    listing(
        app,
        f"source: {folder}, {keys}",
        **{f"{folder}/a.onnx": LARGE, **dict.fromkeys(names, b"x")},
    )
    app.edit("pyproject.toml", '"README.md"', f'"{names[1]}"\nlicense-files = ["{names[0]}"]')
    app.append("pyproject.toml", f'{WHEEL}shared-data]\n"{names[2]}" = "share/table.txt"\n')
    assert assert_sdist_builds_the_same(app).keys() >= {
        f"my_app-1.0.dist-info/licenses/{names[0]}",
        "my_app-1.0.data/data/share/table.txt",
    }


def test_so_do_the_files_of_the_version_and_of_a_licences_text(app):
    files = {"f/a.onnx": LARGE, "f/terms": b"Free.", "f/release": b"VERSION = '1.0'"}
    listing(app, "source: f, wheel: my-app-m", **files)
    app.edit("pyproject.toml", 'version = "1.0"', 'dynamic = ["version"]\nlicense.file = "f/terms"')
    app.append("pyproject.toml", '[tool.hatch.version]\npath = "f/release"\n')
    assert (
        b"License: Free." in assert_sdist_builds_the_same(app)["my_app-1.0.dist-info/METADATA"][0]
    )


@pytest.mark.parametrize("forced", ["f", "f/a.onnx"])
def test_an_sdist_that_could_not_build_a_wheel_is_refused(forced, app):
    listing(app, "source: f, wheel: my-app-m", **{"f/a.onnx": LARGE})
    app.append("pyproject.toml", f'{WHEEL}force-include]\n"{forced}" = "my_app/x"\n')
    assert "no wheel could be built from the sdist" in refusal(app, "sdist")


@pytest.mark.parametrize("link", [pytest.param(os.symlink, marks=needs.symlinks), os.link])
@pytest.mark.windows
def test_a_second_name_for_a_model_stays_or_fails_the_build(link, app, cli):
    models.save(SMALL, app.root / "my_app/v5.onnx")
    link(app.root / "my_app/v5.onnx", app.root / "my_app/latest.onnx")
    cli("init", app.root, "--requirement", "hatch-weights")
    assert (app.root / "models.yaml").read_text().count("keep-path") == 2
    assert {"my_app/v5.onnx", "my_app/latest.onnx"} <= members(build(app.root)[0]).keys()
    listing(app, "source: my_app/latest.onnx, keep-path: true")
    assert assert_sdist_builds_the_same(app)["my_app/v5.onnx"][0] == SMALL
    listing(app, "source: my_app/v5.onnx")
    assert assert_sdist_builds_the_same(app)["my_app/latest.onnx"][0] == SMALL
    listing(app, "source: my_app/v5.onnx", **{"my_app/v5.onnx": LARGE})
    assert "source: my_app/latest.onnx\n    keep-path: true" in failure(app)


@pytest.mark.parametrize("keys", ["source: .", "source: m.onnx, files: '**/*'"])
@pytest.mark.windows
def test_the_whole_project_as_a_model_takes_no_build_output_and_moves_nothing(keys, app):
    others = ("my_app/table.txt", "env/pyvenv.cfg", "env/lib/a.txt", "out/a-1-py3-none-any.whl")
    listing(app, keys, **{"m.onnx": LARGE, **dict.fromkeys(others, b"x")})
    first = build(app.root)[0].read_bytes()
    files = assert_sdist_builds_the_same(app)
    assert build(app.root)[0].read_bytes() == first
    assert "my_app/table.txt" in files
    assert not [name for name in files if "/m/env/" in name or name.endswith((".whl", ".gz"))]


@needs.symlinks
@pytest.mark.parametrize("keys", ["source: f", "source: f/a.onnx, files: 'f/**/*.txt'"])
def test_links_that_lead_in_circles_are_not_followed(keys, app):
    listing(app, keys, **{"f/a.onnx": SMALL, **{f"f/{n}/b.txt": b"x" for n in range(9)}})
    for name, target in {"latest": ".", "current": ".", "up": ".."}.items():
        (app.root / "f" / name).symlink_to(target)
    for first in range(9):
        for second in range(9):
            (app.root / f"f/{first}/to{second}").symlink_to(f"../{second}")
    shipped = [name for name in members(build(app.root)[0]) if name.endswith("b.txt")]
    assert "my_app/_weights/m/0/to1/b.txt" in shipped
    assert len(shipped) < 1000


def test_a_leftover_data_file_is_named_as_the_folders_own(app):
    listing(app, "source: f", **{"f/a.onnx": LARGE, "f/a.onnx.data": b"old"})
    said = refusal(app)
    assert "f/a.onnx.data would clash with the model's own 'a.onnx.data'" in said
    assert "`exclude`" in said
    listing(app, "source: f, exclude: a.onnx.data")
    assert members(build(app.root)[0])["my_app/_weights/m/a.onnx.data"] != b"old"

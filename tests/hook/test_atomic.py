import os
import stat

import pytest

from hatch_weights import WeightsError
from hatch_weights._archive.atomic import set_aside, staged, write_together
from tests.support import needs

pytestmark = pytest.mark.fast


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@needs.symlinks
def test_a_rewritten_file_keeps_its_mode_and_the_link_to_it(tmp_path):
    real, link = tmp_path / "real.toml", tmp_path / "link.toml"
    real.write_bytes(b"old")
    real.chmod(0o640)
    mode = stat.S_IMODE(real.stat().st_mode)
    link.symlink_to(real)
    write_together({link: b"new"}, {link: b"old"})
    assert link.is_symlink()
    assert contents(tmp_path) == {"real.toml": b"new", "link.toml": b"new"}
    assert stat.S_IMODE(real.stat().st_mode) == mode


@pytest.mark.parametrize("read_earlier", [b"what was read", None])
def test_a_file_that_changed_meanwhile_is_not_replaced(read_earlier, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    second.write_bytes(b"saved by an editor")
    with pytest.raises(WeightsError, match="second changed meanwhile"):
        write_together({first: b"new", second: b"new"}, {first: None, second: read_earlier})
    assert contents(tmp_path) == {"second": b"saved by an editor"}


@pytest.mark.windows
def test_files_that_were_replaced_come_back_when_a_later_one_cannot_be(tmp_path, monkeypatch):
    paths = [tmp_path / name for name in ("old", "absent", "stuck")]
    paths[0].write_bytes(b"old")
    replace = os.replace

    def refuse_the_last(source, target):
        if target.name == "stuck":
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", refuse_the_last)
    with pytest.raises(WeightsError, match="stuck cannot be written: Access is denied"):
        write_together(dict.fromkeys(paths, b"new"))
    assert contents(tmp_path) == {"old": b"old"}


@pytest.mark.windows
def test_a_staged_folder_replaces_only_an_empty_one(tmp_path):
    def write(content):
        with staged(tmp_path / "out") as folder:
            (folder / "out").mkdir()
            (folder / "out/file").write_bytes(content)

    (tmp_path / "out").mkdir()
    write(b"first")
    with pytest.raises(WeightsError, match="out cannot be written"):
        write(b"second")
    assert contents(tmp_path / "out") == {"file": b"first"}
    assert os.listdir(tmp_path) == ["out"]


@needs.modes
def test_a_new_file_gets_the_usual_mode(tmp_path):
    (tmp_path / "usual").touch()
    write_together({tmp_path / "new": b""})
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="it needs root")
def test_root_leaves_a_file_to_its_owner(tmp_path):
    (path := tmp_path / "models.yaml").touch()
    os.chown(path, 1234, 5678)
    write_together({path: b"new"})
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_a_folder_is_never_taken_for_earlier_output(tmp_path):
    (folder := tmp_path / "m.onnx.data").mkdir()
    (folder / "notes").write_bytes(b"mine")
    refusal = pytest.raises(WeightsError, match="is a folder")
    with refusal, staged(tmp_path / "m.onnx", lambda: [folder]) as work:
        (work / "m.onnx").touch()
    assert contents(folder) == {"notes": b"mine"}


def test_setting_aside_loses_no_artifact(tmp_path):
    for content in (b"first", b"second"):
        (tmp_path / "app.whl").write_bytes(content)
        line = set_aside(tmp_path / "app.whl")
        assert "app.whl is from an earlier build, and was moved to" in line
    assert all(name.startswith(".") for name in os.listdir(tmp_path))
    assert {path.read_bytes() for path in tmp_path.rglob("app.whl")} == {b"first", b"second"}

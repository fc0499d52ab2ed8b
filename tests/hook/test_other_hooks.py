import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import needs
from tests.support.apps import call, members, python, snapshot
from tests.support.zips import check_strictly

HOOK = """
import os, shutil, zipfile
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

class Hook(BuildHookInterface):
    def initialize(self, version, build_data):
        build_data["force_include"]["README.md"] = "my_app/made.txt"
        build_data["dependencies"].append("added")
        if self.target_name == "wheel":
            build_data["tag"] = "py3-none-linux_x86_64"

    def finalize(self, version, build_data, path):
        {finalize}
"""
RECOMPRESS = (
    "shutil.move(path, 'old'); old = zipfile.ZipFile('old'); new = zipfile.ZipFile(path, 'w', 8); "
    "[new.writestr(n, old.read(n)) for n in old.namelist()]; new.writestr('late', ''); new.close()"
)


def add_hook(app, finalize, *, first=True):
    app.write("hatch_build.py", HOOK.format(finalize=finalize))
    ours, theirs = "[tool.hatch.build.hooks.weights]\n", "[tool.hatch.build.hooks.custom]\n"
    app.edit("pyproject.toml", ours, theirs + ours if first else ours + theirs)


@pytest.mark.parametrize("first", [True, False])
def test_their_files_and_metadata_survive(first, app):
    add_hook(app, "pass", first=first)
    app.write("my_app/tool", "#!/bin/sh\n").chmod(0o755)
    ours = app.wheel()
    assert ours.name == "my_app-1.0-py3-none-linux_x86_64.whl"
    found = members(ours)
    assert found["my_app/made.txt"] == b"An app.\n"
    assert b"Requires-Dist: added" in found["my_app-1.0.dist-info/METADATA"]
    call(
        sys.executable,
        "-m",
        "installer",
        "--validate-record",
        "all",
        "--destdir",
        app.root / "to",
        ours,
    )
    assert os.access(next((app.root / "to").rglob("tool")), os.X_OK)


@pytest.mark.windows
def test_a_wheel_that_an_earlier_hook_rewrote_is_aligned_again(app):
    add_hook(app, RECOMPRESS)
    starts = check_strictly(app.wheel())
    assert "late" in starts
    assert starts["my_app/_weights/big/big.onnx.data"] % 4096 == 0
    assert len(os.listdir(app.root / "dist")) == 1


@pytest.mark.parametrize("event", ["raise RuntimeError", "os.kill(os.getpid(), 9)"])
def test_their_failure_leaves_no_artifact_without_weights(event, app):
    add_hook(app, event)
    app.build("-t", "wheel", ok=False)
    assert "my_app/_weights/big/big.onnx.data" in members(app.artifact("*"))


@pytest.mark.parametrize("target", ["wheel", "sdist"])
@pytest.mark.parametrize(
    "event",
    [
        pytest.param("os.kill(os.getpid(), 9)", marks=needs.nameless_files),
        "signal.raise_signal(signal.SIGINT)",
        pytest.param("full()", marks=needs.rlimits),
    ],
)
@pytest.mark.windows
def test_an_interrupted_build_leaves_nothing(event, target, app):
    code = f"""
        import os, signal, hatchling.build as backend
        from hatch_weights._progress import Progress
        def full():
            import resource
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        # A job that a shell started in the background ignores SIGINT.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        Progress.advance = lambda *_: {event}
        backend.build_{target}("dist")
    """
    output = python(code, cwd=app.root, ok=False).output
    assert os.listdir(app.root / "dist") == []
    assert event != "full()" or "cannot be written: File too large" in output


def test_hooks_only_checks_the_models_and_writes_nothing(app):
    before = snapshot(app.root)
    assert "big: 289.4 kB, externalized" in app.build("--hooks-only").output
    assert (snapshot(app.root), os.listdir(app.root / "dist")) == (before, [])


@pytest.mark.windows
def test_two_builds_at_once_both_succeed(app):
    add_hook(app, "import time; time.sleep(0.2)")
    (app.root / "dist").mkdir()  # Two Hatchlings that both make this folder can collide.
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda _: app.build("-t", "wheel", ok=None), range(6)))
    assert [done.output for done in outputs if "Traceback" in done.output] == []
    # Windows cannot replace a wheel that the other build has open, and says so.
    assert sys.platform == "win32" or not any(done.returncode for done in outputs)
    assert "my_app/_weights/big/big.onnx.data" in members(app.artifact("*"))


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows cannot replace an open file")
@pytest.mark.windows
def test_a_rebuild_while_the_old_wheel_is_open_says_so(app):
    with app.wheel().open("rb"):
        output = app.build("-t", "wheel", ok=False).output
    assert "close any program that has it open" in output
    assert "Traceback" not in output
    assert len(os.listdir(app.root / "dist")) == 1

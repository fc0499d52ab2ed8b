"""`hatch-weights measure -- COMMAND`."""

import contextlib
import subprocess
import sys
import sysconfig
import textwrap
import venv

import psutil
import pytest

from hatch_weights._measure.processes import MemorySampler
from tests.support import models, needs

OPEN = "import onnxruntime; session = onnxruntime.InferenceSession('m.onnx')\n"


def measure(cli, code, *flags, python=sys.executable, **more):
    return cli("measure", *flags, "--", python, "-c", textwrap.dedent(code), **more)


@pytest.fixture
def small_model(tmp_path):
    models.save(models.mlp(8, 8), tmp_path / "m.onnx")


@pytest.mark.windows
@pytest.mark.prepares
def test_an_unchanged_app_is_measured_in_each_mode_with_its_children(cli, tmp_path, cache):
    models.save(models.mlp(2500, 2500, 2500), tmp_path / "m.onnx")
    (tmp_path / "child.py").write_text(f"{OPEN}import os, time; time.sleep(0.6); os._exit(0)")
    code = "import subprocess, sys; print('{'); subprocess.run([sys.executable, 'child.py'])"
    found = measure(cli, code, "--json")
    source, shared, low = found.rows
    assert [row["mode"] for row in found.rows] == ["source", "shared", "low"]
    assert all(row["peak"] >= row["private"] > 0 and row["seconds"] > 0.6 for row in found.rows)
    assert [each["mode"] for row in (shared, low) for each in row["sessions"]] == ["prepared"] * 2
    assert found.cache_size > 40e6
    assert not cache.exists()
    if sys.platform == "linux":
        assert max(shared["private"], low["private"]) < source["private"] - 40e6
        assert found.first_start["peak"] > low["peak"]


@pytest.mark.skipif(sys.platform == "win32", reason="a venv has another layout on Windows")
def test_it_may_be_another_venvs_python_with_a_sitecustomize_of_its_own(cli, tmp_path, small_model):
    venv.create(tmp_path / "other", symlinks=True)
    site = sysconfig.get_path("purelib", vars={"base": str(tmp_path / "other")})
    with open(f"{site}/sitecustomize.py", "w") as file:  # The only way to onnxruntime there.
        file.write(f"import sys; sys.path.append({sysconfig.get_path('purelib')!r}); OWN = 1")
    code = f"""
        import importlib.util, sitecustomize, sys
        assert sitecustomize.OWN and "onnxruntime" not in sys.modules
        assert not importlib.util.find_spec("hatch_weights")
        {OPEN}
        from_bytes = onnxruntime.InferenceSession(open("m.onnx", "rb").read())
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", site)  # Debian's own sitecustomize would come before the venv's.
        output = measure(cli, code, python=tmp_path / "other/bin/python")
    starts = (
        "as it is ",
        "share() ",
        'share(memory="low") ',
        "First start:",
        "Cache:",
        "Not shared:   a model given as bytes:",
    )
    assert all(f"\n{start}" in output for start in starts)


@pytest.mark.windows
def test_a_command_that_cannot_be_measured_is_reported_as_that(cli, small_model):
    output = measure(cli, "import sys; print('No such voice'); sys.exit(3)", status=1)
    assert "failed with status 3 when run as it is" in output
    assert output.endswith("Its output ends with:\nNo such voice\n")
    assert "made no onnxruntime session, so" in measure(cli, "import onnxruntime", status=1)
    assert "without -I" in cli("measure", "--", sys.executable, "-I", "-c", OPEN, status=1)
    assert "no-such-program cannot be started" in cli("measure", "--", "no-such-program", status=1)
    only_once = f"{OPEN}open('made', 'x')"
    assert "when run with share(" in measure(cli, only_once, "--json", status=1).error


@pytest.mark.windows
def test_a_command_that_hangs_is_stopped_with_its_children(cli, tmp_path, monkeypatch):
    code = """
        import pathlib, subprocess, sys
        sleep = [sys.executable, "-c", "import time; time.sleep(99)"]
        child = subprocess.Popen(sleep, start_new_session=True)
        pathlib.Path("child").write_text(str(child.pid))
        child.wait()
    """
    monkeypatch.setenv("HATCH_WEIGHTS_RUN_TIMEOUT", "3")
    assert "did not end within 3 s" in measure(cli, code, status=1)
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((tmp_path / "child").read_text()))
        assert not psutil.wait_procs([child], timeout=1)[1] or child.status() == "zombie"


@needs.signals
def test_a_command_that_is_killed_is_reported_as_that(cli):
    assert "killed by signal 9" in measure(cli, "import os; os.kill(os.getpid(), 9)", status=1)


@needs.proc
@pytest.mark.parametrize(
    ("start_children", "wanted"),
    [
        ("[os.fork() or time.sleep(0.5) or os._exit(0) for _ in range(3)]; os.wait()", 100e6),
        ("[subprocess.run(['true']) for _ in range(200)]", 100e6),
        ("subprocess.run([sys.executable, '-c', TAKE + 'time.sleep(0.5)'])", 200e6),
    ],
    ids=["fork", "vfork", "spawn"],
)
def test_memory_that_processes_share_counts_once(start_children, wanted):
    take = "import os, subprocess, sys, time; taken = b'x' * 100_000_000\n"
    code = f"TAKE = {take!r}\n{take}{start_children}"
    process = subprocess.Popen([sys.executable, "-c", code])
    with MemorySampler(process.pid) as memory:
        assert process.wait() == 0
    assert wanted < memory.peak < wanted + 45e6

import json
import os
from types import SimpleNamespace

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import hypothesis
import pytest

pytest.register_assert_rewrite("tests.support")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_report_header():
    import onnxruntime

    return f"onnxruntime {onnxruntime.__version__}"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HATCH_WEIGHTS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("SOURCE_DATE_EPOCH", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def app(tmp_path):
    """A project with one externalized model, `big`, and one inline model, `small`."""
    from tests.support.apps import App

    return App.standard(tmp_path / "project")


@pytest.fixture
def server(monkeypatch):
    from tests.support.server import Server

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with Server() as running:
        yield running


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Run the `hatch-weights` command in this process."""
    from hatch_weights._cli import main

    def run(*arguments, cwd=tmp_path, status=0):
        monkeypatch.chdir(cwd)
        capsys.readouterr()
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        assert code == status, out + err
        return SimpleNamespace(**json.loads(out)) if "--json" in arguments else out + err

    return run

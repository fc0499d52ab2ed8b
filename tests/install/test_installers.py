import sys

import pytest

from tests.support.apps import call, snapshot


@pytest.fixture(params=["store", "deflate"])
def wheel(request, app):
    app.policy(f"compression: {request.param}")
    return app.wheel()


def test_pip_into_read_only_site_packages(wheel, venv):
    venv.pip("--no-index", "--no-deps", wheel)
    (package,) = venv.root.glob("lib/*/site-packages/my_app")
    for path in (package, *package.rglob("*")):
        path.chmod(0o555)
    before = snapshot(package)
    venv.assert_models_load()
    assert snapshot(package) == before
    for path in (package, *package.rglob("*")):
        path.chmod(0o755)


def test_uv_streaming_over_http(wheel, venv, server):
    server.files[f"/{wheel.name}"] = wheel.read_bytes()
    venv.uv("--no-cache", "--no-index", f"{server.url}/{wheel.name}")
    venv.assert_models_load()


def test_installer_validates_the_record(wheel, venv):
    call(
        sys.executable, "-m", "installer", "--validate-record", "all", "--prefix", venv.root, wheel
    )
    venv.assert_models_load()

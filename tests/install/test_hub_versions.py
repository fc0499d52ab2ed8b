"""Downloads work on the oldest huggingface_hub that the hook accepts."""

import sys

from hatch_weights._sources.hub import REQUIREMENT
from tests.support.apps import REPOSITORY, SCRIPTS, call


def test_the_hub_tests_pass_on_the_oldest_huggingface_hub(tmp_path):
    oldest = tmp_path / "oldest"
    install = SCRIPTS / "uv", "pip", "install", "--python", sys.executable, "--target", oldest
    call(*install, REQUIREMENT.replace(">=", "=="))
    tests = "tests/sources/test_hub.py", "-k", "429 or (first_download and True)"
    call(
        *(sys.executable, "-m", "pytest", "--basetemp", tmp_path / "run", *tests),
        cwd=REPOSITORY,
        env={"PYTHONPATH": oldest, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1},
    )

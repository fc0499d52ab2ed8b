"""The lists in requirements/ match pyproject.toml. If not, run `make requirements`."""

import pytest
import tomlkit
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import pins
from tests.support.apps import REPOSITORY

pytestmark = pytest.mark.fast
GROUPS = {
    "dev": ["dev", "isolated", "bench"],
    "emulated": ["emulated"],
    "libraries": ["libraries", "torch", "bench"],
}


@pytest.mark.parametrize("name", GROUPS)
def test_each_dependency_has_an_exact_version_and_no_address(name):
    settings = tomlkit.parse((REPOSITORY / "pyproject.toml").read_text("utf-8")).unwrap()
    wanted = settings["project"]["dependencies"]
    wanted += [line for group in GROUPS[name] for line in settings["dependency-groups"][group]]
    versions = {}
    for pin in pins.read(name):
        (exact,) = pin.specifier
        assert (exact.operator, pin.url) == ("==", None)
        versions.setdefault(pin.name, []).append(exact.version)
    for each in map(Requirement, wanted):
        assert any(each.specifier.filter(versions.get(canonicalize_name(each.name), []))), each

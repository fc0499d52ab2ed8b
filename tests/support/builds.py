"""Hatchling's builds in the test's own process, for tests that need many and no install."""

import contextlib
import io
import os
import tarfile
import zipfile
from unittest import mock

from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

from tests.support.apps import built


class Refusal(Exception):
    """A build that the hook has stopped. Its text is what the build printed."""


def build(root, target="wheel", *, hooks=True, folder="dist"):
    """Returns the artifact and what was printed. A Refusal must leave no new file behind."""
    builder = {"wheel": WheelBuilder, "sdist": SdistBuilder}[target](str(root))
    before, printed = built(root / folder), io.StringIO()
    with (
        mock.patch.dict(os.environ, {} if hooks else {"HATCH_BUILD_NO_HOOKS": "1"}),
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
    ):
        try:
            (artifact,) = builder.build(directory=str(root / folder), versions=["standard"])
        except SystemExit:
            assert built(root / folder) <= before
            raise Refusal(printed.getvalue()) from None
    return root / artifact, printed.getvalue()


def wheel_from_sdist(root, folder):
    """Build the sdist, unpack it in a folder, and build the wheel there."""
    with tarfile.open(build(root, "sdist")[0]) as sdist:
        sdist.extractall(folder, filter="data")
    (unpacked,) = folder.iterdir()
    return build(unpacked)[0]


def files_of(wheel):
    """The bytes and the mode of each member."""
    with zipfile.ZipFile(wheel) as archive:
        return {i.filename: (archive.read(i), i.external_attr >> 16) for i in archive.infolist()}

"""Marks for tests that need something which Windows or Wine lacks."""

import os
import sys
import tempfile
from pathlib import Path

import pytest


def _can_link():
    with tempfile.TemporaryDirectory() as folder:
        try:
            Path(folder, "link").symlink_to("target")
        except OSError:
            return False
        return True


def _posix(lack):
    return pytest.mark.skipif(sys.platform == "win32", reason=f"Windows has no {lack}")


HAS_SYMLINKS = _can_link()
symlinks = pytest.mark.skipif(not HAS_SYMLINKS, reason="symbolic links cannot be made here")
fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")
rlimits = _posix("resource limits")
modes = _posix("permission bits")
signals = _posix("signals")
pipes = _posix("named pipes in the file system")
terminals = _posix("pseudo-terminals")
proc = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /proc")
nameless_files = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has O_TMPFILE")

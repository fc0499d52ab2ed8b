"""Makes `<package>._weights` importable in an editable install.

hatch-weights copies this file beside the loader's folder. It runs at every start of Python, so it
imports nothing more until that module is asked for.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


class WeightsFinder:
    """An import hook that finds the app's `_weights` in the editable install's own folder."""

    def __init__(self, package: str) -> None:
        self._module = f"{package}._weights"

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        code = os.path.join(__file__.removesuffix("_finder.py"), "__init__.py")
        if name != self._module or not os.path.exists(code):  # The app may have been uninstalled.
            return None
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, code)


def install(package: str) -> None:
    """Add the import hook, once. The install's .pth file calls this."""
    if not any(isinstance(finder, WeightsFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, WeightsFinder(package))

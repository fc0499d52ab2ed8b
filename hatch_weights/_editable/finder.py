"""Makes `<package>._weights` importable in an editable install.

hatch-weights copies this file beside the loader's folder. It runs at every start of Python, so it
imports nothing more until that module is asked for.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


class WeightsFinder:
    """An import hook that finds the app's `_weights` in the editable install's own folder."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.rpartition(".")
        if module != "_weights":
            return None
        import importlib.util
        import json
        from pathlib import Path

        folder = Path(__file__.removesuffix("_finder.py"))
        try:
            record = json.loads((folder / "_editable/install.json").read_bytes())
        except FileNotFoundError:  # The app was uninstalled while this process ran.
            return None
        if record["package"] != package:
            return None
        return importlib.util.spec_from_file_location(name, folder / "__init__.py")


def install() -> None:
    """Add the import hook, once. The install's .pth file calls this."""
    if not any(isinstance(finder, WeightsFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, WeightsFinder())

"""Ship ONNX models page-aligned, with an mmap loader.

The names in `__all__` are the whole Python interface. Every module is private.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Report", "WeightsError", "externalize", "open_model", "share", "status", "write_model"]

if TYPE_CHECKING:
    from ._convert.conversion import Report
    from ._convert.externalize import externalize
    from ._convert.generate import write_model
    from .runtime._model import open_model
    from .runtime._process import status
    from .runtime._share import share
    from .runtime._shared.errors import WeightsError
else:
    _HOMES = {
        "externalize": "._convert.externalize",
        "write_model": "._convert.generate",
        "Report": "._convert.conversion",
        "open_model": ".runtime._model",
        "share": ".runtime._share",
        "status": ".runtime._process",
        "WeightsError": ".runtime._shared.errors",
    }

    # Hatch imports every installed plugin in every build, so nothing loads until it is used.
    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name], __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

"""The ONNX models that ship with this package, mapped into memory on demand.

    from my_app._weights import load

    session = load("voice").session()

hatch-weights copies this loader into the wheel. It imports only the standard library until an
array or a session is asked for. The names in `__all__` are its whole interface.
"""

from __future__ import annotations

from ._model import Model, load, names
from ._shared.errors import WeightsError

__all__ = ["Model", "WeightsError", "load", "names"]

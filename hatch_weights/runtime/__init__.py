"""The ONNX models that ship with this package, mapped into memory on demand.

    from my_app._weights import load

    session = load("voice").session()

hatch-weights copies this loader into the wheel. It imports only the standard library until an
array or a session is asked for. The names in `__all__` are its whole interface.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._shared.errors import WeightsError

if TYPE_CHECKING or __name__ != "hatch_weights.runtime":
    from ._model import Model, load, names
else:
    # A build passes through here on its way to `_shared`, and must not pay for the other layers.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(name)
        from . import _model

        return getattr(_model, name)


__all__ = ["Model", "WeightsError", "load", "names"]

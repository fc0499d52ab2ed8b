"""The ONNX models that ship with this package, mapped into memory on demand.

    from my_app._weights import load, share

    session = load("voice").session()
    share()  # From here on, the sessions that libraries make share their weights too.

hatch-weights copies this loader into the wheel. It imports only the standard library until an
array or a session is asked for. The names in `__all__` are its whole interface.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._shared.errors import WeightsError

if TYPE_CHECKING or __name__ != "hatch_weights.runtime":
    from ._model import Model, load, names, open_model
    from ._process import status
    from ._share import share
else:
    # A build passes through here on its way to `_shared`, and must not pay for the other layers.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(name)
        from . import _model
        from . import _process as process
        from . import _share as share

        return getattr({"share": share, "status": process}.get(name, _model), name)


__all__ = ["Model", "WeightsError", "load", "names", "open_model", "share", "status"]

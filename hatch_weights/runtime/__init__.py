"""The ONNX models that ship with this package, mapped into memory on demand.

    from my_app._weights import load, share

    session = load("voice").session()
    share()  # From here on, the sessions that libraries make share their weights too.

hatch-weights copies this loader into the wheel. It imports only the standard library until an
array or a session is asked for. The names in `__all__` are its whole interface.
"""

from ._shared.errors import WeightsError

# In hatch-weights itself, a build passes through here on its way to `_shared`, and must not pay
# for the rest. There, scripts import these functions from `hatch_weights`.
if __name__ != "hatch_weights.runtime":
    from ._model import Model, load, names, open_model
    from ._process import status
    from ._share import share

__all__ = ["Model", "WeightsError", "load", "names", "open_model", "share", "status"]

"""`share()`: a wrapper around `InferenceSession.__init__` that has the loader open each model."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any, Literal

from ._child import PREPARING_VARIABLE
from ._low_memory import unmap_large_blocks_when_freed
from ._process import import_onnxruntime, is_memory_low_everywhere, require_choice, state_of
from ._session import LibraryCall, Request, open_session


def share(*, memory: Literal["default", "low"] = "default") -> Sharing:
    """From now on, every `onnxruntime.InferenceSession(path)` in this process shares its weights.

    Whatever cannot be shared opens as it would have, and `status()` says why. Used in a `with`
    statement, this covers only the sessions that are made during the block.

    Args:
        memory: With `low`, every such session also gives its activations back after each run.
    """
    require_choice("memory", memory, "default", "low")
    ort = import_onnxruntime()
    sharing, state = Sharing(ort, memory), state_of(ort)
    if not os.environ.get(PREPARING_VARIABLE):  # A sitecustomize module runs in the child too.
        state.shares.append(sharing)
        if state.wrapper is None:
            state.wrapper = _wrap(ort, ort.InferenceSession.__init__)
            ort.InferenceSession.__init__ = state.wrapper
        if memory == "low":
            unmap_large_blocks_when_freed()
    return sharing


class Sharing:
    """One call of `share`, which the end of a `with` block undoes."""

    def __init__(self, ort: ModuleType, memory: str) -> None:
        self._ort = ort
        self.memory = memory

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        state, session_class = state_of(self._ort), self._ort.InferenceSession
        if self in state.shares:
            state.shares.remove(self)
        # If other code has wrapped the wrapper since, it has to stay, and passes every call on.
        if not state.shares and session_class.__init__ is state.wrapper:
            session_class.__init__, state.wrapper = state.wrapper.__wrapped__, None


def _wrap(ort: ModuleType, stock: Callable[..., None]) -> Callable[..., None]:
    state = state_of(ort)

    @wraps(stock)
    def wrapper(session: Any, *arguments: Any, **named: Any) -> None:
        is_shared = state.shares and not state.is_loader_at_work.get()
        if not is_shared or not (arguments or "path_or_bytes" in named):
            return stock(session, *arguments, **named)
        return open_shared(session, *arguments, **named)

    def open_shared(
        session: Any,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **more: Any,
    ) -> None:
        def construct(model: Any, options: Any) -> Any:
            stock(session, model, options, providers, provider_options, **more)
            return session

        call = LibraryCall(path_or_bytes, more)
        request = Request(ort, call, "auto", sess_options, is_memory_low_everywhere(ort))
        open_session(request, construct, providers, provider_options)

    return wrapper

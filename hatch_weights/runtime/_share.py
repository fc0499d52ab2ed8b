"""`share()`: a wrapper around `InferenceSession.__init__` that has the loader open each model."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import wraps
from types import ModuleType, SimpleNamespace
from typing import Any, Literal

from ._child import PREPARING_VARIABLE
from ._process import import_onnxruntime, is_memory_low_everywhere, require_choice, state_of
from ._session import LibraryCall, Request, open_session
from ._shared.memory import reuse_freed_blocks


def share(*, memory: Literal["default", "low"] = "default") -> AbstractContextManager[object]:
    """From now on, every `onnxruntime.InferenceSession(path)` in this process shares its weights.

    Whatever cannot be shared opens as it would have, and `status()` says why. Used in a `with`
    statement, this covers only the sessions that are made during the block.

    Args:
        memory: With `low`, every such session also gives its activations back after each run.
    """
    require_choice("memory", memory, "default", "low")
    ort = import_onnxruntime()
    state, block = state_of(ort), ExitStack()
    if not os.environ.get(PREPARING_VARIABLE):  # A sitecustomize module runs in the child too.
        state.shares.append(sharing := SimpleNamespace(memory=memory))
        block.callback(_stop, ort, sharing)
        if state.wrapper is None:
            state.wrapper = _wrap(ort, ort.InferenceSession.__init__)
            ort.InferenceSession.__init__ = state.wrapper
        if memory == "low":  # glibc otherwise learns to keep freed blocks of up to 32 MiB.
            reuse_freed_blocks(1 << 20)
    return block


def _stop(ort: ModuleType, sharing: SimpleNamespace) -> None:
    state = state_of(ort)
    state.shares.remove(sharing)
    # If other code has wrapped the wrapper since, it has to stay, and passes every call on.
    if not state.shares and ort.InferenceSession.__init__ is state.wrapper:
        ort.InferenceSession.__init__, state.wrapper = state.wrapper.__wrapped__, None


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

        call, is_low = LibraryCall(path_or_bytes, more), is_memory_low_everywhere(ort)
        request = Request(ort, call, "auto", sess_options, providers, provider_options, is_low)
        open_session(request, construct)

    return wrapper

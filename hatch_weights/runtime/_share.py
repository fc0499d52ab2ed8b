"""`share()`: a wrapper around `InferenceSession.__init__` that opens every model as prepared."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import wraps
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

from ._entry import PREPARED
from ._low_memory import LOW_MEMORY_OPTIONS, give_back_after_runs, unmap_large_blocks_when_freed
from ._options import Constructor, borrowed
from ._prepare.runner import PREPARING_VARIABLE
from ._prepared import TOO_SMALL, WORTH_PREPARING
from ._process import (
    SessionStatus,
    import_onnxruntime,
    is_memory_low_everywhere,
    loader_at_work,
    register,
    reopen_through,
    require_choice,
    state_of,
)
from ._providers import NOT_ON_CPU, runs_on_cpu
from ._session import SessionRequest
from ._shared import cache
from ._shared.errors import CacheUnavailableError
from ._shared.log import warn_once
from ._unlisted import UnlistedModel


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

        request = _SharedRequest(
            ort, path_or_bytes, sess_options, more, is_memory_low_everywhere(ort)
        )
        request.open(construct, providers)

    return wrapper


class _SharedRequest(NamedTuple):
    """The arguments that a library gave to InferenceSession."""

    ort: ModuleType
    source: Any
    given: Any
    keywords: dict[str, Any]
    is_memory_low: bool

    def open(self, construct: Constructor, providers: Any) -> None:
        is_path = isinstance(self.source, str | os.PathLike)
        path = Path(os.fsdecode(self.source)).absolute() if is_path else None
        is_worth_a_warning = False
        try:
            with loader_at_work(self.ort):
                session, row = self._open_prepared(path, construct, providers)
        except Exception as error:  # If the model or an argument is wrong, onnxruntime will say so.
            session, row = None, SessionStatus(path, "plain", str(error), 0)
            is_worth_a_warning = isinstance(error, CacheUnavailableError)
        if session is None:
            session = self._open_as_stock(construct)
            if is_worth_a_warning:
                warn_once(f"{path} keeps its weights private. {row.reason}", topic=str(path))
        register(self.ort, session, row)
        if self.is_memory_low:
            give_back_after_runs(self.ort, session)

    def _open_prepared(
        self, path: Path | None, construct: Constructor, providers: Any
    ) -> tuple[Any, SessionStatus]:
        """Raises, with the reason for `status()`, if the model has to open as stock."""
        if path is None or path.is_dir():
            raise ValueError("The model was not given as the path of a file.")
        reads_config = os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1"
        keywords = (value for key, value in self.keywords.items() if key != "enable_fallback")
        if reads_config or any(keywords):
            raise ValueError("It was opened with settings that a prepared model cannot honour.")
        if not runs_on_cpu(self.ort, providers):
            raise ValueError(NOT_ON_CPU)
        model = UnlistedModel(path)
        if any(p.name == PREPARED and cache.is_entry(e) for e, p in pairwise(path.parents)):
            # It comes from `folder()`, and shares its weights as it is.
            return None, SessionStatus(path, "prepared", None, model.weight_bytes)
        if model.weight_bytes < WORTH_PREPARING:
            raise ValueError(TOO_SMALL)
        request = SessionRequest(self.ort, model, model.graphs[0], self.given, self.is_memory_low)
        options = request.options()
        if options.has_data_folder:
            raise ValueError("Its SessionOptions name another folder for the data files.")
        session, row, _ = request.open_prepared(options, construct)
        # Libraries find their other files by the path, and hand the options to further sessions.
        reopen_through(session, os.fspath(self.source), self.open)
        session._sess_options = self.given if options.custom_operators else options.copy()
        session._sess_options_initial = self.given
        return session, row

    def _open_as_stock(self, construct: Constructor) -> Any:
        are_options_valid = self.given is None or isinstance(self.given, self.ort.SessionOptions)
        if not (self.is_memory_low and are_options_valid):
            return construct(self.source, self.given)
        with borrowed(options := self.given or self.ort.SessionOptions(), {}, LOW_MEMORY_OPTIONS):
            return construct(self.source, options)

"""What every copy of the loader in a process has in common: live sessions, and calls of `share`.

Several packages may each ship a loader, of different releases. So this state lives on the
onnxruntime module, and has only types of the standard library. Its layout must stay as it is.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, cast

from ._shared.errors import WeightsError, missing_dependency
from ._shared.fork import forks_delayed
from ._shared.memory import release_free_memory

_STATE = "_hatch_weights"


class SessionStatus(NamedTuple):
    """How one live session was opened."""

    path: Path | None  # Of its graph. None if the model was given as bytes.
    mode: str  # "prepared", "mapped" or "plain".
    reason: str | None  # Why it is not prepared.
    shared_bytes: int  # The weights that it maps from files, which all processes share.


class UnknownChoiceError(WeightsError, ValueError):
    """An argument is not one of the few values that it can have."""


def require_choice(argument: str, value: str, *choices: str) -> None:
    """Raise an error that lists the choices, unless `value` is one of them."""
    if value not in choices:
        raise UnknownChoiceError(
            f"There is no {argument} {value!r}. Use one of {', '.join(choices)}."
        )


def import_onnxruntime() -> ModuleType:
    """Import onnxruntime, or raise an error that says how to install it."""
    try:
        with forks_delayed():
            import onnxruntime  # type: ignore[import-untyped, unused-ignore]

            return cast(ModuleType, onnxruntime)
    except ImportError as error:
        raise missing_dependency("onnxruntime", "A session or a prepared folder", error) from None


def state_of(ort: ModuleType) -> SimpleNamespace:
    """The state that all the loaders in this process have in common."""
    new = SimpleNamespace(
        sessions=weakref.WeakValueDictionary(),  # By id. Each has a `_weights_status`.
        shares=[],  # One object for each call of `share` that is in force, with its `memory`.
        wrapper=None,  # What `share` has put in place of InferenceSession.__init__.
        is_loader_at_work=ContextVar("is_loader_at_work", default=False),
    )
    state: SimpleNamespace = vars(ort).setdefault(_STATE, new)
    return state


@contextmanager
def loader_at_work(ort: ModuleType) -> Iterator[None]:
    """Keep `share` away from the sessions that the loader itself makes in this block."""
    flag = state_of(ort).is_loader_at_work
    token = flag.set(True)
    try:
        with forks_delayed():
            yield
    finally:
        flag.reset(token)
        release_free_memory()  # What onnxruntime used while it loaded.


def is_memory_low_everywhere(ort: ModuleType) -> bool:
    """Whether a call of `share(memory="low")` is in force."""
    return any(sharing.memory == "low" for sharing in state_of(ort).shares)


def status() -> list[SessionStatus]:
    """One record for each live session that the loader made, or that `share` saw."""
    ort = sys.modules.get("onnxruntime")
    sessions = (reference() for reference in state_of(ort).sessions.valuerefs()) if ort else ()
    return [SessionStatus(*each._weights_status[:4]) for each in sessions if each is not None]


def register(ort: ModuleType, session: Any, *row: object) -> None:
    """Have `status` list this session for as long as it lives. `row` is as in SessionStatus."""
    session._weights_status = row
    state_of(ort).sessions[id(session)] = session

"""Keep a fork from landing in the middle of the loader's work in another thread.

A forked child has only the thread that forked. Whatever another thread held at that moment, such
as the lock of a module being imported or a mutex inside onnxruntime, stays held there for good.
So a fork waits until the other threads have left the loader, or are themselves only waiting.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

_LONGEST_DELAY = 60  # Seconds. After that a fork goes ahead, since the app must not hang either.

_changed = threading.Condition()
_working: set[int] = set()  # The threads that a fork has to wait for.
_forking: set[int] = set()


def forks_delayed() -> AbstractContextManager[None]:
    """Make a fork in another thread wait for the end of this block."""
    return _working_while(True)


def forks_allowed() -> AbstractContextManager[None]:
    """Lift `forks_delayed` during a long wait, which must import nothing and take no mutex."""
    return _working_while(False)


@contextmanager
def _working_while(is_working: bool) -> Iterator[None]:
    before = threading.get_ident() in _working
    _set_working(is_working)
    try:
        yield
    finally:
        _set_working(before)


def _set_working(is_working: bool) -> None:
    thread = threading.get_ident()
    with _changed:
        if not is_working:
            _working.discard(thread)
            _changed.notify_all()
        elif thread not in _working:
            _changed.wait_for(lambda: _forking <= {thread})  # Or busy threads could starve a fork.
            _working.add(thread)


def _before_fork() -> None:
    with _changed:
        _forking.add(threading.get_ident())
        _changed.wait_for(lambda: _working <= _forking, _LONGEST_DELAY)


def _after_fork_in_parent() -> None:
    with _changed:
        _forking.discard(threading.get_ident())
        _changed.notify_all()


def _after_fork_in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _working.clear()
    _forking.clear()


if sys.platform != "win32":
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )

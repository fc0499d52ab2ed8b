"""`memory="low"`: keep a session's activations small, and give them back after each run.

A session keeps its class, so that subclasses and pickling work as before. Instead, the methods of
InferenceSession that run a model are wrapped, and pass every other session straight through.
"""

from __future__ import annotations

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any, ClassVar

from ._options import accelerators
from ._shared.memory import private_memory, release_free_memory

_MOST_COPIED = 16 << 20
_LEAST_WORTH_TRIMMING = 1 << 20
_BYTES_WORTH_A_SECOND = 10**9  # About as much as a run can take from the system in that time.

_arenas: dict[int, _Arena] = {}  # By the id of their session, which need not be hashable.


def give_back_after_runs(ort: ModuleType, session: Any) -> None:
    """To be called each time the session is opened. A subclass may not be fully set up by then."""
    _wrap_methods(ort.InferenceSession)
    if id(session) not in _arenas:
        weakref.finalize(session, _arenas.pop, id(session), None).atexit = False
    _arenas[id(session)] = _Arena(ort, session)


class _Heap:
    """Decides when to have glibc return free memory to the system.

    That visits every hole in the app's heap. So it waits until the process has grown by enough to
    be worth the time that it last took, which a run of a tiny model never brings about.
    """

    def __init__(self) -> None:
        self._lowest = 0  # The least private memory seen since the last trim.
        self._worth_trimming = _LEAST_WORTH_TRIMMING

    def has_grown(self) -> bool:
        held = private_memory(os.getpid())
        self._lowest = min(self._lowest, held)
        return not held or held >= self._lowest + self._worth_trimming

    def trim(self) -> None:
        started = time.thread_time()
        release_free_memory()
        worth = int((time.thread_time() - started) * _BYTES_WORTH_A_SECOND)
        self._worth_trimming = max(worth, _LEAST_WORTH_TRIMMING)
        self._lowest = private_memory(os.getpid())


_heap = _Heap()


class _Arena:
    """The memory in which one session keeps its activations and its outputs."""

    _latest: ClassVar[_Arena | None] = None  # Of the session that ran last.

    def __init__(self, ort: ModuleType, session: Any) -> None:
        self._session = weakref.ref(session)
        self._process = 0  # The one that has run the session. In a fork, it may lack its threads.
        self.was_run_large = False
        self._is_on_cpu = not accelerators(session._sess.get_providers())
        self._outputs = [output.name for output in session._sess.outputs_meta[:1]]
        self._cancelled = ort.RunOptions()
        self._cancelled.terminate, self._cancelled.log_severity_level = True, 4
        self._cancelled.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        if self._is_on_cpu:
            _start_small(ort, session)

    def before_run(self) -> None:
        previous, _Arena._latest = _Arena._latest, self
        if previous and previous is not self:  # The app may have dropped its outputs since.
            previous.after_outputs()

    def after_run(self) -> None:
        self._process = os.getpid()
        self._shrink()
        self.was_run_large = _heap.has_grown()
        if self.was_run_large:
            _heap.trim()

    def after_outputs(self) -> None:
        """Give back what the outputs of earlier runs held."""
        if self._process == os.getpid() and not sys.is_finalizing():
            self._shrink()
            if self.was_run_large:
                _heap.trim()

    def detach(self, outputs: list[Any]) -> list[Any]:
        """An output keeps a whole region of the arena from being freed, so copy the small ones."""
        import numpy

        is_large = sum(getattr(output, "nbytes", 0) for output in outputs) > _MOST_COPIED

        def detached(array: Any) -> Any:
            return numpy.asarray(_LargeOutput(array, self)) if is_large else array.copy()

        return [each if getattr(each, "base", None) is None else detached(each) for each in outputs]

    def _shrink(self) -> None:
        """onnxruntime shrinks its arena only at the end of a run whose options ask for that.

        The caller's run options cannot be copied and are not ours to change. So the request goes
        into a run of its own, which is cancelled before its first node.
        """
        if self._is_on_cpu and (session := self._session()) is not None:
            with suppress(Exception):  # A cancelled run always ends in an error.
                session._sess.run(self._outputs, {}, self._cancelled)


class _LargeOutput:
    """Owns an array that stays in the arena, and gives memory back once the array is gone."""

    def __init__(self, array: Any, arena: _Arena) -> None:
        self.__array_interface__ = array.__array_interface__
        self._array, self._arena = array, arena

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        del self._array
        if not is_finalizing():
            self._arena.was_run_large = True
            self._arena.after_outputs()


def _start_small(ort: ModuleType, session: Any) -> None:
    """The arena never frees its first region, which is as large as its first allocation.

    So that has to be a tiny one. Binding an input from a device that the session lacks allocates
    room for a copy in the arena, and then fails before it reads anything.
    """
    import numpy

    value = numpy.zeros(1, numpy.float32)
    for each in session._sess.inputs_meta:
        with suppress(Exception):
            binding = ort.IOBinding(session)
            binding.bind_input(each.name, "cann", 0, value.dtype, value.shape, value.ctypes.data)


@cache
def _wrap_methods(session_class: type) -> None:
    def wrap(name: str, low_memory: Callable[..., object]) -> None:
        stock = getattr(session_class, name)

        @wraps(stock)
        def method(session: object, *arguments: object, **named: object) -> object:
            if arena := _arenas.get(id(session)):
                return low_memory(arena, partial(stock, session), *arguments, **named)
            return stock(session, *arguments, **named)

        setattr(session_class, name, method)

    for name in ("run", "run_with_iobinding", "run_with_ort_values", "run_with_ortvaluevector"):
        wrap(name, _run)
    wrap("run_async", _run_async)
    wrap("io_binding", _io_binding)


def _run(arena: _Arena, stock: Callable[..., Any], *arguments: object, **named: object) -> object:
    arena.before_run()
    try:
        outputs = stock(*arguments, **named)
        if isinstance(outputs, list):
            outputs = arena.detach(outputs)
        return outputs
    finally:
        arena.after_run()


def _run_async(
    arena: _Arena,
    stock: Callable[..., object],
    output_names: object,
    input_feed: object,
    callback: Callable[..., object],
    *arguments: object,
    **named: object,
) -> object:
    def finish(outputs: list[Any], *rest: object) -> None:
        # Nothing may follow the callback in this thread of onnxruntime's. The app may exit as soon
        # as it is called, and would abort if the thread were then still at work.
        arena.after_run()
        if arena.was_run_large:  # The outputs hold a region until the callback has returned.
            timer = threading.Timer(0.05, arena.after_outputs)
            timer.daemon = False
            with suppress(RuntimeError):  # The app is exiting already.
                timer.start()
        callback(arena.detach(outputs), *rest)

    arena.before_run()
    return stock(output_names, input_feed, finish, *arguments, **named)


def _io_binding(arena: _Arena, stock: Callable[[], Any]) -> object:
    """Bound outputs lie in the arena, and keep the inner binding alive until they go."""
    binding = stock()
    weakref.finalize(binding._iobinding, arena.after_outputs).atexit = False
    return binding

"""`memory="low"`: keep a session's activations small, and give them back after each run."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ._options import borrowed
from ._providers import accelerators
from ._shared.memory import glibc_function, release_free_memory

if TYPE_CHECKING:
    from onnxruntime import InferenceSession  # type: ignore[import-untyped, unused-ignore]

# From its second run on, the memory pattern takes another block for all the activations.
LOW_MEMORY_OPTIONS: dict[str, object] = {"enable_mem_pattern": False}
_RUN_METHODS = "run", "run_with_iobinding", "run_with_ort_values", "run_with_ortvaluevector"
_MOST_COPIED = 16 << 20
_M_MMAP_THRESHOLD = -3


def unmap_large_blocks_when_freed() -> None:
    """For the whole process. glibc otherwise learns to keep freed blocks of up to 32 MiB."""
    if mallopt := glibc_function("mallopt"):
        mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def give_back_after_runs(ort: ModuleType, session: InferenceSession) -> None:
    """Make this one session an instance of a subclass whose runs end by giving memory back."""
    if not isinstance(session, _low_memory_base(ort)):
        session.__class__ = _low_memory_class(ort, session.__class__)
        _start_arena_small(ort, session)


def _start_arena_small(ort: ModuleType, session: InferenceSession) -> None:
    """The arena never frees its first region, which is as large as its first allocation.

    So that has to be a tiny one. Binding an input from a device that the session lacks allocates
    room for a copy in the arena, and then fails before it reads anything.
    """
    import numpy

    value = numpy.zeros(1, numpy.float32)
    for each in () if accelerators(session.get_providers()) else session.get_inputs():
        with suppress(Exception):
            binding = ort.IOBinding(session)
            binding.bind_input(each.name, "cann", 0, value.dtype, value.shape, value.ctypes.data)


@cache
def _low_memory_class(ort: ModuleType, original: Any) -> Any:
    # A library's own subclass comes first, so that its calls of `super().run` are covered too.
    base = _low_memory_base(ort)
    bases = (base,) if issubclass(base, original) else (original, base)
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return type(original)(original.__name__, bases, names)


@cache
def _low_memory_base(ort: ModuleType) -> Any:
    latest: Callable[[], Any] | None = None  # A weak reference to the session that ran last.

    def wrapped(name: str) -> Callable[..., object]:
        def run(session: Any, *arguments: object, **more: object) -> object:
            nonlocal latest
            previous, latest = latest, weakref.ref(session)
            if previous and previous() is not session:
                _give_back(ort, previous)  # The app may have dropped that session's outputs since.
            give_back = partial(_give_back, ort, weakref.ref(session))
            try:
                outputs = getattr(super(base, session), name)(*arguments, **more)
                return _outside_the_arena(outputs, give_back) if name == "run" else outputs
            finally:
                outputs = None
                give_back()

        return run

    def io_binding(session: Any) -> object:
        """Bound outputs lie in the arena, and keep the inner binding alive until they go."""
        binding = super(base, session).io_binding()
        weakref.finalize(binding._iobinding, _give_back, ort, weakref.ref(session)).atexit = False
        return binding

    def run_async(
        session: Any, output_names: Any, input_feed: Any, callback: Any, *rest: Any, **more: Any
    ) -> object:
        def finish(*results: object) -> None:
            try:
                callback(*results)
            finally:
                _give_back(ort, reference)

        reference = weakref.ref(session)
        return super(base, session).run_async(output_names, input_feed, finish, *rest, **more)

    def reopen(session: Any, *arguments: object, **more: object) -> None:
        """`set_providers` comes here, with the options that the session was first given."""
        session._sess_options = session._sess_options or ort.SessionOptions()
        with borrowed(session._sess_options, {}, LOW_MEMORY_OPTIONS):
            super(base, session)._create_inference_session(*arguments, **more)
        _start_arena_small(ort, session)

    methods = {name: wrapped(name) for name in _RUN_METHODS}
    methods.update(io_binding=io_binding, run_async=run_async, _create_inference_session=reopen)
    base: Any = type("LowMemorySession", (ort.InferenceSession,), methods)
    return base


def _outside_the_arena(outputs: list[Any], give_back: Callable[[], None]) -> list[Any]:
    """An output keeps a whole region of the arena from being freed, so small ones are copied."""
    import numpy

    is_large = sum(getattr(output, "nbytes", 0) for output in outputs) > _MOST_COPIED

    def detached(array: Any) -> Any:
        return numpy.asarray(_LargeOutput(array, give_back)) if is_large else array.copy()

    return [detached(each) if getattr(each, "base", None) is not None else each for each in outputs]


class _LargeOutput:
    """Owns an array that stays in the arena, and gives memory back once the array is gone."""

    def __init__(self, array: Any, give_back: Callable[[], None]) -> None:
        self.__array_interface__ = array.__array_interface__
        self._array, self._give_back = array, give_back

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        del self._array
        if not is_finalizing():
            self._give_back()


def _give_back(ort: ModuleType, reference: Callable[[], Any]) -> None:
    """onnxruntime shrinks its arena only at the end of a run whose options ask for that.

    The caller's run options cannot be copied and are not ours to change. So the request goes into a
    run of its own, which is cancelled before its first node.
    """
    if (session := reference()) and not accelerators(session.get_providers()):
        with suppress(Exception):  # A cancelled run always ends in an error.
            session._sess.run([session.get_outputs()[0].name], {}, _shrinking_options(ort))
    release_free_memory()


@cache
def _shrinking_options(ort: ModuleType) -> object:
    options = ort.RunOptions()
    options.terminate, options.log_severity_level = True, 4
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return options

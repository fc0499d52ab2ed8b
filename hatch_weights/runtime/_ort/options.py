"""Create sessions with the caller's SessionOptions plus ours, and leave theirs as they were.

onnxruntime cannot copy SessionOptions, list their config entries or remove one. But a session
hands back a copy of its options, so a tiny probe session serves as the copy constructor. Its
inputs also reveal the caller's free dimension overrides, which have no getter.
"""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .probe import operator_probe, probe_model
from .worker import configure, make_options, open_session

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions  # type: ignore[import-untyped, unused-ignore]

CPU = "CPUExecutionProvider"
NO_PREPACKING = "session.disable_prepacking"

# The config entries that change the optimized graph or its prepacked weights.
_SHAPING_ENTRIES = """
    ep.cpu.qmoe_deferred_scale
    mlas.disable_kleidiai
    mlas.enable_gemm_fastmath_arm64_bfloat16
    mlas.kleidiai.conv_igemm_max_work
    mlas.nchwc_depthwise_sliding
    mlas.nchwc_pointwise_conv_max_input_channel_batch
    mlas.qnbit.force_fp32
    mlas.use_lut_gemm
    optimization.constant_folding_max_output_size_in_bytes
    optimization.disable_specified_optimizers
    optimization.enable_cast_chain_elimination
    optimization.enable_gelu_approximation
    optimization.minimal_build_optimizations
    session.allow_released_opsets_only
    session.disable_aot_function_inlining
    session.disable_double_qdq_remover
    session.disable_prepacking
    session.disable_qdq_constant_folding
    session.disable_quant_qdq
    session.enable_dq_matmulnbits_fusion
    session.enable_quant_qdq_cleanup
    session.enable_saved_runtime_optimizations
    session.function_expansion_byte_limit
    session.function_expansion_node_limit
    session.gqa_value_layout
    session.graph_optimization_level
    session.graph_optimizations_loop_level
    session.kernel_dispatch_policy
    session.max_shape_override
    session.qdq_matmulnbits_accuracy_level
    session.qdq_matmulnbits_block_size
    session.qdqisint8allowed
    session.set_denormal_as_zero
    session.strict_shape_type_inference
    session.x64quantprecision
"""
_UNKNOWN_OPERATOR = ("not a registered function/op", "No Op registered", "Could not find an impl")

_borrowing = threading.RLock()


def _reset_in_child() -> None:
    global _borrowing
    _borrowing = threading.RLock()  # Its holder may be a thread that the child does not have.


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_in_child)


class Options:
    def __init__(
        self,
        ort: ModuleType,
        given: SessionOptions | None = None,
        dimensions: Sequence[Sequence[str]] = (),
        foreign_operators: Sequence[tuple[str, str]] = (),
    ) -> None:
        self.ort = ort
        self._given = given
        self._dimensions = dimensions
        self._overrides: dict[int, int] = {}  # By index into `dimensions`.
        self._spare: SessionOptions | None = None
        self._level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        self.entries: dict[str, str] = {}
        self.custom_operators: list[tuple[str, str]] = []  # The model's that the caller registered.
        self.is_given = given is not None
        self.is_transparent = True  # Whether all that shapes the model is known.
        if given is None:
            return
        with _borrowing:
            self._level = given.graph_optimization_level
            found = ((key, _entry(given, key)) for key in _SHAPING_ENTRIES.split())
            self.entries = {key: value for key, value in found if value is not None}
            if self.entries.get(NO_PREPACKING) == "0":  # The default, and what borrowing leaves.
                del self.entries[NO_PREPACKING]
            self._spare = self._copy()
            self.is_transparent = self._spare is not None
            if self.is_transparent:
                self.custom_operators = [o for o in foreign_operators if self._registers(*o)]

    def shaping(self) -> dict[str, object]:
        """The options that decide what a prepared model looks like."""
        return {
            "level": int(self._level),
            "deterministic": getattr(self._given, "use_deterministic_compute", False),
            "entries": self.entries,
            "dimensions": [[*self._dimensions[i], size] for i, size in self._overrides.items()],
        }

    @property
    def memory_saving(self) -> dict[str, object]:
        """Attributes for a session that is meant to save memory, if the caller has no view.

        The memory pattern takes a second block for activations beside the arena's first, and
        makes no measurable difference to latency.
        """
        return {} if self.is_given else {"enable_mem_pattern": False}

    @property
    def has_providers(self) -> bool:
        return bool(getattr(self._given, "has_providers", bool)())

    def create(
        self,
        model: str | bytes,
        providers: Any,
        entries: Mapping[str, str],
        attributes: Mapping[str, object],
        *,
        shaping_only: bool = False,
    ) -> InferenceSession:
        """Make a session. With `shaping_only`, nothing but `shaping()` can affect its graph."""
        # Without this, initializers that onnxruntime does copy land in its arena for good.
        entries = {"session.use_device_allocator_for_initializers": "1", **entries}
        # Custom operators are the one thing that a copy lacks. It would not always say so: the
        # model may have a function of the same name.
        own = self._shaping_only() if shaping_only else self._take_copy()
        if own is not None and not self.custom_operators:
            # Asking for an absent entry throws in C++, which takes milliseconds the first time.
            (_reconfigure if self.is_given else configure)(own, entries, attributes)
            try:
                session = open_session(self.ort, model, own, providers)
            except Exception as error:
                if not (self.is_given and lacks_operator(error)):
                    raise
            else:
                session._weights_options = self._given  # It owns any initializers added to it.
                return session
        with _borrowed(self._given, entries, attributes):
            return open_session(self.ort, model, self._given, providers)

    def _shaping_only(self) -> SessionOptions:
        options = make_options(self.ort, self.shaping())
        if not getattr(self._given, "use_per_session_threads", True):
            options.use_per_session_threads = False  # With a global pool, no other kind opens.
        return options

    def _take_copy(self) -> SessionOptions | None:
        if self._given is None:
            return self.ort.SessionOptions()
        copy, self._spare = self._spare, None
        with _borrowing:
            return copy or self._copy()

    def _copy(self) -> SessionOptions | None:
        given: Any = self._given
        if (
            given.optimized_model_filepath
            or self.has_providers
            or _entry(given, "ep.context_enable")
        ):
            return None  # Even a probe would write the caller's files or start their devices.
        try:
            probe = self._probe(probe_model(self._dimensions))
        except Exception:  # These options suit only the real model: they add initializers, say.
            return None
        shape = probe.get_inputs()[0].shape
        self._overrides = {i: size for i, size in enumerate(shape) if isinstance(size, int)}
        copy = probe.get_session_options()
        copy.enable_profiling = given.enable_profiling
        return copy

    def _registers(self, domain: str, name: str) -> bool:
        try:
            self._probe(operator_probe(domain, name))
        except Exception as error:
            return not (
                lacks_operator(error) and re.search(rf"[: ]{re.escape(name)}[( ]", str(error))
            )
        return True

    def _probe(self, model: bytes) -> InferenceSession:
        with _borrowed(self._given, {}, {"enable_profiling": False}):
            return self.ort.InferenceSession(model, self._given, [CPU])


def lacks_operator(error: Exception) -> bool:
    return any(text in str(error) for text in _UNKNOWN_OPERATOR)


def _entry(options: SessionOptions, key: str) -> str | None:
    with suppress(RuntimeError, UnicodeError):
        return str(options.get_session_config_entry(key))
    return None


def _reconfigure(
    options: SessionOptions, entries: Mapping[str, str], attributes: Mapping[str, object]
) -> None:
    """For options that may have these entries already. Overwriting one makes onnxruntime warn."""
    configure(options, {k: v for k, v in entries.items() if _entry(options, k) != v}, attributes)


@contextmanager
def _borrowed(
    options: SessionOptions, entries: Mapping[str, str], attributes: Mapping[str, object]
) -> Iterator[None]:
    with _borrowing:
        # An entry cannot be removed, but "0" for a switch and "" for a path mean the same.
        before = {k: _entry(options, k) or ("0" if v == "1" else "") for k, v in entries.items()}
        attributes_before = {name: getattr(options, name) for name in attributes}
        try:
            _reconfigure(options, entries, attributes)
            yield
        finally:
            _reconfigure(options, before, attributes_before)

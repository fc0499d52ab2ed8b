"""Create sessions with the caller's SessionOptions plus ours, and leave theirs as they were.

onnxruntime cannot copy SessionOptions, list their config entries or remove one. But a session
hands back a copy of its options, so a tiny probe session serves as the copy constructor. Its
inputs also reveal the caller's free dimension overrides, which have no getter.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any, NamedTuple

from . import _probe as probe
from ._child import configure, native
from ._store import Span

Session = Any  # onnxruntime's InferenceSession, which comes without types.
SessionOptions = Any  # Where these are the caller's, they may be None.

CPU = "CPUExecutionProvider"
NO_PREPACKING = "session.disable_prepacking"
DATA_FOLDER = "session.model_external_initializers_file_folder_path"

# The config entries that change the optimized graph or its prepacked weights.
_GRAPH_ENTRIES = """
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

# Makes a session from a model and options, as `InferenceSession` does once its providers are given.
Constructor = Callable[[Any, Any], Session]

_borrowing = threading.RLock()


def _reset_in_child() -> None:
    global _borrowing
    _borrowing = threading.RLock()  # Its holder may be a thread that the child does not have.


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_in_child)


class Source(NamedTuple):
    """A graph in the form in which it is given to onnxruntime."""

    model: str | bytes  # As InferenceSession takes it.
    entries: dict[str, str]  # The config entries that it needs.
    spans: frozenset[Span] = frozenset()  # Where its external tensors lie, if it is given as bytes.


def has_providers(options: SessionOptions) -> bool:
    """Whether providers have been added to these options. Older versions have no way to do so."""
    return bool(getattr(options, "has_providers", bool)())


def accelerators(providers: Iterable[str]) -> set[str]:
    """The providers among these that would take nodes away from the CPU."""
    # Every default build lists the Azure provider, which takes no node of an ordinary model.
    return set(providers) - {CPU, "AzureExecutionProvider"}


def runs_on_cpu(ort: ModuleType, providers: Any, provider_options: Any) -> bool:
    """Whether these providers, as InferenceSession takes them, leave every node to the CPU."""
    names = [provider if isinstance(provider, str) else provider[0] for provider in providers or ()]
    ahead = accelerators(names[: [*names, CPU].index(CPU)])
    if ahead.isdisjoint(ort.get_available_providers()):
        return True
    with suppress(Exception):  # A provider can be installed and lack its libraries or its device.
        session = ort.InferenceSession(probe.with_dimensions(), None, providers, provider_options)
        return ahead.isdisjoint(session.get_providers())
    return False


class Options:
    """The caller's SessionOptions, or the defaults if they gave none."""

    def __init__(
        self,
        ort: ModuleType,
        given: SessionOptions = None,
        dimensions: Sequence[Sequence[str]] = (),
        foreign_operators: Sequence[tuple[str, str]] = (),
    ) -> None:
        self.ort = ort
        self.given = given
        self._dimensions = dimensions
        self._overrides: dict[int, int] = {}  # By index into `dimensions`.
        self._level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        self.entries: dict[str, str] = {}
        self.custom_operators: list[tuple[str, str]] = []  # The model's that the caller registered.
        self.is_cacheable = True  # Whether every option that changes the graph is known.
        if given is None:
            return
        with _borrowing:
            self._level = given.graph_optimization_level
            found = ((key, _entry(given, key)) for key in _GRAPH_ENTRIES.split())
            self.entries = {key: value for key, value in found if value is not None}
            if self.entries.get(NO_PREPACKING) == "0":  # The default, and what borrowing leaves.
                del self.entries[NO_PREPACKING]
            self.is_cacheable = self.copy() is not None and not _entry(given, DATA_FOLDER)
            if self.is_cacheable:
                self.custom_operators = [o for o in foreign_operators if self._registers(*o)]

    def graph_settings(self) -> dict[str, object]:
        """The options that decide what a prepared model looks like."""
        return {
            "level": int(self._level),
            "deterministic": getattr(self.given, "use_deterministic_compute", False),
            "entries": self.entries,
            "dimensions": sorted(
                [*self._dimensions[i], size] for i, size in self._overrides.items()
            ),
        }

    @property
    def folds_constants(self) -> bool:
        limits = "disable_specified_optimizers", "constant_folding_max_output_size_in_bytes"
        is_limited = any(f"optimization.{name}" in self.entries for name in limits)
        return bool(int(self._level)) and not is_limited

    @property
    def packs_weights(self) -> bool:
        return self.entries.get(NO_PREPACKING) != "1"

    def create(
        self,
        source: Source,
        construct: Constructor,
        attributes: Mapping[str, object],
    ) -> Session:
        """Make a session with these options, the source's config entries and these attributes."""
        # Without this, the initializers that onnxruntime does copy land in its arena for good.
        entries = {"session.use_device_allocator_for_initializers": "1", **source.entries}
        model = _BytesPath(path) if (path := native(source.model)) != source.model else source.model
        # Custom operators are the one thing that a copy lacks. With those of the model's own
        # domains it would not always fail, since the model may have functions of the same names.
        if not self.custom_operators and (copy := self.copy()):
            # Asking for an absent entry throws in C++, which takes milliseconds the first time.
            (_reconfigure if self.given else configure)(copy, entries, attributes)
            try:
                return construct(model, copy)
            except Exception:
                if not self.given:
                    raise
                # The caller may have added an operator to a built-in domain. Try their own options.
        with borrowed(self.given, entries, attributes):
            return construct(model, self.given)

    def copy(self) -> SessionOptions:
        """Options like the caller's that are free to change, or None if such cannot be made."""
        if (given := self.given) is None:
            return self.ort.SessionOptions()
        saves = given.optimized_model_filepath or _entry(given, "ep.context_enable") == "1"
        if saves or has_providers(given):
            return None  # Even a probe would write the caller's files or start their devices.
        with _borrowing:
            if self._has_files_in_memory():
                return None  # A copy would lose them, and read the files on the disk instead.
            try:
                session = self._probe(probe.with_dimensions(self._dimensions))
            except Exception:  # These options suit only the real model: they add initializers, say.
                return None
            copy = session.get_session_options()
            copy.enable_profiling = given.enable_profiling
            copy.log_severity_level = given.log_severity_level
        shape = session.get_inputs()[0].shape
        self._overrides = {i: size for i, size in enumerate(shape) if isinstance(size, int)}
        return copy

    def replaces_any(self, initializers: Sequence[str]) -> bool:
        """Whether the caller has given one of these another value, with `add_initializer`."""
        if not (self.given and initializers):
            return False
        with suppress(Exception):
            outputs = self._probe(probe.with_empty_initializers(initializers)).run(None, {})
            return any(output.size for output in outputs)
        return True

    def _has_files_in_memory(self) -> bool:
        """Nothing but an error shows `add_external_initializers_from_files_in_memory`."""
        try:
            self._probe(probe.with_external_initializer())
        except Exception as error:
            return "not found from the table" in str(error)
        return False

    def _registers(self, domain: str, name: str) -> bool:
        with suppress(Exception):
            session = self._probe(probe.with_function(domain, name))
            return bool(session.get_outputs()[0].shape != probe.FUNCTION_SHAPE)
        return True

    def _probe(self, model: bytes) -> Session:
        with borrowed(self.given, {}, {"enable_profiling": False, "log_severity_level": 4}):
            return self.ort.InferenceSession(model, self.given, [CPU])


class _BytesPath:
    """A path in the file system's encoding. InferenceSession takes bare bytes for the model."""

    def __init__(self, path: str | bytes) -> None:
        self._path = path

    def __fspath__(self) -> str | bytes:
        return self._path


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
def borrowed(
    options: SessionOptions, entries: Mapping[str, str], attributes: Mapping[str, object]
) -> Iterator[None]:
    """Change the caller's own options for the length of a block."""
    with _borrowing:
        # An entry cannot be removed, but "0" for a switch and "" for a path mean the same.
        before = {k: _entry(options, k) or ("0" if v == "1" else "") for k, v in entries.items()}
        attributes_before = {name: getattr(options, name) for name in attributes}
        try:
            _reconfigure(options, entries, attributes)
            yield
        finally:
            _reconfigure(options, before, attributes_before)

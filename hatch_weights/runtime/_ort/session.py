"""Choose how to make an onnxruntime session, and make it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._files.shipped import Shipped
from .._files.store import Archive
from .._shared.errors import CacheUnavailableError, WeightsError, missing_dependency
from .._shared.log import warn_once
from . import machine
from .entry import Entry
from .options import CPU, NO_PREPACKING, Options
from .prepared import Preparation
from .source import source_of

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions  # type: ignore[import-untyped, unused-ignore]

MODES = ("auto", "prepared", "mapped", "plain")


class UnknownModeError(WeightsError, ValueError):
    pass


def create(
    shipped: Shipped, mode: str, given: SessionOptions | None, providers: Any
) -> tuple[InferenceSession, Entry | None]:
    """A session, and the cache entry that it maps, if it is a prepared one."""
    if mode not in MODES:
        raise UnknownModeError(f"There is no mode {mode!r}. Use one of {', '.join(MODES)}.")
    try:
        import onnxruntime  # type: ignore[import-untyped, unused-ignore]
    except ImportError as error:
        raise missing_dependency("onnxruntime", "A session", error) from None

    options = Options(onnxruntime, given, shipped.entry["free_dimensions"])
    if not providers and not options.has_providers:
        providers = [CPU]
    on_cpu = bool(providers) and all((p if isinstance(p, str) else p[0]) == CPU for p in providers)
    if mode == "auto" and not (on_cpu and shipped.entry["data"]):
        mode = "plain"
    if mode == "prepared" and not on_cpu:
        raise WeightsError(
            f'Model {shipped.name!r}: mode="prepared" works only with {CPU}. '
            'Use mode="plain" or "auto" with other providers.'
        )
    try:
        if mode in ("auto", "prepared"):
            try:
                preparation = Preparation(shipped, options)
                return preparation.session(providers, insist=mode != "auto"), preparation.entry
            except CacheUnavailableError as error:
                if mode == "prepared":
                    raise WeightsError(
                        f"Model {shipped.name!r} cannot be prepared. {error}"
                    ) from error
                warn_once(
                    shipped.name,
                    f'Model {shipped.name!r} runs in mode="mapped", which is slower, because it '
                    f"cannot be prepared. {error}",
                )
        return _from_shipped(shipped, options, providers, plain=mode == "plain"), None
    finally:
        machine.release_free_memory()


def _from_shipped(
    shipped: Shipped, options: Options, providers: Any, *, plain: bool
) -> InferenceSession:
    if plain and isinstance(shipped.store, Archive) and not shipped.entry["data"]:
        try:  # A session keeps the bytes that it was made from, so a path is worth extracting.
            path = shipped.path(shipped.entry["graphs"][0])
        except CacheUnavailableError:
            pass
        else:
            return options.create(str(path), providers, {}, {})
    model, entries = source_of(shipped, options.ort)
    if plain:
        return options.create(model, providers, entries, {})
    return options.create(model, providers, {**entries, NO_PREPACKING: "1"}, options.frugal)

"""Choose the mode for a session or a folder, and fall back where it cannot be had."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .._files.copies import copy_to_cache, path_of
from .._files.installed import InstalledModel
from .._shared.errors import (
    CacheUnavailableError,
    MissingDependencyError,
    WeightsError,
    missing_dependency,
)
from .._shared.log import warn_once
from .entry import Entry
from .options import CPU, NO_PREPACKING, Options
from .prepared import Preparation
from .probe import probe_model
from .source import plain_folder, source_of
from .traits import foreign_operators, why_not_mapped
from .worker import release_free_memory

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions  # type: ignore[import-untyped, unused-ignore]

# Every default build lists the Azure provider, which takes no node of an ordinary model.
_HARMLESS_PROVIDERS = {CPU, "AzureExecutionProvider"}


class UnknownModeError(WeightsError, ValueError):
    pass


def open_session(
    model: InstalledModel, graph: str, mode: str, given: SessionOptions | None, providers: Any
) -> tuple[InferenceSession, Entry | None]:
    """A session, and the cache entry that it maps, if it is a prepared one."""
    _require_mode(mode, "auto", "prepared", "mapped", "plain")
    ort = _onnxruntime()
    operators = [] if given is None else foreign_operators(model)
    options = Options(ort, given, model.entry["free_dimensions"], operators)
    if not providers and not options.has_providers:
        providers = [CPU]
    if mode == "auto" and not (model.entry["data"] and _runs_on_cpu(ort, providers)):
        mode = "plain"
    if mode == "prepared" and not _runs_on_cpu(ort, providers):
        raise WeightsError(
            f'Model {model.name!r}: mode="prepared" works only with {CPU}. '
            'Use mode="plain" or "auto" with other providers.'
        )
    try:
        if mode in ("auto", "prepared"):
            try:
                preparation = Preparation(model, options, retries=mode == "prepared")
                return preparation.session(graph, providers), preparation.entry
            except CacheUnavailableError as error:
                if mode == "prepared":
                    raise _unprepared(model, error) from error
                mode = _fall_back(model, graph, error)
        installed = partial(_open_installed, model, graph, options, providers, mode)
        return model.while_unchanged([graph, *model.entry["data"]], installed), None
    finally:
        release_free_memory()


def open_folder(model: InstalledModel, mode: str) -> tuple[Path, Entry | None]:
    """A folder with the model's files, and the cache entry that it is in, if it is prepared."""
    _require_mode(mode, "auto", "prepared", "plain")
    if mode == "prepared" or (mode == "auto" and model.entry["data"]):
        try:
            ort = _onnxruntime()
            # A prepared graph suits only the CPU, and the library chooses its own providers.
            if mode == "prepared" or _HARMLESS_PROVIDERS.issuperset(ort.get_available_providers()):
                preparation = Preparation(model, Options(ort), retries=mode == "prepared")
                return preparation.folder(), preparation.entry
        except (CacheUnavailableError, MissingDependencyError) as error:
            if mode == "prepared":
                raise (
                    error if isinstance(error, ImportError) else _unprepared(model, error)
                ) from None
            warn_once(
                f"Model {model.name!r} is given as installed, so its weights will be mostly "
                f"private, because it cannot be prepared. {error}",
                topic=f"folder of {model.name}",
            )
        finally:
            release_free_memory()
    return plain_folder(model), None


def _require_mode(mode: str, *modes: str) -> None:
    if mode not in modes:
        raise UnknownModeError(f"There is no mode {mode!r}. Use one of {', '.join(modes)}.")


def _onnxruntime() -> ModuleType:
    try:
        import onnxruntime  # type: ignore[import-untyped, unused-ignore]
    except ImportError as error:
        raise missing_dependency("onnxruntime", "A session or a prepared folder", error) from None
    module: ModuleType = onnxruntime
    return module


def _runs_on_cpu(ort: ModuleType, providers: Any) -> bool:
    """Whether every node will be left to the CPU's provider."""
    if not providers:  # They are in the options, which do not say which.
        return False
    names = [provider if isinstance(provider, str) else provider[0] for provider in providers]
    ahead = set(names[: [*names, CPU].index(CPU)]) - _HARMLESS_PROVIDERS
    if ahead.isdisjoint(ort.get_available_providers()):
        return True
    with suppress(Exception):  # A provider can be installed and lack its libraries or its device.
        return ahead.isdisjoint(
            ort.InferenceSession(probe_model(), None, providers).get_providers()
        )
    return False


def _unprepared(model: InstalledModel, cause: Exception) -> WeightsError:
    return WeightsError(f"Model {model.name!r} cannot be prepared. {cause}")


def _fall_back(model: InstalledModel, graph: str, cause: Exception) -> str:
    drawback = why_not_mapped(model, graph)
    mode = "plain" if drawback else "mapped"
    effect = "which keeps its weights private" if drawback else "which is slower"
    aside = f" Without prepacking, {drawback}." if drawback else ""
    warn_once(
        f'Model {model.name!r} runs in mode="{mode}", {effect}, because it cannot be prepared. '
        f"{cause}{aside}",
        topic=f"{model.name}/{graph}",
    )
    return mode


def _open_installed(
    model: InstalledModel, graph: str, options: Options, providers: Any, mode: str
) -> InferenceSession:
    if mode == "plain" and not model.entry["data"]:
        # A session keeps the bytes that it was made from, so a path is worth extracting.
        with suppress(CacheUnavailableError):
            return options.create(str(path_of(model, graph)), providers, {}, {})
    source, entries = source_of(model, graph, options.ort, partial(copy_to_cache, model))
    if mode == "plain":
        return options.create(source, providers, entries, {})
    return options.create(source, providers, {**entries, NO_PREPACKING: "1"}, options.memory_saving)

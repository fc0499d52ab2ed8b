"""The one way to open a session: choose its mode, open it, and fall back where that fails.

`Model.session`, the wrapper that `share` installs and `set_providers` all come through here.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _catalog, _entry
from ._copies import path_of
from ._files import ModelFiles
from ._low_memory import LOW_MEMORY_OPTIONS, give_back_after_runs
from ._options import CPU, NO_PREPACKING, Constructor, Options, borrowed, has_providers, runs_on_cpu
from ._prepared import TOO_SMALL, Preparation, is_worth_preparing, unprepared
from ._process import SessionStatus, loader_at_work, register
from ._shared.errors import CacheUnavailableError, WeightsError, warn_once
from ._source import installed_source
from ._store import Archive
from ._traits import foreign_operators, why_not_mapped
from ._unlisted import open_path

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions  # type: ignore[import-untyped, unused-ignore]


class Graph(NamedTuple):
    """One graph of a model."""

    model: ModelFiles
    name: str

    @property
    def path(self) -> Path:
        return self.model.where(self.name)


class LibraryCall(NamedTuple):
    """What a library gave to InferenceSession under `share`, apart from options and providers."""

    source: Any
    keywords: dict[str, Any]

    @property
    def path(self) -> Path | None:
        is_path = isinstance(self.source, str | os.PathLike)
        return Path(os.fsdecode(self.source)).absolute() if is_path else None


class Request(NamedTuple):
    """What a caller wants of a session. It stays the same when the providers change."""

    ort: ModuleType
    target: Graph | LibraryCall
    mode: str
    given: SessionOptions | None
    is_memory_low: bool

    def attributes(self, *, is_shared: bool) -> dict[str, object]:
        """The memory pattern is off for low memory, and by default where weights are shared."""
        return LOW_MEMORY_OPTIONS if self.is_memory_low or (is_shared and not self.given) else {}


class _Choice(NamedTuple):
    """The mode in which to open a session."""

    mode: str
    reason: str | None = None  # Why it is not prepared.
    graph: Graph | None = None  # None if onnxruntime is to open a library's source itself.


class _Opened(NamedTuple):
    session: InferenceSession
    shared_bytes: int
    cached: list[Path]  # The files in the cache that the session maps.


def open_session(
    request: Request, construct: Constructor, providers: Any, provider_options: Any
) -> tuple[InferenceSession, list[Path]]:
    """A session, and the files in the cache that it maps."""
    with loader_at_work(request.ort):
        opened, choice = None, _choose(request, providers, provider_options)
        if choice.mode == "prepared" and choice.graph:
            try:
                opened = _open_prepared(request, choice.graph, construct)
            except Exception as error:
                choice = _fall_back(request, choice.graph, error)
        if opened is None and choice.graph:
            opened = _open_installed(request, choice.graph, choice.mode, construct)
        elif opened is None:
            opened = _open_as_stock(request, choice.mode, construct)
    _finish(request, opened, choice)
    return opened.session, opened.cached


def _choose(request: Request, providers: Any, provider_options: Any) -> _Choice:
    target = request.target
    if isinstance(target, LibraryCall):
        try:
            return _choose_for_library(request, target, providers, provider_options)
        except Exception as error:  # If the model or an argument is wrong, onnxruntime will say so.
            return _Choice("plain", str(error))
    if request.mode in ("mapped", "plain"):
        return _Choice(request.mode, f'mode="{request.mode}" was asked for.', target)
    reason = _why_not_prepare(request, target.model, providers, provider_options)
    if reason and request.mode == "prepared":
        raise WeightsError(
            f'Model {target.model.name!r}: mode="prepared" works only with {CPU}. '
            'Use mode="plain" or "auto" with other providers.'
        )
    return _Choice("plain" if reason else "prepared", reason, target)


def _choose_for_library(
    request: Request, call: LibraryCall, providers: Any, provider_options: Any
) -> _Choice:
    if (path := call.path) is None or path.is_dir():
        return _Choice("plain", "The model was not given as the path of a file.")
    reads_config = os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1"
    if reads_config or any(v for key, v in call.keywords.items() if key != "enable_fallback"):
        return _Choice("plain", "It was opened with settings that a prepared model cannot honour.")
    if _entry.is_prepared_graph(path):  # It comes from `folder()`, and is shared as it is.
        return _Choice("prepared")
    graph = Graph(*(_catalog.find_by_path(path) or (open_path(path), path.name)))
    reason = _why_not_prepare(request, graph.model, providers, provider_options)
    return _Choice("plain", reason) if reason else _Choice("prepared", None, graph)


def _why_not_prepare(
    request: Request, model: ModelFiles, providers: Any, provider_options: Any
) -> str | None:
    are_in_options = not providers and has_providers(request.given)
    if are_in_options or not runs_on_cpu(request.ort, providers, provider_options):
        return "Its providers do not run it on the CPU alone."
    return TOO_SMALL if request.mode == "auto" and not is_worth_preparing(model) else None


def _fall_back(request: Request, graph: Graph, error: Exception) -> _Choice:
    """What to do about an error in preparing or in opening the entry. A library never sees one."""
    model, is_about_cache = graph.model, isinstance(error, CacheUnavailableError)
    if isinstance(request.target, LibraryCall):
        if is_about_cache:
            warn_once(f"{graph.path} keeps its weights private. {error}", topic=str(graph.path))
        return _Choice("plain", str(error))
    if not is_about_cache:
        raise error
    if request.mode == "prepared":
        raise unprepared(model, error) from error
    drawback = why_not_mapped(model, graph.name) if model.data else None
    mode = "mapped" if model.data and not drawback else "plain"
    effect = "which keeps its weights private" if mode == "plain" else "which is slower"
    aside = f" Without prepacking, {drawback}." if drawback else ""
    warn_once(
        f'Model {model.name!r} runs in mode="{mode}", {effect}, because it cannot be prepared. '
        f"{error}{aside}",
        topic=str(graph.path),
    )
    return _Choice(mode, str(error), graph)


def _options(request: Request, model: ModelFiles) -> Options:
    operators = [] if request.given is None else foreign_operators(model)
    return Options(request.ort, request.given, model.listing["free_dimensions"], operators)


def _open_prepared(request: Request, graph: Graph, construct: Constructor) -> _Opened:
    """Raises CacheUnavailableError if the model cannot be prepared here."""
    options = _options(request, graph.model)
    is_for_library = isinstance(request.target, LibraryCall)
    preparation = Preparation(
        graph.model, options, insists=request.mode == "prepared", watches_files=is_for_library
    )
    attributes = request.attributes(is_shared=True)
    session, shared_bytes, data = preparation.session(graph.name, construct, attributes)
    if is_for_library:  # Libraries hand a session's options on to further sessions.
        session._sess_options = request.given if options.custom_operators else options.copy()
    return _Opened(session, shared_bytes, [data])


def _open_installed(request: Request, graph: Graph, mode: str, construct: Constructor) -> _Opened:
    model, options, is_mapped = graph.model, _options(request, graph.model), mode == "mapped"
    attributes = request.attributes(is_shared=is_mapped)

    def create() -> InferenceSession:
        if isinstance(model.store, Archive) and not (is_mapped or model.data):
            # onnxruntime holds more memory for bytes than for a path, so one is worth extracting.
            with suppress(CacheUnavailableError):
                return options.create(str(path_of(model, graph.name)), construct, {}, attributes)
        source = installed_source(model, graph.name, request.ort)
        entries = {**source.entries, **({NO_PREPACKING: "1"} if is_mapped else {})}
        return options.create(source.model, construct, entries, attributes)

    session = model.while_unchanged([graph.name, *model.data], create)
    return _Opened(session, sum(model.files[name] for name in model.data) if is_mapped else 0, [])


def _open_as_stock(request: Request, mode: str, construct: Constructor) -> _Opened:
    """Open a library's source with its own options, so that it gets onnxruntime's own errors."""
    call, given, ort = request.target, request.given, request.ort
    assert isinstance(call, LibraryCall)
    if request.is_memory_low and isinstance(given, ort.SessionOptions | None):
        with borrowed(options := given or ort.SessionOptions(), {}, LOW_MEMORY_OPTIONS):
            session = construct(call.source, options)
    else:
        session = construct(call.source, given)
    path = call.path if mode == "prepared" else None
    return _Opened(session, open_path(path).listing["weight_bytes"] if path else 0, [])


def _finish(request: Request, opened: _Opened, choice: _Choice) -> None:
    """List the session in `status`, hide how it was opened, and have it reopen through here.

    onnxruntime opens a model again in `set_providers`, and after a provider fails. By then the
    files may be another version's, and the new providers may not suit a prepared graph.
    """
    session, target = opened.session, request.target
    row = SessionStatus(target.path, choice.mode, choice.reason, opened.shared_bytes)
    register(request.ort, session, row)
    if target.path:  # Libraries find their other files by this path.
        named = target.source if isinstance(target, LibraryCall) else target.path
        session._model_path, session._model_bytes = os.fspath(named), None
    session._sess_options_initial = request.given
    if request.mode == "prepared":
        request = request._replace(mode="auto")
    if target.path or request.is_memory_low:  # Otherwise this would only keep the model's bytes.
        # A strong reference to the session would keep its memory until a garbage collection.
        arguments = request, weakref.ref(session), _arguments_of(session)
        session._create_inference_session = partial(_reopen, *arguments)
    if request.is_memory_low:
        give_back_after_runs(request.ort, session)


def _arguments_of(session: InferenceSession) -> tuple[object, ...]:
    return session._model_path, session._model_bytes, session._sess_options_initial


def _reopen(
    request: Request,
    reference: Callable[[], Any],
    arguments: tuple[object, ...],
    providers: Any,
    provider_options: Any,
    *more: object,
) -> None:
    session = reference()
    create = partial(type(session)._create_inference_session, session)

    def construct(model: Any, options: Any) -> Any:
        is_bytes = isinstance(model, bytes)
        session._model_path = None if is_bytes else os.fspath(model)
        session._model_bytes, session._sess_options = model if is_bytes else None, options
        create(providers, provider_options, *more)
        return session

    if any(more) or _arguments_of(session) != arguments:  # `__init__` was called a second time.
        del session._create_inference_session
        create(providers, provider_options, *more)
    else:
        open_session(request, construct, providers, provider_options)

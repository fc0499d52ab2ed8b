"""The one way to open a session: choose its mode, open it, and fall back where that fails.

`Model.session`, the wrapper that `share` installs and `set_providers` all come through here.
"""

from __future__ import annotations

import os
import sys
import weakref
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from . import _catalog, _entry
from ._files import ModelFiles
from ._low_memory import give_back_after_runs
from ._options import (
    CPU,
    NO_PREPACKING,
    Constructor,
    Options,
    Session,
    SessionOptions,
    borrowed,
    has_providers,
    runs_on_cpu,
)
from ._prepared import Preparation, is_worth_preparing, unprepared
from ._process import loader_at_work, register
from ._shared.errors import CacheUnavailableError, WeightsError, short_cause, warn_once
from ._source import installed_source
from ._traits import foreign_operators, why_not_mapped
from ._unlisted import open_path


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
    """What a caller wants of a session."""

    ort: ModuleType
    target: Graph | LibraryCall
    mode: str
    given: SessionOptions
    providers: Any
    provider_options: Any
    is_memory_low: bool

    def attributes(self, *, is_shared: bool) -> dict[str, object]:
        """From its second run on, the memory pattern takes another block for the activations."""
        saves_memory = self.is_memory_low or (is_shared and not self.given)
        return {"enable_mem_pattern": False} if saves_memory else {}

    def options(self, model: ModelFiles) -> Options:
        operators = [] if self.given is None else foreign_operators(model)
        return Options(self.ort, self.given, model.listing["free_dimensions"], operators)


class _Choice(NamedTuple):
    """The mode in which to open a session."""

    mode: str
    reason: str | None = None  # Why it is not prepared.
    graph: Graph | None = None  # None if onnxruntime is to open a library's source itself.


def open_session(request: Request, construct: Constructor) -> tuple[Session, list[Path]]:
    """A session, and the files in the cache that it maps."""
    with loader_at_work(request.ort):
        session, cached, choice = None, list[Path](), _choose(request)
        if choice.mode == "prepared" and choice.graph:
            try:
                session, shared_bytes, cached = _open_prepared(request, choice.graph, construct)
            except Exception as error:
                choice = _fall_back(request, choice.graph, error)
        if session is None and choice.graph:
            session, shared_bytes = _open_installed(request, choice.graph, choice.mode, construct)
        elif session is None:
            session, shared_bytes = _open_as_stock(request, choice.mode, construct)
    register(request.ort, session, request.target.path, choice.mode, choice.reason, shared_bytes)
    _finish(request, session)
    return session, cached


def _choose(request: Request) -> _Choice:
    target = request.target
    if isinstance(target, LibraryCall):
        try:
            return _choose_for_library(request, target)
        except Exception as error:  # If the model or an argument is wrong, onnxruntime will say so.
            return _Choice("plain", str(error))
    if request.mode in ("mapped", "plain"):
        return _Choice(request.mode, f'mode="{request.mode}" was asked for.', target)
    reason = _why_not_prepare(request, target.model)
    if reason and request.mode == "prepared":
        raise WeightsError(
            f'Model {target.model.name!r}: mode="prepared" works only with {CPU}. '
            'Use mode="plain" or "auto" with other providers.'
        )
    return _Choice("plain" if reason else "prepared", reason, target)


def _choose_for_library(request: Request, call: LibraryCall) -> _Choice:
    if (path := call.path) is None or path.is_dir():
        return _Choice("plain", "The model was not given as the path of a file.")
    reads_config = os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1"
    if reads_config or any(v for key, v in call.keywords.items() if key != "enable_fallback"):
        return _Choice("plain", "It was opened with settings that a prepared model cannot honour.")
    if _entry.is_prepared_graph(path):  # It comes from `folder()`, and is shared as it is.
        return _Choice("prepared")
    graph = Graph(*(_catalog.find_by_path(path) or (open_path(path), path.name)))
    reason = _why_not_prepare(request, graph.model)
    return _Choice("plain", reason) if reason else _Choice("prepared", None, graph)


def _why_not_prepare(request: Request, model: ModelFiles) -> str | None:
    are_in_options = not request.providers and has_providers(request.given)
    if are_in_options or not runs_on_cpu(request.ort, request.providers, request.provider_options):
        return "Its providers do not run it on the CPU alone."
    if request.mode == "auto" and not is_worth_preparing(model):
        return "It has under 8 MiB of weights, which is too little to be worth preparing."
    return None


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


def _open_prepared(
    request: Request, graph: Graph, construct: Constructor
) -> tuple[Session, int, list[Path]]:
    """Raises CacheUnavailableError if the model cannot be prepared here."""
    options, is_for_library = request.options(graph.model), isinstance(request.target, LibraryCall)
    preparation = Preparation(graph.model, options, insists=request.mode == "prepared")
    found = preparation.graph(graph.name)
    if options.replaces_any(found.outcome["rewritten"]):
        raise CacheUnavailableError(
            "These SessionOptions replace an initializer that the optimizer has merged into "
            "another. Leave that out to share the weights."
        )
    if is_for_library and graph.model.is_built:
        found.check_files_written_since(graph.model)
    attributes = {**request.attributes(is_shared=True), "graph_optimization_level": 0}

    def create() -> Session:
        return options.create(found.source(*graph), construct, attributes)

    try:
        session = graph.model.while_unchanged(graph.model.weights, create)
    except WeightsError:
        raise
    except Exception as error:  # The entry has been validated, so the cause lies with this caller.
        raise CacheUnavailableError(
            f"Its entry does not load in this process ({short_cause(error)}). Check the options "
            "and limits."
        ) from None
    if sys.platform == "win32":  # Windows cannot remove a file that is mapped.
        session._weights_lease = found.entry.lease
    if is_for_library:  # Libraries hand a session's options on to further sessions.
        session._sess_options = request.given if options.custom_operators else options.copy()
    _entry.note_use(found.entry.path, preparation.user)
    return session, found.outcome["shared_bytes"], [found.data]


def _open_installed(
    request: Request, graph: Graph, mode: str, construct: Constructor
) -> tuple[Session, int]:
    model, options, is_mapped = graph.model, request.options(graph.model), mode == "mapped"

    def create() -> Session:
        source = installed_source(model, graph.name, request.ort, is_mapped=is_mapped)
        source.entries.update({NO_PREPACKING: "1"} if is_mapped else {})
        return options.create(source, construct, request.attributes(is_shared=is_mapped))

    session = model.while_unchanged([graph.name, *model.data], create)
    return session, sum(model.files[name] for name in model.data) if is_mapped else 0


def _open_as_stock(request: Request, mode: str, construct: Constructor) -> tuple[Session, int]:
    """Open a library's source with its own options, so that it gets onnxruntime's own errors."""
    call, given, ort = request.target, request.given, request.ort
    assert isinstance(call, LibraryCall)
    if request.is_memory_low and isinstance(given, ort.SessionOptions | None):
        options = given or ort.SessionOptions()
        with borrowed(options, {}, request.attributes(is_shared=False)):
            session = construct(call.source, options)
    else:
        session = construct(call.source, given)
    path = call.path if mode == "prepared" else None
    return session, open_path(path).listing["weight_bytes"] if path else 0


def _finish(request: Request, session: Session) -> None:
    """Hide how the session was opened, and have it reopen through here.

    onnxruntime opens a model again in `set_providers`, and after a provider fails. By then the
    files may be another version's, and the new providers may not suit a prepared graph.
    """
    target = request.target
    if target.path:  # Libraries find their other files by this path.
        named = target.source if isinstance(target, LibraryCall) else target.path
        session._model_path, session._model_bytes = os.fspath(named), None
    session._sess_options_initial = request.given  # This also keeps their initializers alive.
    if request.mode == "prepared":
        request = request._replace(mode="auto")
    if target.path or request.is_memory_low:  # Otherwise this would only keep the model's bytes.
        session._create_inference_session = _Reopener(request, session)
    if request.is_memory_low:
        give_back_after_runs(request.ort, session)


def _arguments_of(session: Session) -> tuple[object, ...]:
    return session._model_path, session._model_bytes, session._sess_options_initial


class _Reopener:
    """Takes the place of one session's `_create_inference_session`."""

    def __init__(self, request: Request, session: Session) -> None:
        self._request, self._arguments = request, _arguments_of(session)
        # A strong reference to the session would keep its memory until a garbage collection.
        self._session = weakref.ref(session)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """A subclass may pickle all its attributes. The copy gets onnxruntime's own method."""
        session: Session = self._session()
        return partial, (type(session)._create_inference_session, session)

    def __call__(self, providers: Any, provider_options: Any, *more: object) -> None:
        session: Session = self._session()
        create = partial(type(session)._create_inference_session, session)

        def construct(model: Any, options: Any) -> Any:
            is_bytes = isinstance(model, bytes)
            session._model_path = None if is_bytes else os.fspath(model)
            session._model_bytes, session._sess_options = model if is_bytes else None, options
            create(providers, provider_options, *more)
            return session

        if any(more) or _arguments_of(session) != self._arguments:  # `__init__` was called again.
            del session._create_inference_session
            create(providers, provider_options, *more)
        else:
            request = self._request._replace(providers=providers, provider_options=provider_options)
            open_session(request, construct)

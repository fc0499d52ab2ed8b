"""Choose the mode of a session, open it, and fall back where that mode cannot be had."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from ._copies import path_of
from ._files import ModelFiles
from ._low_memory import LOW_MEMORY_OPTIONS, give_back_after_runs
from ._options import CPU, NO_PREPACKING, Constructor, Options, has_providers
from ._prepared import TOO_SMALL, Preparation, is_worth_preparing, unprepared
from ._process import (
    SessionStatus,
    import_onnxruntime,
    is_memory_low_everywhere,
    loader_at_work,
    register,
    reopen_through,
    require_choice,
)
from ._providers import NOT_ON_CPU, runs_on_cpu
from ._shared.errors import CacheUnavailableError, WeightsError
from ._shared.log import warn_once
from ._source import installed_source
from ._traits import foreign_operators, why_not_mapped

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions  # type: ignore[import-untyped, unused-ignore]


def open_session(
    model: ModelFiles,
    graph: str,
    mode: str,
    given: SessionOptions | None,
    providers: Any,
    memory: str,
) -> tuple[InferenceSession, list[Path]]:
    """A session, and the files in the cache that it maps."""
    require_choice("mode", mode, "auto", "prepared", "mapped", "plain")
    require_choice("memory", memory, "default", "low")
    ort = import_onnxruntime()
    if not providers and not has_providers(given):
        providers = [CPU]
    request = SessionRequest(
        ort, model, graph, given, memory == "low" or is_memory_low_everywhere(ort)
    )
    return request.open(
        mode, lambda *arguments: ort.InferenceSession(*arguments, providers), providers
    )


class SessionRequest(NamedTuple):
    """What a caller wants of a session, apart from its mode and providers."""

    ort: ModuleType
    model: ModelFiles
    graph: str
    given: SessionOptions | None
    is_memory_low: bool

    def open(
        self, mode: str, construct: Constructor, providers: Any
    ) -> tuple[InferenceSession, list[Path]]:
        model, path = self.model, self.model.where(self.graph)
        cached: list[Path] = []
        with loader_at_work(self.ort):
            options = self.options()
            row = SessionStatus(path, mode, f'mode="{mode}" was asked for.', 0)
            if mode in ("auto", "prepared"):
                row = self._without_preparing(row, providers)
            if row.mode in ("auto", "prepared"):
                try:
                    session, row, cached = self.open_prepared(
                        options, construct, insists=mode == "prepared"
                    )
                except CacheUnavailableError as error:
                    if mode == "prepared":
                        raise unprepared(model, error) from error
                    row = row._replace(mode=self._fall_back(error), reason=str(error))
            if row.mode != "prepared":
                installed = partial(self._open_installed, row.mode, options, construct)
                session = model.while_unchanged([self.graph, *model.data], installed)
                if row.mode == "mapped":
                    row = row._replace(shared_bytes=sum(model.files[name] for name in model.data))
        register(self.ort, session, row)
        reopen_through(
            session, str(path), partial(self.open, "auto" if mode == "prepared" else mode)
        )
        if self.is_memory_low:
            give_back_after_runs(self.ort, session)
        return session, cached

    def options(self) -> Options:
        operators = [] if self.given is None else foreign_operators(self.model)
        return Options(self.ort, self.given, self.model.free_dimensions, operators)

    def open_prepared(
        self, options: Options, construct: Constructor, *, insists: bool = False
    ) -> tuple[InferenceSession, SessionStatus, list[Path]]:
        """Raises CacheUnavailableError if the model cannot be prepared here."""
        preparation = Preparation(self.model, options, insists=insists)
        session, shared, data = preparation.session(self.graph, construct, self._attributes(True))
        row = SessionStatus(self.model.where(self.graph), "prepared", None, shared)
        return session, row, [data]

    def _without_preparing(self, row: SessionStatus, providers: Any) -> SessionStatus:
        """The status as it is, or as `plain` if preparing would do no good."""
        if (has_providers(self.given) and not providers) or not runs_on_cpu(self.ort, providers):
            if row.mode == "prepared":
                raise WeightsError(
                    f'Model {self.model.name!r}: mode="prepared" works only with {CPU}. '
                    'Use mode="plain" or "auto" with other providers.'
                )
            return row._replace(mode="plain", reason=NOT_ON_CPU)
        if row.mode == "auto" and not is_worth_preparing(self.model):
            return row._replace(mode="plain", reason=TOO_SMALL)
        return row

    def _fall_back(self, cause: Exception) -> str:
        model = self.model
        drawback = why_not_mapped(model, self.graph) if model.data else None
        mode = "mapped" if model.data and not drawback else "plain"
        effect = "which keeps its weights private" if mode == "plain" else "which is slower"
        aside = f" Without prepacking, {drawback}." if drawback else ""
        warn_once(
            f'Model {model.name!r} runs in mode="{mode}", {effect}, because it cannot be prepared. '
            f"{cause}{aside}",
            topic=str(model.where(self.graph)),
        )
        return mode

    def _open_installed(
        self, mode: str, options: Options, construct: Constructor
    ) -> InferenceSession:
        attributes = self._attributes(mode == "mapped")
        if mode == "plain" and not self.model.data:
            # onnxruntime holds more memory for bytes than for a path, so one is worth extracting.
            with suppress(CacheUnavailableError):
                return options.create(
                    str(path_of(self.model, self.graph)), construct, {}, attributes
                )
        source = installed_source(self.model, self.graph, self.ort)
        entries = {**source.entries, **({NO_PREPACKING: "1"} if mode == "mapped" else {})}
        return options.create(source.model, construct, entries, attributes)

    def _attributes(self, is_shared: bool) -> dict[str, object]:
        """The memory pattern is off for low memory, and by default where weights are shared."""
        return LOW_MEMORY_OPTIONS if self.is_memory_low or (is_shared and not self.given) else {}

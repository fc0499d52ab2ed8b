"""Pin the remote sources of models.yaml: commits, hashes and licences."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache

from .._build.project import Project
from .._build.resolve import ResolvedModel, resolve
from .._checks.licenses import spdx_expression
from .._config import document
from .._config.load import config_error, parse_config
from .._config.model import ConfigFile, ModelConfig, Source, Where
from .._config.paths import ProjectFolder
from .._config.values import HubAddress, hub_address
from .._sources import hub
from .._sources.fetcher import download_and_hash
from ..runtime._shared.errors import WeightsError
from .changes import Change, PinPlan
from .yaml_editing import ConfigText, Entry, Value, encode_as_original


class SourcePinner:
    """Works out the new models.yaml of one project, and records each change in a plan."""

    def __init__(self, folder: ProjectFolder, file: str, name: str | None, plan: PinPlan) -> None:
        self._folder = folder
        self._file = file
        self._name = name
        self._plan = plan
        self._raw = _read(folder, file)
        self._original = self._text = ConfigText(document.decode(self._raw, file), file)
        self._values: dict[Entry, dict[str, Value]] = defaultdict(dict)
        self._resolve_commit = cache(hub.resolve_commit)
        self._card_licences = cache(hub.card_licences)
        # A hub folder with no commit does not parse. Placeholder commits let the rest of the file
        # be checked before anything is downloaded.
        self._unpinned = {e: p for e, p in self._hub_addresses().items() if not p.is_pinned}
        self._draft = self._parse(self._with_commits(dict.fromkeys(self._unpinned, "0" * 40)))

    def missing_pins(self) -> list[str]:
        """The sources that lack a commit or a hash. This needs no network."""
        return [
            f"{source.where}: has no {'commit' if source.kind == 'hf' else 'sha256'}."
            for entry, source in _sources(self._draft)
            if entry in self._unpinned or (source.kind == "url" and not source.sha256)
        ]

    def pin(self, *, upgrade: bool, with_licences: bool) -> Project:
        """Record the changes that pin every source, and return the project with them applied."""
        moved = self._pin_commits(upgrade)
        # No lines have been added yet, so errors give the line numbers of the user's file.
        config = self._parse(self._text)
        for model in config.models:
            stale = {entry for entry in moved if upgrade and entry.model == model.name}
            hashed = self._pin_hashes(model, stale)
            # Fetching a model shows that its files are at the commit, and which data files it has.
            has_url = any(source.kind == "url" for source in (model.source, *model.files))
            if has_url or any(entry.model == model.name for entry in moved):
                to_fetch = replace(hashed, data_sha256={}) if Entry(model.name) in stale else hashed
                (resolved,) = resolve(Project(self._folder, config, self._name), [to_fetch])
                self._pin_data_hashes(model, resolved)
            if with_licences and model.source.kind == "hf":
                self._pin_licence(model, has_moved=Entry(model.name) in stale)
        config = self._parse(self._text.with_values(self._values))
        if config.raw != self._raw:
            self._plan.files[self._folder.locate(self._file)] = config.raw
        return Project(self._folder, config, self._name)

    def _parse(self, text: ConfigText) -> ConfigFile:
        is_edited = text.text != self._original.text
        raw = (
            encode_as_original(self._raw, self._original.text, text.text)
            if is_edited
            else self._raw
        )
        return parse_config(raw, self._file)

    def _hub_addresses(self) -> dict[Entry, HubAddress]:
        places = {}
        for entry, address in self._original.sources().items():
            with suppress(ValueError):  # Any other source, or a mistake that parsing reports.
                places[entry] = hub_address(address[:5].lower() + address[5:])
        return places

    def _with_commits(self, commits: dict[Entry, str]) -> ConfigText:
        addresses, places = self._original.sources(), self._hub_addresses()
        return self._original.with_sources(
            {e: _at_commit(addresses[e], places[e], commit) for e, commit in commits.items()}
        )

    def _pin_commits(self, upgrade: bool) -> set[Entry]:
        """Give each hub source a commit. Returns the sources whose address has changed."""
        commits, sources = {}, dict(_sources(self._draft))
        for entry, place in self._hub_addresses().items():
            if upgrade or not place.is_pinned:
                branch = None if place.is_pinned else place.revision
                with _errors_at(sources[entry].where):
                    commit = self._resolve_commit(place._replace(revision=branch, path=""))
                if commit != place.revision:
                    commits[entry] = commit
                    self._record_change(f"{entry}.source", place.revision, commit)
        self._text = self._with_commits(commits)
        return set(commits)

    def _pin_hashes(self, model: ModelConfig, upgraded: set[Entry]) -> ModelConfig:
        """The model with a hash for each URL, and a new one for each upgraded file that had one."""
        sources = []
        for entry, source in _sources_of(model):
            is_stale = source.sha256 and entry in upgraded
            if is_stale or (source.kind == "url" and not source.sha256):
                with _errors_at(source.where):
                    digest = download_and_hash(source, is_graph=entry.item is None)
                self._set(entry, "sha256", source.sha256, digest)
                source = replace(source, sha256=digest)
            sources.append(source)
        return replace(model, source=sources[0], files=tuple(sources[1:]))

    def _pin_data_hashes(self, model: ModelConfig, resolved: ResolvedModel) -> None:
        """A graph's hash does not cover the data files that are fetched from beside it."""
        hashes = dict(resolved.config.data_sha256)
        for name, blob in {**resolved.companions, **resolved.data}.items():
            fetched = resolved.fetched[blob]
            lacks_hash = (
                fetched.remote and fetched.remote.kind == "url" and not fetched.remote.sha256
            )
            if lacks_hash or (name in model.data_sha256 and fetched.sha256):
                hashes[name] = str(fetched.sha256)
        if hashes != model.data_sha256:
            self._values[Entry(model.name)]["data-sha256"] = dict(hashes)
        for name in {**model.data_sha256, **hashes}:
            key = f"{Entry(model.name)}.data-sha256.{name}"
            self._record_change(key, model.data_sha256.get(name), hashes.get(name))

    def _pin_licence(self, model: ModelConfig, *, has_moved: bool) -> None:
        """Fill in a missing licence. A licence that the user wrote is never replaced."""
        if model.license and not has_moved:
            return
        place = hub_address(model.source.address)._replace(path="")
        try:
            licence = " AND ".join(map(_as_spdx, self._card_licences(place)))
        except WeightsError as error:
            self._plan.warnings.append(f"{model.where}: its licence was not looked up. {error}")
            return
        if licence and not model.license:
            self._set(Entry(model.name), "license", None, licence)
        elif not model.license:
            self._plan.warnings.append(
                f"{model.where}: its model card has no licence. Add `license`."
            )
        elif licence and licence.casefold() != model.license.casefold():
            self._plan.warnings.append(
                f"{model.where}: `license` is {model.license}, but the card of the new commit "
                f"says {licence}. Check it."
            )

    def _set(self, entry: Entry, key: str, old: str | None, new: str) -> None:
        if old != new:
            self._values[entry][key] = new
            self._record_change(f"{entry}.{key}", old, new)

    def _record_change(self, key: str, old: str | None, new: str | None) -> None:
        if old != new:
            self._plan.changes.append(Change(self._file, key, old, new))


def _read(folder: ProjectFolder, file: str) -> bytes:
    try:
        with folder.locate(file).open("rb") as stream:
            return stream.read(document.MAX_BYTES + 1)
    except OSError as error:
        raise WeightsError(
            f"{folder.locate(file)} cannot be read: {error.strerror}. Check it, or run "
            "`hatch-weights init` to create it."
        ) from None


def _sources_of(model: ModelConfig) -> Iterator[tuple[Entry, Source]]:
    yield Entry(model.name), model.source
    yield from ((Entry(model.name, number), file) for number, file in enumerate(model.files))


def _sources(config: ConfigFile) -> Iterator[tuple[Entry, Source]]:
    return (pair for model in config.models for pair in _sources_of(model))


def _at_commit(address: str, place: HubAddress, commit: str) -> str:
    """The address with this commit in place of its revision, and all else as the user wrote it."""
    repository = re.sub(r"/\Z", "", address.removesuffix(place.path))
    return f"{repository.partition('@')[0]}@{commit}{address[len(repository) :]}"


def _as_spdx(name: str) -> str:
    """The hub writes SPDX identifiers in lower case, and has some names of its own."""
    return spdx_expression(name) or " ".join(name.split())


@contextmanager
def _errors_at(where: Where) -> Iterator[None]:
    try:
        yield
    except WeightsError as error:
        raise config_error([(where, str(error))]) from None

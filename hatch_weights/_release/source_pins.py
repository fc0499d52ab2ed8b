"""Pin the remote sources of models.yaml: find their commits, their hashes and their licences."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from .._checks.licenses import spdx_expression
from .._config import document
from .._config.edit import edit_yaml, yaml_lines
from .._config.load import config_error
from .._config.model import Config, ModelConfig, Source, Where
from .._config.values import HubAddress, hub_address
from .._sources import hub
from .._sources.fetcher import download_and_hash
from ..runtime._shared.errors import WeightsError
from .project import Project
from .resolve import resolve


class Change(NamedTuple):
    """One value that is added (`old` is None), replaced, or removed (`new` is None)."""

    file: str
    key: str
    old: str | None
    new: str | None

    def __str__(self) -> str:
        if self.old and self.new:
            return f"{self.file}: {self.key}: {self.old} -> {self.new}"
        return f"{self.file}: {self.key}: {f'+ {self.new}' if self.new else f'- {self.old}'}"


def unpinned_sources(config: Config) -> Iterator[str]:
    """A line for each remote source that has neither a commit nor a hash."""
    for source in config.sources:
        if source.kind == "hf" and not hub_address(source.address).is_pinned:
            yield f"{source.where}: has no commit."
        elif source.kind == "url" and not source.sha256:
            yield f"{source.where}: has no sha256."


class SourcePinner:
    """Works out the new models.yaml of one project, and records each change."""

    def __init__(self, project: Project, *, upgrade: bool, with_licences: bool) -> None:
        self.changes: list[Change] = []
        self.warnings: list[str] = []
        self._project = project
        self._upgrade = upgrade
        self._with_licences = with_licences
        self._new_values: dict[Where, dict[str, Any]] = {}  # By the place of each entry's source.
        self._resolve_commit = cache(hub.resolve_commit)
        self._card_licences = cache(hub.card_licences)

    def pinned(self, model: ModelConfig) -> ModelConfig:
        """The model with its commits, hashes and licence."""
        old = (model.source, *model.files)
        source, *files = new = tuple(self._pin_source(each, each is model.source) for each in old)
        pinned = replace(model, source=source, files=tuple(files))
        has_moved = source.address != model.source.address
        if new != old or any(each.kind == "url" for each in new):
            # Fetching a model shows that its files are at the commit, and which data files it has.
            known = {} if has_moved and self._upgrade else model.data_sha256
            hashes = self._data_hashes(replace(pinned, data_sha256=known), model)
            pinned = replace(pinned, data_sha256=hashes)
        if self._with_licences and source.kind == "hf" and (has_moved or not model.license):
            pinned = replace(pinned, license=self._licence(model, source))
            self._set(source, "license", model.license, pinned.license)
        return pinned

    def edited_file(self) -> bytes:
        """The bytes of models.yaml with every value that `pinned` has found."""
        config = self._project.config
        wanted = document.parse(document.decode(config.raw, config.file), config.file).data()
        for where, values in self._new_values.items():
            *above, last, _ = where.path
            parent = wanted
            for step in above:
                parent = parent[step]
            entry = parent[last] if isinstance(parent[last], dict) else {"source": parent[last]}
            is_bare = isinstance(parent[last], str) and values.keys() == {"source"}
            parent[last] = values["source"] if is_bare else entry | values
        if (raw := edit_yaml(config.raw, wanted, config.file)) is not None:
            return raw
        entries = (
            "\n    ".join([f"{where}:", *yaml_lines(values)])
            for where, values in self._new_values.items()
        )
        raise WeightsError(
            f"{config.file} cannot be edited without changing something else in it, as happens "
            "with aliases and `<<` merges. No file was changed. Give the entries these keys "
            "yourself, and run this again.\n" + "\n".join(entries)
        )

    def _pin_source(self, source: Source, is_graph: bool) -> Source:
        """A hub source with a commit, or a URL with a hash. A URL's hash is never replaced."""
        needs_hash = source.kind == "url" and not source.sha256
        try:
            if source.kind == "hf" and (address := self._at_commit(source)) != source.address:
                needs_hash = self._upgrade and bool(source.sha256)
                source = replace(source, address=address)
            if not needs_hash:
                return source
            digest = download_and_hash(source, is_graph=is_graph)
        except WeightsError as error:
            raise config_error([(source.where, str(error))]) from None
        self._set(source, "sha256", source.sha256, digest)
        return replace(source, sha256=digest)

    def _at_commit(self, source: Source) -> str:
        """The address with a commit in place of its revision, and all else as the user wrote it."""
        place = hub_address(source.address)
        if place.is_pinned and not self._upgrade:
            return source.address
        branch = None if place.is_pinned else place.revision
        commit = self._resolve_commit(place._replace(revision=branch, path=""))
        repository = source.address.removesuffix(place.path).removesuffix("/")
        address = f"{repository.partition('@')[0]}@{commit}{source.address[len(repository) :]}"
        self._set(source, "source", place.revision, commit, written=address)
        return address

    def _data_hashes(self, pinned: ModelConfig, model: ModelConfig) -> dict[str, str]:
        """A graph's hash does not cover the data files that are fetched from beside it."""
        (resolved,) = resolve(self._project, [pinned], is_pinning=True)
        hashes = dict(pinned.data_sha256)
        for name, blob in {**resolved.companions, **resolved.data}.items():
            fetched = resolved.fetched[blob]
            remote = fetched.remote
            lacks_hash = remote and remote.kind == "url" and not remote.sha256
            if lacks_hash or (name in model.data_sha256 and fetched.sha256):
                hashes[name] = str(fetched.sha256)
        for name in {**model.data_sha256, **hashes}:
            old, new = model.data_sha256.get(name), hashes.get(name)
            self._set(model.source, f"data-sha256.{name}", old, new, written=hashes)
        return hashes

    def _licence(self, model: ModelConfig, new: Source) -> str | None:
        """The licence for a model at a new commit. One that the user chose is never replaced."""
        before, written = hub_address(model.source.address), model.license
        is_upgrade = bool(written) and before.is_pinned
        try:
            stated = self._stated_licence(hub_address(new.address))
        except WeightsError as error:
            if is_upgrade:
                problem = f"its licence may have changed. {error}"
                raise config_error([(model.where, problem)]) from None
            self.warnings.append(f"{model.where}: its licence was not looked up. {error}")
            return written
        if not written and not stated:
            self.warnings.append(f"{model.where}: its card has no licence. Add `license`.")
        if not written or _is_same_licence(written, stated):
            return written or stated or None
        problem = f"`license` is {written}, but the card of the new commit says {stated or 'none'}."
        if not is_upgrade:
            if stated:
                self.warnings.append(f"{model.where}: {problem} Check it.")
            return written
        with suppress(WeightsError):
            if (earlier := self._stated_licence(before)) == stated:
                return written  # The user has overruled this card before.
            if stated and _is_same_licence(written, earlier):
                return stated
        fix = f"Correct or remove `license`. To keep it, write the source yourself: {new.address}"
        raise config_error([(model.where, f"{problem} {fix}")])

    def _stated_licence(self, place: HubAddress) -> str:
        """The hub writes SPDX identifiers in lower case, and has some names of its own."""
        names = self._card_licences(place._replace(path=""))
        names = [spdx_expression(name) or " ".join(name.split()) for name in names]
        return " AND ".join(f"({n})" if " OR " in n and len(names) > 1 else n for n in names)

    def _set(
        self, source: Source, key: str, old: str | None, new: str | None, written: object = None
    ) -> None:
        """Record a change to the entry that has this source. `written` is the key's whole value."""
        if old != new:
            where = source.where
            entry = replace(where, key=where.key.removesuffix(".source"))
            value = new if written is None else written
            self._new_values.setdefault(entry, {})[key.partition(".")[0]] = value
            self.changes.append(Change(where.file, f"{entry.key}.{key}", old, new))


def _is_same_licence(first: str, second: str) -> bool:
    return len({(spdx_expression(name) or name).casefold() for name in (first, second)}) == 1

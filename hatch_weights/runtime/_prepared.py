"""Find the entry that has a graph prepared, or build it.

The graphs of a model are prepared together, so that they store their common weights once. Each is
found by its own bytes and its data's, whatever its name and however it is reached.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, TypedDict

from . import _entry
from ._entry import Entry
from ._files import ModelFiles
from ._graph import file_of
from ._key import RECIPE, cpu_key, runtime_key, settings_key
from ._message import Message
from ._options import DATA_FOLDER, Options, Source
from ._shared import cache, manifest, memory
from ._shared.disk import below, is_in_memory
from ._shared.errors import CacheUnavailableError, WeightsError, warn_once
from ._shared.manifest import fingerprint
from ._source import Locator, installed_sample, is_at_least, with_real_locations

_WORTH_PREPARING = 8 << 20
_LONG_WAIT = 60  # Seconds.


def is_worth_preparing(model: ModelFiles) -> bool:
    """Whether this model is prepared unless the caller asks for another mode."""
    return bool(model.data) or model.listing["weight_bytes"] >= _WORTH_PREPARING


def unprepared(model: ModelFiles, cause: Exception) -> WeightsError:
    """The error for a caller who asked for a prepared model and no other."""
    return WeightsError(f"Model {model.name!r} cannot be prepared. {cause}")


def name_in(record: _entry.Record, model: ModelFiles, graph: str) -> str | None:
    """The name under which a prepared entry has this graph, if it has it."""
    outcomes = record["details"]["graphs"].items()
    return next((name for name, each in outcomes if _is_made_from(each, model, graph)), None)


def _is_made_from(outcome: Outcome, model: ModelFiles, graph: str) -> bool:
    data = {location: model.hashes.get(file_of(graph, location)) for location in outcome["data"]}
    return outcome["source"] == model.hashes[graph] and outcome["data"] == data


class Outcome(TypedDict, total=False):
    """What an entry's record says of one graph."""

    source: str  # The SHA-256 of the graph that it was made from.
    data: dict[str, str]  # That of each data file of that graph, by its location.
    cpu: str | None  # The only CPUs that this outcome holds for, unless it holds for all.
    # If the graph is prepared:
    is_private: bool  # Whether a session on it is mostly private even so.
    shared_bytes: int
    rewritten: list[str]  # The source's initializers that the optimizer may have merged.
    sample: str  # As `installed_sample` gave it.
    # If it was refused:
    reason: str
    memory: int | None  # If memory was the cause: how much must be available to try again.
    limits: list[int]  # The resource limits of the process that tried.


class Found(NamedTuple):
    """An entry that has prepared a graph, or has refused to."""

    entry: Entry
    name: str  # Of the graph in the entry.

    @property
    def outcome(self) -> Outcome:
        outcome: Outcome = self.entry.record["details"]["graphs"][self.name]
        return outcome

    @property
    def data(self) -> Path:
        """The file with the graph's packed and rewritten weights."""
        name = file_of(self.name, self.entry.record["details"]["data_name"])
        return below(self.entry.folder, name)

    def source(self, model: ModelFiles, graph: str) -> Source:
        """The prepared graph, changed to name the files where they are now."""
        encoded = below(self.entry.folder, self.name).read_bytes()
        if not model.data:  # All its weights are in the entry, where it names them already.
            return Source(encoded, {DATA_FOLDER: str(self.data.resolve().parent)})
        locator = Locator(model, graph, [self.data])
        source = with_real_locations(Message.parse(encoded), locator.span)
        if installed_sample(source, self.data) != self.outcome["sample"]:
            model.check_hashes(model.data)
        return source

    def check_files_written_since(self, model: ModelFiles) -> None:
        """A manifest's hashes hold for the files as they were installed, and users may edit those.

        An image keeps modification times, so its start still hashes nothing.
        """
        made_or_checked, installed = self.entry.folder.stat(), model.store.status(manifest.NAME)
        since = max(made_or_checked.st_mtime_ns, installed.stamp.modified if installed else 0)
        if names := [name for name in model.weights if model.statuses[name].stamp.modified > since]:
            model.check_hashes(names)
            with suppress(OSError):  # The cache may be read-only.
                os.utime(self.entry.folder)


class Preparation:
    """The entries for one model, one onnxruntime and one set of options.

    If the caller `insists`, a refusal that the cache remembers is put to the test again, and a
    cache in RAM is filled whatever that costs. Every method raises CacheUnavailableError where the
    model has to do without the cache.
    """

    def __init__(self, model: ModelFiles, options: Options, *, insists: bool) -> None:
        if not is_at_least(options.ort, 1, 21):
            raise CacheUnavailableError(
                f"onnxruntime {options.ort.__version__} cannot save prepacked weights. "
                "Upgrade to 1.21 or later."
            )
        if not options.is_cacheable:
            raise CacheUnavailableError(
                "These SessionOptions bring weights or providers of their own, or save the model, "
                "which a cached model cannot honour. Leave those out to share the weights."
            )
        self.model, self.options, self.insists = model, options, insists
        self.settings = settings_key(options)
        content = fingerprint({name: model.hashes[name] for name in model.weights})
        # The settings come first, so that a search has to read only the entries that have them.
        self.key = self.settings[:8] + content[8:]
        version = model.fingerprint, runtime_key(options.ort)
        self.user = model.user(["prepared", str(options.ort.__file__)], version)

    @cached_property
    def cpu(self) -> str:
        return cpu_key(self.options.ort)

    def graph(self, graph: str) -> Found:
        """The entry in which this graph is prepared."""
        found = self._find_or_build(partial(self._find_graph, graph), for_folder=False)
        if "reason" in found.outcome:
            raise CacheUnavailableError(found.outcome["reason"])
        self._warn_if_private(graph, found.outcome)
        return found

    def folder(self) -> Entry:
        """An entry with all the graphs under their own names, and with no file of another model."""
        entry = self._find_or_build(self._find_folder, for_folder=True).entry
        outcomes = entry.record["details"]["graphs"]
        if all("reason" in outcome for outcome in outcomes.values()):
            raise CacheUnavailableError(outcomes[self.model.graphs[0]]["reason"])
        if not entry.record["files"].keys() >= set(self.model.data):
            self.refuse_cache_in_memory()
        for graph, outcome in outcomes.items():
            self._warn_if_private(graph, outcome)
        return entry

    def refuse_cache_in_memory(self) -> None:
        """For an entry that would hold weights twice, once as they are and once packed."""
        if not self.insists and is_in_memory(cache.path_for(self.key).parent):
            raise CacheUnavailableError(
                f"The cache {cache.root()} is in RAM, where this model would take more memory than "
                f"it saves. Set {cache.VARIABLE} to a folder on a disk."
            )

    def _find_or_build(self, find: Callable[[], list[Found]], *, for_folder: bool) -> Found:
        """`find` gives the outcomes for the graphs that the caller needs, all from one entry."""
        path = cache.path_for(self.key)
        try:
            found = find()
            if found and not self._is_worth_retrying(found):
                return found[0]
            # Let go of the refusals, whose leases would keep their entry from being replaced.
            stale, found = [each.entry.record for each in found], []
            started = time.monotonic()
            with cache.writing(path):
                latest = [each.entry.record for each in find()]
                if not latest and time.monotonic() > started + _LONG_WAIT:
                    # Otherwise each waiting worker would sit through the same failure in its turn.
                    raise CacheUnavailableError("Another process has just failed to prepare it.")
                if not latest or latest == stale:  # No other process has done it meanwhile.
                    with suppress(BlockingIOError):  # A process still uses the present entry.
                        _builder()(self, for_folder=for_folder)
                if found := find():
                    return found[0]
        except OSError as error:
            raise cache.unwritable(path.parent, error) from None
        except MemoryError:
            raise CacheUnavailableError("Memory ran out. The next start tries again.") from None
        raise CacheUnavailableError(f"{path} is damaged and in use. Restart its processes.")

    def _entries(self) -> Iterator[Entry]:
        """The entries with these settings. Those that this very model would make come first."""
        paths = (path for path in cache.entries(self.settings[:8]) if not path.suffix)
        for path in sorted(paths, key=lambda path: cache.key_of(path) != self.key):
            entry = Entry.find(path)
            is_prepared = entry and entry.record["kind"] == "prepared"
            if entry and is_prepared and entry.record["details"]["settings"] == self.settings:
                yield entry

    def _is_usable(self, found: Found) -> bool:
        """Whether an outcome holds for this CPU, and its graph is undamaged."""
        if found.outcome["cpu"] and found.outcome["cpu"] != self.cpu:
            return False
        path, record, lease = found.entry
        if "reason" in found.outcome or _entry.is_intact(path, record, [found.name]):
            return True
        lease.release()
        with suppress(OSError), cache.writing(path, wait=False):
            cache.discard(path, is_damaged=True)
        return False

    def _find_graph(self, graph: str) -> list[Found]:
        refusals = []
        for entry in self._entries():
            name = name_in(entry.record, self.model, graph)
            if name and self._is_usable(found := Found(entry, name)):
                if "reason" not in found.outcome:
                    return [found]
                refusals.append(found)
        return sorted(refusals, key=lambda each: cache.age(each.entry.path))[:1]

    def _find_folder(self) -> list[Found]:
        model = self.model
        for entry in self._entries():
            details, files = entry.record["details"], entry.record["files"]
            copies = {name: files[name]["sha256"] for name in files.keys() - details["made"]}
            found = [Found(entry, graph) for graph in model.graphs]
            if (
                details["graphs"].keys() == set(model.graphs)
                and copies.items() <= model.hashes.items()
                and all(_is_made_from(each.outcome, model, each.name) for each in found)
                and all(map(self._is_usable, found))
            ):
                return found
        return []

    def _is_worth_retrying(self, found: list[Found]) -> bool:
        def may_pass_now(each: Found) -> bool:
            needed, limits = each.outcome["memory"], each.outcome["limits"]
            has_room = needed and (memory.available_memory() or 0) >= needed
            is_old = not each.entry.record["files"] and cache.age(each.entry.path) > cache.DAY
            return bool(has_room or is_old or limits != resource_limits())

        refusals = [each for each in found if "reason" in each.outcome]
        return (self.insists and len(refusals) == len(found)) or any(map(may_pass_now, refusals))

    def _warn_if_private(self, graph: str, outcome: Outcome) -> None:
        title = f"Model {self.model.name!r}: {graph}"
        if "reason" in outcome:
            warn_once(f"{title} is left unprepared. {outcome['reason']}")
        elif outcome["is_private"]:
            warn_once(
                f"{title} mostly holds memory that processes cannot share, since onnxruntime does "
                "not save the packed form of all its weights. Quantized convolutions are the "
                "usual cause."
            )


def _builder() -> Callable[..., None]:
    """Only a first start imports the code that prepares. By then the app may have been upgraded."""
    with suppress(Exception):
        from ._prepare import publishing, steps

        if steps.RECIPE == RECIPE:
            return publishing.build_entry
    raise CacheUnavailableError("The app was replaced while in use. Restart it.")


def resource_limits() -> list[int]:
    """The limits of this process that can make onnxruntime fail."""
    if sys.platform == "win32":
        return []
    else:  # noqa: RET505 (mypy follows platforms only through branches)
        import resource

        kinds = resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_FSIZE
        return [resource.getrlimit(kind)[0] for kind in kinds]

"""Fetch, verify and scan everything that models.yaml lists, and report every problem at once."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from .. import _names
from .._config.kinds import Problems
from .._config.load import report
from .._config.model import Config
from .._config.model import ModelConfig
from .._config.model import Where
from .._convert import formats
from .._convert.scan import scan
from .._convert.structure import ScannedModel
from .._sources.fetcher import Fetched
from .._sources.fetcher import Fetcher
from .._paths import ProjectFolder
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.errors import suggestion
from ..runtime._shared.units import format_size


@dataclass(frozen=True)
class Resolved:
    config: ModelConfig
    model: ScannedModel
    graph: Fetched
    data: Mapping[str, Fetched]  # By location.
    companions: Mapping[str, Fetched]  # By name in the model's folder.
    patterns: Mapping[str, list[str]]
    warnings: tuple[str, ...]

    @property
    def weights(self) -> list[Fetched]:
        return [self.graph, *self.data.values()]


def resolve(tree: ProjectFolder, config: Config) -> list[Resolved]:
    problems: Problems = []
    found = [_resolve(tree, config, model, problems) for model in config.models]
    if problems:
        raise report(problems)
    return [resolved for resolved in found if resolved]


@contextmanager
def _noting(problems: Problems, where: Where) -> Iterator[None]:
    try:
        yield
    except WeightsError as error:
        problems.append((where, str(error)))


def _resolve(tree: ProjectFolder, config: Config, entry: ModelConfig, problems: Problems) -> Resolved | None:
    fetcher = Fetcher(tree, posixpath.dirname(config.file), entry)
    model = None
    with _noting(problems, entry.source.where):
        graph = fetcher.one(entry.source)
        model = scan(graph.file, partial(fetcher.data_file, graph))
    own = [graph, *fetcher.data.values()] if model else []
    companions = _companions(fetcher, entry, own, problems)
    if not model:
        return None

    for location in sorted(entry.data_sha256.keys() - fetcher.data.keys()):
        hint = suggestion(location, fetcher.data) or " Remove it."
        problems.append(
            (entry.where, f"data-sha256: the model has no data file {location!r}.{hint}")
        )
    threshold = config.policy.threshold
    if entry.externalize == "never" and not entry.reason and model.size >= threshold:
        message = (
            f"{graph.file.name} is {format_size(model.size)}, at or over the threshold of "
            f"{format_size(threshold)}, so `externalize: never` needs a `reason`. "
            "Add one, or let the model be externalized."
        )
        problems.append((entry.where, message))
    warnings = (_unpinned_warning(entry, fetcher.unpinned),) if fetcher.unpinned else ()
    return Resolved(entry, model, graph, fetcher.data, companions, fetcher.patterns, warnings)


def _companions(
    fetcher: Fetcher, entry: ModelConfig, own: list[Fetched], problems: Problems
) -> dict[str, Fetched]:
    companions: dict[str, Fetched] = {}
    weights = {fetched.file.identity for fetched in own}
    for source in entry.files:
        with _noting(problems, source.where):
            for name, fetched in fetcher.companions(source):
                file = fetched.file
                if file.identity in weights:  # A glob can match the model itself.
                    continue
                if problem := _names.unsafe_path(name):
                    raise WeightsError(
                        f"{file.name} would ship as {name!r}, which is unsafe as a file name: "
                        f"{problem}. Rename it, or give it a `name`."
                    )
                if verdict := formats.lfs_pointer(formats.head_of(file)):
                    raise WeightsError(f"{file.name} {verdict}")
                other = companions.setdefault(name, fetched).file
                if other.path != file.path:
                    raise WeightsError(
                        f"{other.name} and {file.name} would both ship as {name!r}. "
                        "Give one of them another `name`."
                    )
    return companions


def _unpinned_warning(entry: ModelConfig, hashes: Mapping[str, str]) -> str:
    lines = "".join(f"\n      {location!r}: {digest}" for location, digest in hashes.items())
    return (
        f"{entry.where}: sha256 covers only the graph, so a change in its remote data would go "
        f"unnoticed. To pin the data, add:\n    data-sha256:{lines}"
    )

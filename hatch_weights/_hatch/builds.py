"""The steps of a wheel, editable or sdist build, in the order that the hook takes them."""

from __future__ import annotations

import zipfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from .._archive import wheel
from .._archive.publish import publishing
from .._archive.reading import scan_member
from .._build import editable, members, sources
from .._build.plan import plan_models
from .._build.resolve import resolve
from .._checks.rules import PYPI_LIMIT, Candidate, oversized
from .._config.model import Config
from .._paths import ProjectFolder
from .._progress import Progress
from ..runtime._shared.disk import stamp_of
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.units import format_size
from . import selection
from .project import read_config, undeclared_dependencies


def start_build(builder: Any, settings: Mapping[str, Any], version: str) -> Build:
    kind: type[Build] = EditableBuild if version == "editable" else WheelBuild
    if builder.PLUGIN_NAME == "sdist":
        kind = SdistBuild
    return kind(builder, *read_config(builder.root, settings))


class Build(ABC):
    is_released = True

    def __init__(self, builder: Any, tree: ProjectFolder, config: Config) -> None:
        self.builder = builder
        self.tree = tree
        self.config = config
        self.models = resolve(tree, config)
        self.warnings: list[str] = []
        self._written: tuple[int, ...] | None = None

    @abstractmethod
    def summary(self) -> list[str]: ...

    @abstractmethod
    def select(self) -> None:
        """Adjust and check the files that Hatchling is about to ship."""

    @abstractmethod
    def _extend(self, base: Path, output: IO[bytes], name: str) -> None: ...

    def write(self, base: Path, target: Path) -> None:
        """Write the artifact that Hatchling made, with the models added, as `target`."""
        try:
            with publishing(target) as output:
                self._extend(base, output, target.name)
        except (OSError, zipfile.BadZipFile) as error:
            cause = getattr(error, "strerror", None) or error
            raise WeightsError(
                f"{target} cannot be written: {cause}. Check the space and permissions there."
            ) from None
        self._written = stamp_of(target.stat())

    def finish(self, artifact: Path) -> None:
        if stamp_of(artifact.stat()) != self._written:
            # Another hook has rewritten it, and so has undone the alignment or added files.
            aside = artifact.rename(artifact.with_name(f".{artifact.name}.base"))
            try:
                self.write(aside, artifact)
            finally:
                aside.unlink()
        size = artifact.stat().st_size
        if self.is_released and size > PYPI_LIMIT:
            self.warnings.append(
                f"{artifact.name} is {format_size(size)}, over PyPI's default limit of 100 MiB for "
                "a file. Ask PyPI to raise it, or publish to an index of your own."
            )

    def _select(self, others: list[Path]) -> list[selection.Selected]:
        weights = [fetched.file for model in self.models for fetched in model.weights]
        return selection.select(self.builder, weights, others)

    def _companions(self) -> list[Path]:
        return [f.file.path for model in self.models for f in model.companions.values()]

    def _unlisted(self, files: list[selection.Selected]) -> str | None:
        found = selection.candidates(files, self.tree.locate(self.config.file).parent)
        return oversized(found, self.config.policy.threshold)


class WheelBuild(Build):
    def __init__(self, builder: Any, tree: ProjectFolder, config: Config) -> None:
        super().__init__(builder, tree, config)
        self.plans = plan_models(self.models, config.policy)
        self.warnings += [warning for plan in self.plans for warning in plan.warnings]
        self.warnings += undeclared_dependencies(builder)
        self.package = ""
        self._checked: set[str] = set()

    def summary(self) -> list[str]:
        return [plan.summary() for plan in self.plans]

    def select(self) -> None:
        files = self._select([path for path in self._companions() if path.suffix != ".py"])
        self._checked = {file.name for file in files}
        self.package = selection.find_package(self.config, self._checked)
        if self.is_released and (error := self._unlisted(files)):
            raise WeightsError(error)

    def _add(self, writer: wheel.WheelWriter) -> None:
        members.add_weights(writer, members.folder_of(self.package), self.plans, self.config.policy)

    def _extend(self, base: Path, output: IO[bytes], name: str) -> None:
        total = sum(content.size for plan in self.plans for content in plan.files.values())
        with Progress(name, total) as progress, wheel.extending(base, output, progress) as writer:
            self._add(writer)
            self._checked.update(writer.rows)
        if self.is_released:
            self._check_late_members(base)
            self.check_size(name, output.tell())

    def _check_late_members(self, base: Path) -> None:
        """Hold shared data, and what other hooks added, to the policy too."""
        with zipfile.ZipFile(base) as archive:
            late = [
                Candidate(name, name, info.file_size, partial(scan_member, archive, name))
                for info in archive.infolist()
                if (name := info.filename) not in self._checked
            ]
            if error := oversized(late, self.config.policy.threshold):
                raise WeightsError(error)

    def check_size(self, name: str, size: int) -> None:
        limit = self.config.policy.max_wheel_size
        if limit and size > limit:
            raise WeightsError(
                f"{self.config.file}: policy.max-wheel-size: {name} would be {format_size(size)} "
                f"({size:,} bytes), over the limit of {format_size(limit)} ({limit:,} bytes). "
                "Ship smaller models, try `compression: deflate`, or raise the limit."
            )


class EditableBuild(WheelBuild):
    is_released = False

    def _add(self, writer: wheel.WheelWriter) -> None:
        project = self.builder.metadata.core.name
        # The installer unpacks this wheel at once, so compressing it would only cost time.
        policy = replace(self.config.policy, compression="store")
        members.add_weights(writer, editable.folder_of(project), self.plans, policy)
        editable.add_redirection(writer, project, self.package, self.tree, self.config, self.models)


class SdistBuild(Build):
    def __init__(self, builder: Any, tree: ProjectFolder, config: Config) -> None:
        super().__init__(builder, tree, config)
        self._members = sources.sdist_members(tree, config, self.models)
        self.warnings += [
            f"{source.where}: the sdist lists this as {source.public}, without credentials. "
            "A build from it needs the download cache or ~/.netrc."
            for source in sources.private_sources(config)
        ]

    def summary(self) -> list[str]:
        return [
            f"{model.config.name}: {format_size(model.model.size)}, "
            + ("source included" if model.graph.local else "downloaded when the wheel is built")
            for model in self.models
        ]

    def select(self) -> None:
        files = self._select([self.tree.locate(self.config.file), *self._companions()])
        # An sdist is not installed, and holds even the listed models unconverted.
        if warning := self._unlisted(files):
            self.warnings.append(f"in the sdist, {warning}")

    def _extend(self, base: Path, output: IO[bytes], name: str) -> None:
        from .._archive import sdist

        total = sum(content.size for content in self._members.values())
        with Progress(name, total) as progress:
            sdist.extend(base, output, self._members, self.config.policy.compression, progress)

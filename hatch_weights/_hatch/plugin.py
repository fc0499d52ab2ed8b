"""The build hook. Every Hatch build on a machine imports this, so the rest is imported late."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

if TYPE_CHECKING:
    from .builds import HookedBuild


class WeightsBuildHook(BuildHookInterface):  # type: ignore[type-arg]
    """The hook that [tool.hatch.build.hooks.weights] turns on."""

    PLUGIN_NAME = "weights"

    _build: HookedBuild | None = None

    def dependencies(self) -> list[str]:
        """The extra build requirements that models.yaml calls for."""
        from .. import WeightsError
        from .project import build_requirements, read_project

        try:
            project = read_project(Path(self.root), self.config, None)
            return build_requirements(project, is_wheel=self.target_name == "wheel")
        except WeightsError:
            return []  # `initialize` reports it.

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Plan the models, before Hatchling builds the artifact."""
        if self.target_name not in ("sdist", "wheel"):
            return
        from .builds import HookedBuild

        with self._reporting():
            builder = self.build_config.builder
            self._build = HookedBuild(builder, self.config, version, self._reporting)
        for line in self._build.summary:
            self.app.display_info(line)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        """Complete the artifact, and print the build's notes and warnings."""
        if self._build:
            built = self._build.finish(Path(artifact_path))
            for line in (*built.notes, *map(str, built.artifacts[:-1])):
                self.app.display_info(line)
            for warning in built.warnings:
                self.app.display_warning(f"warning: {warning}")

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        from .. import WeightsError

        try:
            yield
        except WeightsError as error:
            # Remove an earlier build of this wheel, so that it is not released by mistake.
            pattern = f"{self.build_config.builder.artifact_project_id}-py*-none-any.whl"
            for stale in Path(self.directory).glob(pattern) if self.target_name == "wheel" else ():
                with suppress(OSError):  # Windows refuses while it is open.
                    stale.unlink()
            self.app.abort(str(error))

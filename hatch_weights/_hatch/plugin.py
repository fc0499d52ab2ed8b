"""The build hook. Every Hatch build on a machine imports this, so the rest is imported late."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

if TYPE_CHECKING:
    from .interception import Interception


class WeightsBuildHook(BuildHookInterface):  # type: ignore[type-arg]
    """The hook that [tool.hatch.build.hooks.weights] turns on."""

    PLUGIN_NAME = "weights"

    _interception: Interception | None = None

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
        from .._release import source_hashes
        from .project import read_project

        builder = self.build_config.builder
        with self._reporting():
            project = read_project(Path(self.root), self.config, builder.metadata.name)
            if self.target_name == "wheel" and version != "editable":
                source_hashes.start_early(project)  # It runs during the imports below.
            from .builds import editable_build, sdist_build, wheel_build
            from .interception import Interception

            wheel = editable_build if version == "editable" else wheel_build
            build = (wheel if self.target_name == "wheel" else sdist_build)(project, builder)
        self._interception = Interception(builder, build, self._reporting)
        for line in build.summary:
            self.app.display_info(line)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        """Complete the artifact, and print the build's notes and warnings."""
        if self._interception:
            built = self._interception.finish(Path(artifact_path))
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
            self.app.abort("\n".join([*self._set_earlier_wheels_aside(), str(error)]))

    def _set_earlier_wheels_aside(self) -> Iterator[str]:
        """Move the wheels of this version that this machine may have built, and name the others."""
        from packaging.tags import sys_tags

        from .._archive.atomic import set_aside

        # After a failed sdist they all stay, since the hook cannot tell if a wheel was asked for.
        own = tuple(f"{tag}.whl" for tag in sys_tags() if self.target_name == "wheel")
        project = self.build_config.builder.artifact_project_id
        for path in sorted(Path(self.directory).glob(f"{project}-*.whl")):
            if path.name.endswith(own):
                yield set_aside(path)
            else:
                yield f"{path} is from an earlier build."

"""Hand one of Hatchling's builds over to `build_wheel` or `build_sdist`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from .._archive.reading import WheelFile
from .._build import sdist
from .._build.editable import build_editable_wheel, plan_editable
from .._build.sdist_plan import plan_sdist
from .._build.sources import path_key, withheld_members
from .._build.wheel import BuildResult, build_wheel, plan_project, resolve_release
from .._measure.build_step import run_model_tests
from ..runtime._shared.disk import Stamp, stamp_of
from .interception import Interception, shared_files
from .project import read_project, wheel_needs


class HookedBuild:
    """One artifact, from the hook's `initialize` to its `finalize`."""

    def __init__(
        self,
        builder: Any,
        settings: Mapping[str, Any],
        version: str,
        reporting: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._builder = builder
        self._is_editable = version == "editable"
        self._reporting = reporting
        self._project = project = read_project(Path(builder.root), settings, builder.metadata.name)
        self._built: tuple[BuildResult, Stamp] | None = None
        if builder.PLUGIN_NAME == "sdist":
            self._resolved = resolve_release(project, project.models_to_build)
            self.summary = list(map(sdist.summary, self._resolved))
            self._needs = wheel_needs(builder)
        else:
            self._models = (plan_editable if self._is_editable else plan_project)(project)
            self.summary = [model.summary() for model in self._models]
        self._interception = Interception(builder, self._withheld, self._publish)

    def finish(self, artifact: Path) -> BuildResult:
        """Return the result, and first add the models if the artifact in dist/ is not our own.

        That happens if Hatchling put it there itself, or if another hook has since rewritten it.
        """
        self._interception.end()
        if self._built is None or self._built[1] != stamp_of(artifact.stat()):
            self._publish(artifact, artifact)
        assert self._built
        return self._built[0]

    def _withheld(self, origins: Mapping[str, Path]) -> set[str]:
        project = self._project
        with self._reporting():
            if self._builder.PLUGIN_NAME == "sdist":
                return plan_sdist(project, self._resolved, self._needs, origins).dropped
            moved = {path_key(project.folder.root / name) for name in project.files_of_model_wheels}
            withheld = withheld_members(self._models, origins, keeps_paths=not self._is_editable)
            return withheld | {name for name, path in origins.items() if path_key(path) in moved}

    def _publish(self, base: Path, target: Path) -> None:
        with self._reporting():
            try:
                built = self._build(base, target)
            except BaseException:
                if base == target:  # Do not leave an artifact without its weights in dist/.
                    with suppress(OSError):
                        target.unlink()
                raise
        self._built = built, stamp_of(os.stat(target))

    def _build(self, base: Path, target: Path) -> BuildResult:
        project, origins = self._project, self._interception.origins()
        if self._builder.PLUGIN_NAME == "sdist":
            return sdist.build_sdist(project, self._resolved, self._needs, base, origins, target)
        with WheelFile.at(base) as wheel:
            stem = wheel.record.filename.removesuffix(".dist-info/RECORD")
            shared = shared_files(self._builder, stem)
            origins = {**origins, **shared}
            if self._is_editable:
                return build_editable_wheel(self._models, project, wheel, origins, target)
            return build_wheel(
                self._models, project.config, wheel, origins, target, project, run_model_tests
            )

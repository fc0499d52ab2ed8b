"""Take part in a build between `initialize` and `finalize`, where Hatchling offers no hook.

Left alone, Hatchling compresses any source model that lies in the package, puts an artifact
without the weights in dist/, and only then runs each hook's `finalize`. A kill, or an error in
another hook, would leave it there. So the builder's public list of files is filtered, and one
internal is patched: `replace_file`, the call that moves the artifact into dist/.

Both only make a build faster and safer. If a later Hatchling makes neither call, `finalize` still
completes the artifact from what it finds in dist/.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from .._release.release import BuildResult
from ..runtime._shared.disk import Stamp, stamp_of
from .builds import Build
from .selection import by_member, member_of, selected_files


class Interception:
    """Keeps members out of Hatchling's artifact, and takes the artifact before it reaches dist/."""

    def __init__(
        self, builder: Any, build: Build, reporting: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """`reporting` goes around each step of `build`, and turns its errors into Hatch's."""
        self._builder = builder
        self._release = build
        self._reporting = reporting
        self._origins: dict[str, Path] | None = None  # With the withheld members.
        self._built: tuple[BuildResult, Stamp] | None = None
        self._module = vars(sys.modules[f"hatchling.builders.{builder.PLUGIN_NAME}"])
        self._replace_file = self._module.get("replace_file")
        builder.recurse_included_files = self._recurse_included_files

    def finish(self, artifact: Path) -> BuildResult:
        """Leave Hatchling as it was, and add the models if the artifact in dist/ is not our own.

        That happens if Hatchling put it there itself, or if another hook has since rewritten it.
        """
        vars(self._builder).pop("recurse_included_files", None)
        if self._replace_file:
            self._module["replace_file"] = self._replace_file
        if self._built and self._built[1] == stamp_of(artifact.stat()):
            return self._built[0]
        with self._reporting():
            try:
                return self._write(artifact, artifact)
            except BaseException:
                with suppress(OSError):  # Do not leave an artifact without its weights in dist/.
                    artifact.unlink()
                raise

    def _recurse_included_files(self) -> Iterator[Any]:
        files = list(type(self._builder).recurse_included_files(self._builder))
        self._origins = by_member(files)
        with self._reporting():
            withheld = self._release.withheld(self._origins)
        yield from (file for file in files if member_of(file) not in withheld)
        # Patch this last, so that a build which stops earlier leaves Hatchling as it was.
        if self._replace_file:
            self._module["replace_file"] = self._publish_instead

    def _publish_instead(self, temporary: str, target: str) -> None:
        self._module["replace_file"] = self._replace_file
        try:
            with self._reporting():
                built = self._write(Path(temporary), Path(target))
            self._built = built, stamp_of(Path(target).stat())
        finally:
            Path(temporary).unlink(missing_ok=True)

    def _write(self, base: Path, target: Path) -> BuildResult:
        origins = selected_files(self._builder) if self._origins is None else self._origins
        return self._release.write(base, origins, target)

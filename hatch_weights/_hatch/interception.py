"""Take part in a build between `initialize` and `finalize`, where Hatchling offers no hook.

Left alone, Hatchling compresses any source model that lies in the package, puts an artifact
without the weights in dist/, and only then runs each hook's `finalize`. A kill, or an error in
another hook, would leave it there. So the builder's public list of files is filtered, and one
internal is patched: `replace_file`, the call that moves the artifact into dist/.

Both only make a build faster and safer. If a later Hatchling makes neither call, `finalize` still
completes the artifact from what it finds in dist/.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any


class Interception:
    """Keeps members out of Hatchling's artifact, and takes the artifact before it reaches dist/."""

    def __init__(
        self,
        builder: Any,
        withheld: Callable[[Mapping[str, Path]], Container[str]],
        publish: Callable[[Path, Path], None],
    ) -> None:
        """`withheld(origins)` names members to leave out. `publish` replaces `replace_file`."""
        self._builder = builder
        self._withheld = withheld
        self._publish = publish
        self._origins: dict[str, Path] | None = None
        self._module = vars(sys.modules[f"hatchling.builders.{builder.PLUGIN_NAME}"])
        self._replace_file = self._module.get("replace_file")
        builder.recurse_included_files = self._recurse_included_files

    def origins(self) -> dict[str, Path]:
        """The project's file behind each member of the artifact, the withheld ones included."""
        if self._origins is None:
            self._origins = selected_files(self._builder)
        return self._origins

    def end(self) -> None:
        """Leave Hatchling as it was."""
        vars(self._builder).pop("recurse_included_files", None)
        if self._replace_file:
            self._module["replace_file"] = self._replace_file

    def _recurse_included_files(self) -> Iterator[Any]:
        files = list(type(self._builder).recurse_included_files(self._builder))
        self._origins = _by_member(files)
        withheld = self._withheld(self._origins)
        yield from (file for file in files if _member_of(file) not in withheld)
        # Patch this last, so that a build which stops earlier leaves Hatchling as it was.
        if self._replace_file:
            self._module["replace_file"] = self._publish_instead

    def _publish_instead(self, temporary: str, target: str) -> None:
        self._module["replace_file"] = self._replace_file
        try:
            self._publish(Path(temporary), Path(target))
        finally:
            Path(temporary).unlink(missing_ok=True)


def selected_files(builder: Any) -> dict[str, Path]:
    """The files that Hatchling selects, by member, without those that hooks have yet to make."""
    config = builder.config
    forced = {s: target for s, target in config.get_force_include().items() if os.path.exists(s)}
    return _by_member(
        [*builder.recurse_selected_project_files(), *builder.recurse_forced_files(forced)]
    )


def shared_files(builder: Any, stem: str) -> dict[str, Path]:
    """The files that a wheel gets outside its packages, by member. `stem` is NAME-VERSION."""
    config = builder.config
    tables = {
        f"{stem}.data/data": config.shared_data,
        f"{stem}.data/scripts": config.shared_scripts,
        f"{stem}.dist-info/extra_metadata": config.extra_metadata,
    }
    return {
        f"{folder}/{name}": path
        for folder, table in tables.items()
        for name, path in _by_member(builder.recurse_explicit_files(table)).items()
    }


def _by_member(files: Iterable[Any]) -> dict[str, Path]:
    return {_member_of(file): Path(file.path) for file in files}


def _member_of(file: Any) -> str:
    return str(file.distribution_path).replace(os.sep, "/")

"""The facts about an app's project that a build needs."""

from __future__ import annotations

import json
import os
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from .._config import paths
from .._config.model import Config, ModelConfig, Policy
from ..runtime._shared import manifest
from ..runtime._shared.errors import WeightsError

# The key under which an sdist's `paths.PINS` file lists `Project.files_of_model_wheels`.
MOVED_FILES = "_moved_files"


@dataclass(frozen=True)
class Project:
    """A project's folder with its models.yaml."""

    folder: paths.ProjectFolder
    config: Config
    name: str | None  # Normalized. None if only running setup.py could tell.

    @classmethod
    def in_memory(cls, models: Iterable[ModelConfig], policy: Policy, label: str) -> Project:
        """A project in the current folder that has no models.yaml. `label` is a file's name."""
        config = Config(tuple(models), policy, label)
        return cls(paths.ProjectFolder(Path.cwd(), may_be_sdist=False), config, None)

    @cached_property
    def pinned(self) -> dict[str, manifest.ModelEntry]:
        """In an unpacked sdist: the entries of the models whose wheels were made with it."""
        names = (model.name for model in self.config.models if model.wheel)
        entries = {name: self._pins[name] for name in names if name in self._pins}
        for entry in entries.values():
            if "tensors" in entry:  # The sdist is from a release that wrote format 2.
                manifest.migrate_entry_of_format_2(entry)
        return entries

    @property
    def files_of_model_wheels(self) -> list[str]:
        """In an unpacked sdist: the files that the backend needs, but that a model wheel ships."""
        return list(map(str, self._pins.get(MOVED_FILES, ())))

    @cached_property
    def _pins(self) -> dict[str, Any]:
        path = self.folder.root / paths.PINS
        if not (self.folder.is_sdist and path.is_file()):
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise WeightsError(f"{path} is damaged ({error}). Unpack the sdist again.") from None

    @property
    def models_to_build(self) -> list[ModelConfig]:
        return [model for model in self.config.models if model.name not in self.pinned]

    def path_of(self, address: str) -> str:
        """Turn a path relative to models.yaml into one relative to the project's root."""
        return paths.join(posixpath.dirname(self.config.file), address)

    def locate(self, address: str) -> Path:
        """The file that a path in models.yaml names."""
        return self.folder.locate(self.path_of(address))

    def address_of(self, path: Path) -> str:
        """A file's path as models.yaml would give it."""
        try:
            return Path(os.path.relpath(path, self.locate("."))).as_posix()
        except ValueError:  # It is on another drive.
            return path.as_posix()

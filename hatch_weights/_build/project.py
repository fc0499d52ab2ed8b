"""An app's project, as far as a build needs to know it."""

from __future__ import annotations

import json
import os
import posixpath
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from .. import _paths
from .._config.model import ConfigFile, ModelConfig
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.manifest import ModelEntry

# An sdist leaves out the models that have wheels, and carries their manifest entries in this file.
PINS = "_model_wheels.json"


@dataclass(frozen=True)
class Project:
    """A project's folder with its models.yaml."""

    folder: _paths.ProjectFolder
    config: ConfigFile
    name: str | None  # Normalized. A setup.py does not tell it.

    @cached_property
    def pinned(self) -> dict[str, ModelEntry]:
        """In an unpacked sdist: the entries of the models whose wheels were made with it."""
        path = self.folder.root / PINS
        if not (self.folder.is_sdist and path.is_file()):
            return {}
        try:
            entries: dict[str, ModelEntry] = json.loads(path.read_bytes())
            return {
                m.name: entries[m.name] for m in self.config.models if m.wheel and m.name in entries
            }
        except (OSError, ValueError, TypeError) as error:
            raise WeightsError(f"{path} is damaged ({error}). Unpack the sdist again.") from None

    @property
    def models_to_build(self) -> list[ModelConfig]:
        return [model for model in self.config.models if model.name not in self.pinned]

    def path_of(self, address: str) -> str:
        """A path that models.yaml gives, from the project's root."""
        return _paths.join(posixpath.dirname(self.config.file), address)

    def locate(self, address: str) -> Path:
        return self.folder.locate(self.path_of(address))

    def address_of(self, path: Path) -> str:
        """A file's path as models.yaml would give it."""
        try:
            return Path(os.path.relpath(path, self.locate("."))).as_posix()
        except ValueError:  # It is on another drive.
            return path.as_posix()

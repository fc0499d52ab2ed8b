"""Tell the models' own sources from the project's other files, so that each ships only once."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from .._content import identity_of
from .resolve import Resolved


class SourceFiles:
    """The files that an artifact gets by our hand, or not at all, whatever the backend selects.

    Weights are known by identity, so no link to one ships it again. Other files go by path.
    """

    def __init__(self, models: Iterable[Resolved], others: Iterable[Path] = ()) -> None:
        paths = list(others)
        self._identities: set[object] = set()
        for model in models:
            weights = [fetched.file for fetched in model.local(model.weights)]
            companions = [fetched.file.path for fetched in model.local(model.companions.values())]
            paths += [*model.excluded, *(file.path for file in weights)]
            paths += [path for path in companions if path.suffix != ".py"]  # Code stays importable.
            self._identities.update(file.identity for file in weights)
        self._paths = {os.path.normcase(os.path.abspath(path)) for path in paths}

    def __contains__(self, path: Path) -> bool:
        is_listed = os.path.normcase(os.path.abspath(path)) in self._paths
        return is_listed or identity_of(path) in self._identities

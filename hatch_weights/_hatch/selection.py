"""The files that Hatchling is about to put in an artifact, and how they relate to the models."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from .._checks.rules import Candidate, is_model
from .._config.model import Config
from .._content import SourceFile, identity_of
from ..runtime._shared.errors import WeightsError, suggestion


class Selected(NamedTuple):
    path: str
    name: str  # In the artifact.


def select(builder: Any, weights: Iterable[SourceFile], others: Iterable[Path]) -> list[Selected]:
    """Keep the sources out of the artifact, since they ship by our hand. Returns what is left.

    Weights are known by identity, so no link to one ships it again. Other files go by path.
    """
    config = builder.config
    identities = {file.identity for file in weights}
    paths = {os.path.normpath(path) for path in others}
    # A build reports a missing force-include itself, and `plan` runs before hooks have made them.
    forced = {s: target for s, target in config.get_force_include().items() if os.path.exists(s)}
    kept = []
    for file in [*builder.recurse_selected_project_files(), *builder.recurse_forced_files(forced)]:
        if os.path.normpath(file.path) in paths or identity_of(Path(file.path)) in identities:
            config.build_reserved_paths.add(file.distribution_path)
            config.force_include.pop(file.path, None)
            config.build_force_include.pop(file.path, None)
        else:
            kept.append(Selected(file.path, file.distribution_path.replace(os.sep, "/")))
    return kept


def candidates(files: Iterable[Selected], config_folder: Path) -> list[Candidate]:
    def source(path: str) -> str:
        try:
            return Path(os.path.relpath(path, config_folder)).as_posix()
        except ValueError:  # It is on another drive.
            return Path(path).as_posix()

    return [
        Candidate.on_disk(file.name, SourceFile.at(Path(file.path), source(file.path)))
        for file in files
        if is_model(file.name) and os.path.isfile(file.path)
    ]


def find_package(config: Config, names: Collection[str]) -> str:
    """The package that gets `_weights`, given the names of the wheel's other members."""
    folders = {PurePosixPath(name).parent for name in names if name.endswith(".py")}
    regular = {PurePosixPath(name).parent for name in names if name.endswith("/__init__.py")}
    tops = {f for f in regular if not regular.intersection(f.parents)}
    tops = tops or {PurePosixPath(folder.parts[0]) for folder in folders if folder.parts}
    found = sorted(".".join(t.parts) for t in tops if all(p.isidentifier() for p in t.parts))
    listed = ", ".join(found) or "none"
    package = config.package or (found[0] if len(found) == 1 else None)
    if package is None:
        raise WeightsError(
            f"{config.package_where}: the wheel needs one package to hold the models, and has "
            f"{len(found)} ({listed}). "
            + (f"Add `package: {found[0]}`." if found else "Put the app's code in a package.")
        )
    prefix = package.replace(".", "/") + "/"
    if not any(name.startswith(prefix) for name in names):
        hint = suggestion(package, found) or f" Its packages are: {listed}."
        raise WeightsError(f"{config.package_where}: the wheel has no package {package!r}.{hint}")
    for name in names:
        if name.startswith(f"{prefix}_weights/") or name == f"{prefix}_weights.py":
            raise WeightsError(
                f"{name} is in the way of {package}._weights, which the build creates. "
                "Rename it, or exclude it from the wheel."
            )
    return package

"""The members of an editable wheel.

The source tree shadows anything installed inside the app's package, and output written into the
tree would leak into builds. So the models go in a top-level package of their own, which an import
hook presents as `<package>._weights`, and which a stub package presents to type checkers.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path

from .._archive.wheel import WheelWriter
from .._config.model import Config
from .._content import SourceFile
from .._sources.fetcher import Fetched
from .._paths import ProjectFolder
from ..runtime import __all__ as exported
from . import staleness
from ..runtime._shared.disk import sha256_of
from .resolve import Resolved


def folder_of(project: str) -> str:
    return f"_{re.sub(r'[^a-z0-9]+', '_', project.lower())}_weights"


def add_redirection(
    wheel: WheelWriter,
    project: str,
    package: str,
    tree: ProjectFolder,
    config: Config,
    models: Sequence[Resolved],
) -> None:
    folder = folder_of(project)
    local = [Fetched(SourceFile.at(tree.locate(config.file)), None, config.file)]
    for model in models:
        local += [f for f in (*model.weights, *model.companions.values()) if f.local]
    install = staleness.Editable(
        package=package,
        project=project,
        root=str(tree.root),
        files={str(fetched.file.path): _watched(fetched) for fetched in local},
        patterns={pattern: found for m in models for pattern, found in m.patterns.items()},
    )
    wheel.add_text(f"{folder}/{staleness.NAME}", json.dumps(install, indent=1).encode())
    wheel.add_text(f"{folder}/_editable.py", Path(staleness.__file__).read_bytes())
    wheel.add_text(f"{folder}_finder.py", Path(__file__).with_name("finder.py").read_bytes())
    wheel.add_text(f"{folder}.pth", f"import {folder}_finder; {folder}_finder.install()\n".encode())

    top, *inner = package.split(".")
    stub = "".join(f"from {folder} import {name} as {name}\n" for name in exported)
    wheel.add_text("/".join([f"{top}-stubs", *inner, "_weights", "__init__.pyi"]), stub.encode())
    wheel.add_text(f"{top}-stubs/py.typed", b"partial\n")


def _watched(fetched: Fetched) -> staleness.Watched:
    file = fetched.file
    with file.open() as stream:
        digest = fetched.sha256 or sha256_of(stream)  # A given hash has just been checked.
    return staleness.Watched(size=file.size, modified=file.modified, sha256=digest)

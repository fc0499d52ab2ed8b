"""The members of an editable wheel.

The source tree shadows anything installed inside the app's package, and output written into the
tree would leak into builds. So the models go in a top-level package of their own, which an import
hook presents as `<package>._weights`, and which a stub package presents to type checkers.
"""

from __future__ import annotations

import json
from pathlib import Path

from .._archive.wheel import WheelWriter
from .._content import SourceFile
from .._sources import staleness
from .._sources.fetcher import Fetched
from .plan import WheelPlan
from .project import Project


def add_redirection(wheel: WheelWriter, project: Project, plan: WheelPlan) -> None:
    folder, package, config = plan.folder, plan.package, project.config.file
    models = [each.model.resolved for each in plan.models]
    local = [Fetched(SourceFile.at(project.folder.locate(config)), None, config)]
    local += [fetched for model in models for fetched in model.local(model.fetched)]
    install = staleness.Editable(
        package=package,
        project=plan.metadata.name,
        root=str(project.folder.root),
        files={str(fetched.file.path): _watched(fetched) for fetched in local},
        patterns={pattern: found for m in models for pattern, found in m.patterns.items()},
    )
    wheel.add_text(f"{folder}/{staleness.NAME}", json.dumps(install, indent=1).encode())
    wheel.add_text(f"{folder}/_editable.py", Path(staleness.__file__).read_bytes())
    wheel.add_text(f"{folder}_finder.py", Path(__file__).with_name("finder.py").read_bytes())
    wheel.add_text(f"{folder}.pth", f"import {folder}_finder; {folder}_finder.install()\n".encode())

    top, *inner = package.split(".")
    stub = f"from {folder} import *\n"
    wheel.add_text("/".join([f"{top}-stubs", *inner, "_weights", "__init__.pyi"]), stub.encode())
    wheel.add_text(f"{top}-stubs/py.typed", b"partial\n")


def _watched(fetched: Fetched) -> staleness.Watched:
    file = fetched.file
    digest = fetched.sha256 or file.sha256()  # A given hash has just been checked.
    return staleness.Watched(size=file.size, modified=file.modified, sha256=digest)

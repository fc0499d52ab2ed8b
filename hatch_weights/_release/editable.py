"""Build an editable wheel, which points at the models as it does at the code.

The source tree shadows anything installed inside the app's package, and output written into the
tree would leak into builds. So the loader goes in a top-level package of its own, which an import
hook presents as `<package>._weights`, and which a stub package presents to type checkers.
"""

import json
import os
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path

import yaml

from .. import _editable
from .._archive.atomic import Draft, explain_write_errors
from .._archive.metadata import Metadata
from .._archive.reading import BaseWheel, WheelFile
from .._archive.wheel import WheelWriter
from .._checks import rules
from .._config import document
from .._progress import Progress
from ..runtime._shared import manifest
from . import placing, write
from .credentials import public_copies
from .fates import leaving, wheel_fates
from .models import source_entry
from .pins import with_pins
from .project import Project
from .release import BuildResult
from .resolve import ResolvedModel


def build_editable_wheel(
    project: Project,
    models: Sequence[ResolvedModel],
    base: WheelFile,
    origins: Mapping[str, Path],
    target: Path,
) -> BuildResult:
    """Write `target` as the editable wheel `base` plus the loader and its import hook."""
    config, metadata = project.config, Metadata.from_members(base.members)
    backend, folder = BaseWheel(base.members, origins), manifest.package_of(metadata.name)
    fates = wheel_fates(project, models, backend, {})
    dropped = leaving(fates)
    package, home = placing.find_package(config, fates, ())
    placing.require_room_for_loader(package, f"{home}/_weights", fates.keys() - dropped)

    entries = {**project.pinned, **{model.config.name: source_entry(model) for model in models}}
    added = _import_hook(folder, package, _install_record(project, models)) | _parser(folder)
    # A wheel that another hook has rewritten comes here a second time, with our files in it.
    dropped |= {name for name in base.members if name in added or name.startswith(f"{folder}/")}
    replaced = public_copies(config, backend.without(dropped).members)
    if any(model.wheel for model in config.models):
        # A model wheel is required only when building from an sdist, which lacks its models.
        # The extras are declared either way.
        pins = [pin for entry in project.pinned.values() if (pin := entry["wheel"])]
        replaced[metadata.member] = with_pins(project, metadata.text, pins)

    with explain_write_errors(target), Draft(target.parent) as draft:
        writer = WheelWriter(draft.file, Progress(target.name, 0), base)
        for member, text in added.items():
            writer.add_text(member, text)
        write.add_loader(writer, folder, config, entries)
        writer.finish_with_base(dropped, replaced)
        base.close()  # It may be the target itself, and Windows cannot replace an open file.
        warnings = list(rules.loader_requirement_warnings(metadata))
        return BuildResult([draft.publish(target.name)], warnings)


def _import_hook(folder: str, package: str, record: _editable.InstallRecord) -> dict[str, bytes]:
    """The members that make `<package>._weights` importable, and lead it to the models."""
    code = Path(_editable.__file__).parent
    top, *inner = package.split(".")
    stub = "/".join([f"{top}-stubs", *inner, "_weights", "__init__.pyi"])
    return {
        f"{folder}/_editable/__init__.py": (code / "__init__.py").read_bytes(),
        f"{folder}/_editable/matching.py": (code / "matching.py").read_bytes(),
        f"{folder}/_editable/{_editable.RECORD}": json.dumps(record, indent=1).encode(),
        f"{folder}_finder.py": (code / "finder.py").read_bytes(),
        f"{folder}.pth": f"import {folder}_finder; {folder}_finder.install({package!a})\n".encode(),
        stub: f"from {folder} import *\n".encode(),
        f"{top}-stubs/py.typed": b"partial\n",
    }


def _parser(folder: str) -> dict[str, bytes]:
    """The members that parse an edited models.yaml. The app itself may not have PyYAML."""
    modules = (p for p in sorted(Path(yaml.__file__).parent.glob("*.py")) if p.stem != "cyaml")
    code = Path(document.__file__).read_bytes()
    code = code.replace(b"import yaml", b"from . import yaml").replace(b"..runtime.", b"..")
    copies = {f"{folder}/_config/yaml/{path.name}": path.read_bytes() for path in modules}
    return {**copies, f"{folder}/_config/document.py": code}


def _install_record(project: Project, models: Sequence[ResolvedModel]) -> _editable.InstallRecord:
    config = project.config
    return _editable.InstallRecord(
        project=str(project.name),
        root=os.path.abspath(project.folder.root),
        config=os.path.abspath(project.folder.locate(config.file)),
        config_hash=sha256(config.raw).hexdigest(),
        list_hash=_editable.list_hash(config.raw, config.file),
        models={model.config.name: _model_record(project, model) for model in models},
    )


def _model_record(project: Project, model: ResolvedModel) -> _editable.ModelRecord:
    paths = {blob: os.path.abspath(fetched.file.path) for blob, fetched in model.fetched.items()}
    root = Path(os.path.abspath(project.folder.root))
    # A search of the whole project would be slow at each `load`, and would find build output.
    searches = [s for s in model.searches if not root.is_relative_to(os.path.abspath(s.folder))]
    return _editable.ModelRecord(
        searches=[(search, search.run()) for search in searches],
        include=list(model.config.include),
        exclude=list(model.config.exclude),
        data={name: paths[blob] for name, blob in model.data.items()},
        downloads=[paths[blob] for blob, each in model.fetched.items() if each.local is None],
    )

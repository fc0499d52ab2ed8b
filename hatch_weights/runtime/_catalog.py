"""Find a model by name: in the app's own manifest, and from there in a model wheel's."""

import os
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path, PurePosixPath

from . import _download
from ._files import Listing, ModelFiles
from ._shared import manifest
from ._shared.disk import below
from ._shared.errors import LOADER, WeightsError, unknown_name
from ._store import REINSTALL, Folder, Status, Store, store_at
from ._unlisted import open_files

_ROOT = Path(__file__).absolute().parent
_IS_FROZEN = getattr(sys, "frozen", False)  # As PyInstaller sets it.


class MissingExtraError(WeightsError):
    """The model is in an optional wheel, which is not installed."""


class NotDownloadedError(WeightsError):
    """The model would have to be downloaded, and the caller did not want that."""


# Each manifest that has been read, with the status of its file at that time.
_manifests: dict[Path, tuple[Status, manifest.Manifest]] = {}


def has_manifest() -> bool:
    """False for the loader in hatch-weights itself, which no build has copied into an app."""
    return LOADER != "hatch_weights.runtime"


def names() -> list[str]:
    """The names of the models in the app's manifest."""
    return list(_read(store_at(_ROOT))["models"])


def entry_of(name: str) -> manifest.ModelEntry:
    """What the app's own manifest says of a model."""
    models = _read(store_at(_ROOT))["models"]
    if name not in models:
        raise unknown_name("model", name, models, LOADER)
    return models[name]


def find(name: str, *, may_download: bool = True) -> ModelFiles:
    """The model of this name, wherever its files are."""
    store = store_at(_ROOT)
    editable = store.status("_editable/install.json") and import_module(f"{LOADER}._editable")
    if editable and (reason := editable.reason_to_reinstall(name)):
        raise WeightsError(reason)
    status, entry, remedy = store.status(manifest.NAME), entry_of(name), _reinstall(LOADER)
    if editable and "sources" in entry:
        files, graphs = editable.current_files(name, entry["sources"], entry["graphs"])
        return open_files(name, Folder(_ROOT), files, graphs)
    if pin := entry["wheel"]:
        store, remedy = _model_wheel(name, pin, may_download)
        status, entry = store.status(manifest.NAME), _read(store)["models"][name]
    listing = Listing(
        graphs=entry["graphs"],
        data=entry["data"],
        members={file: manifest.member_of(name, entry, file) for file in entry["files"]},
        sizes={file: facts["size"] for file, facts in entry["files"].items()},
        free_dimensions=entry["free_dimensions"],
        weight_bytes=entry["weight_bytes"],
    )
    hashes = {file: facts["sha256"] for file, facts in entry["files"].items()}
    model = ModelFiles(name, store, listing, hashes, remedy)
    if store.status(manifest.NAME) != status:  # An upgrade came in between.
        return find(name, may_download=may_download)
    return model


def find_by_path(path: Path) -> tuple[ModelFiles, str] | None:
    """The app's own model and graph that a library is opening. Their hashes are known already."""
    with suppress(WeightsError):
        for name in names() if has_manifest() else []:
            with suppress(WeightsError):
                if "sources" not in entry_of(name):
                    model = find(name, may_download=False)
                    if graph := _graph_at(model, path):
                        return model, graph
    return None


def _graph_at(model: ModelFiles, path: Path) -> str | None:
    for graph in model.graphs:
        parts = PurePosixPath(graph).parts
        if path.parts[-len(parts) :] == parts:
            folder = path.parents[len(parts) - 1]
            with suppress(OSError):
                if all(os.path.samefile(below(folder, n), model.where(n)) for n in model.weights):
                    return graph
    return None


def _read(store: Store) -> manifest.Manifest:
    where, status = store.root / manifest.NAME, store.status(manifest.NAME)
    if status is None:
        raise WeightsError(f"{where} is missing. {REINSTALL} {_collect_all(LOADER)}")
    if where not in _manifests or _manifests[where][0] != status:
        with store.open(manifest.NAME) as stream:
            _manifests[where] = status, manifest.decode(stream.read(), str(where), REINSTALL)
    return _manifests[where][1]


def _model_wheel(model: str, pin: manifest.WheelPin, may_download: bool) -> tuple[Store, str]:
    """Where a model wheel's files are, and what to do if one of them is damaged.

    Look beside the app's own package, then wherever else Python imports from, then in the cache.
    """
    package, installed = manifest.package_of(pin["name"]), None
    for site in (_ROOT.parents[LOADER.count(".")], *map(Path, sys.path)):
        try:
            store = store_at(site.absolute() / package)
            if not store.status(manifest.NAME):
                continue
        except (WeightsError, OSError):  # Python too skips a place that it cannot read.
            continue
        if (version := _read(store)["version"]) == pin["version"]:
            return store, _reinstall(package)
        installed = installed or version
    if "download" in pin:
        entry = _download.fetch(model, pin) if may_download else _download.find(pin["download"])
        if not entry:
            raise NotDownloadedError(f"Model {model!r} is not downloaded yet.")
        remedy = f"Run `python -m {LOADER} clear {model}`, and it will be downloaded again."
        return Folder(entry.folder), remedy
    wanted = f"{pin['name']}=={pin['version']}"
    requirement = f"{pin['app']}[{pin['extra']}]" if pin["extra"] else wanted
    problem = f"but version {installed} is installed" if installed else "which is not installed"
    kind = MissingExtraError if pin["extra"] and not installed else WeightsError
    if _IS_FROZEN:
        raise kind(f"Model {model!r} is in {wanted}, {problem}. {_collect_all(package)}")
    raise kind(
        f'Model {model!r} is in {wanted}, {problem}. Run: pip install "{requirement}"\n'
        "Add the index that the app came from, since anyone may own that name on PyPI.\n"
        "uv installs a model wheel only if the app's pyproject.toml pins it. With uv, run "
        "`hatch-weights pin` in the app's project, and then lock and sync again."
    )


def _reinstall(package: str) -> str:
    return _collect_all(package) if _IS_FROZEN else REINSTALL


def _collect_all(package: str) -> str:
    return f"With PyInstaller, pass `--collect-all {package}`."

"""Find a model by name: in the app's own manifest, and from there in a model wheel's."""

from __future__ import annotations

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from .._shared import manifest
from .._shared.errors import WeightsError, unknown_name
from .._shared.log import LOADER
from .installed import InstalledModel
from .store import REINSTALL, Status, Store, store_at

_ROOT = Path(__file__).absolute().parent.parent


class MissingExtraError(WeightsError):
    """The model is in an optional wheel, which is not installed."""


class _Catalog(NamedTuple):
    """A manifest, read once for all its models."""

    status: Status
    manifest: manifest.Manifest
    indexes: dict[str, str]  # Few programs ask for tensors, and as text their index is small.


_catalogs: dict[Path, _Catalog] = {}


def names() -> list[str]:
    return list(_read(store_at(_ROOT)).manifest["models"])


def find(name: str) -> InstalledModel:
    store = store_at(_ROOT)
    # Only an editable install has these two files.
    if store.status("editable.json") and (stale := import_module(f"{LOADER}._editable").check()):
        raise WeightsError(stale)
    catalog = _read(store)
    if name not in catalog.manifest["models"]:
        raise unknown_name("model", name, catalog.manifest["models"], LOADER)
    entry = catalog.manifest["models"][name]
    if pin := entry["wheel"]:
        store, catalog = _model_wheel(name, pin)
        entry = {**catalog.manifest["models"][name], "origin": entry["origin"], "wheel": pin}
    model = InstalledModel(store, name, entry, catalog.indexes[name])
    if store.status(manifest.NAME) != catalog.status:  # An upgrade came in between.
        return find(name)
    return model


def _read(store: Store) -> _Catalog:
    where, status = store.root / manifest.NAME, store.status(manifest.NAME)
    if status is None:
        raise WeightsError(
            f"{where} is missing. {REINSTALL} With PyInstaller, pass `--collect-data {LOADER}`."
        )
    catalog = _catalogs.get(where)
    if catalog is None or catalog.status != status:
        with store.open(manifest.NAME) as stream:
            catalog = _Catalog(status, manifest.decode(stream.read(), str(where), REINSTALL), {})
        for name, entry in catalog.manifest["models"].items():
            catalog.indexes[name], entry["tensors"] = json.dumps(entry["tensors"]), []
        _catalogs[where] = catalog
    return catalog


def _model_wheel(model: str, pin: manifest.WheelPin) -> tuple[Store, _Catalog]:
    """Look beside the app's own package, and then in the other places that Python imports from."""
    installed = None
    for site in (_ROOT.parents[LOADER.count(".")], *map(Path, sys.path)):
        try:
            store = store_at(site.absolute() / manifest.package_of(pin["name"]))
            if not store.status(manifest.NAME):
                continue
        except (WeightsError, OSError):  # Python too skips a place that it cannot read.
            continue
        catalog = _read(store)
        if catalog.manifest["version"] == pin["version"]:
            return store, catalog
        installed = installed or catalog.manifest["version"]
    wanted = f"{pin['name']}=={pin['version']}"
    requirement = f"{pin['app']}[{pin['extra']}]" if pin["extra"] else wanted
    problem = f"but version {installed} is installed" if installed else "which is not installed"
    raise (MissingExtraError if pin["extra"] and not installed else WeightsError)(
        f'Model {model!r} is in {wanted}, {problem}. Run: pip install "{requirement}"'
    )

"""Keep a model wheel that is not installed in the cache, downloading it at its first use."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from . import _entry
from ._entry import Entry, User
from ._shared import cache
from ._shared.disk import free_space, remove_folder
from ._shared.errors import WeightsError, format_size, warn_once
from ._shared.manifest import NAME, Download, FileEntry, WheelPin, fingerprint

_APP_MANIFEST = str(Path(__file__).absolute().with_name(NAME))
_OFFLINE = "HATCH_WEIGHTS_OFFLINE"


def key_of(download: Download) -> str:
    """The key of the wheel's entry. The address is no part of it, since that may change."""
    return download["manifest_sha256"][:32]


def find(download: Download) -> Entry | None:
    """The wheel's entry, if it has all its files and an undamaged manifest."""
    path = cache.path_for(key_of(download))
    try:
        entry = Entry.find(path)
        return entry if entry and _entry.is_intact(entry.path, entry.record, [NAME]) else None
    except OSError as error:
        raise cache.unwritable(path, error) from None


def fetch(model: str, pin: WheelPin) -> Entry:
    """The entry, laid out like the wheel's package. It stays while this process lives."""
    url, sha256 = pin["download"]["url"], pin["download"]["manifest_sha256"]
    user = User(fingerprint(_APP_MANIFEST, pin["name"]), sha256, named_in=_APP_MANIFEST)
    try:
        entry = find(pin["download"]) or _download(pin, user)
    except WeightsError as error:
        from urllib.parse import quote

        # The command names the wheel by its address, since anyone may own its name on an index.
        command = f'pip install "{quote(url, safe="%/:@[]+,=")}"'
        raise WeightsError(
            f"Model {model!r} could not be downloaded from {url}: {error}\n"
            f"To install it instead, run: {command}"
        ) from None
    _entry.note_use(entry.path, user)
    # The earlier model may have been in use at the last try, as it is in a rolling restart.
    if entry.path not in cache.lifelong_leases:
        _entry.prune(user)
    entry.keep_for_life()
    return entry


def _download(pin: WheelPin, user: User) -> Entry:
    path = cache.path_for(key_of(pin["download"]))
    if os.environ.get(_OFFLINE, "").strip().lower() not in ("", "0", "false", "no", "off"):
        raise WeightsError(f"{_OFFLINE} is set, and {cache.root()} has no copy of it.")
    try:
        with cache.writing(path):
            # Another worker may have downloaded it while this one waited.
            if entry := find(pin["download"]):
                return entry
            cache.discard(path, is_damaged=True)
            _entry.prune_drafts(path)
            # The draft of a process that failed or was killed has the start of the wheel.
            draft = next(iter(cache.drafts_of(path)), None) or cache.new_draft(path)
            return _entry.publish(draft, path, "downloaded", _fill(draft, pin, user), user)
    except OSError as error:
        raise cache.unwritable(path.parent, error) from None


def _fill(draft: Path, pin: WheelPin, user: User) -> dict[str, FileEntry]:
    """Download the wheel and unpack it. Only a failure of the network leaves bytes behind."""
    from ._shared.http import download
    from ._shared.model_wheel import MismatchError, unpack

    url, size = pin["download"]["url"], pin["download"]["size"]
    wheel, folder = draft / "model.whl", draft / "files"
    resumed = wheel.stat().st_size if wheel.exists() else 0
    _require_room(draft, 2 * size - resumed, user)
    warn_once(f"Downloading {pin['name']} ({format_size(size)}) from {url}")

    try:
        download(url, wheel, _terminal_progress(size), limit=size)
        files = unpack(wheel, pin, folder)
    except (MismatchError, OSError) as error:
        wheel.unlink(missing_ok=True)
        remove_folder(folder, ignore_errors=True)
        if resumed and isinstance(error, MismatchError):  # The earlier bytes may be the wrong ones.
            return _fill(draft, pin, user)
        raise
    wheel.unlink()
    return files


def _require_room(folder: Path, size: int, user: User) -> None:
    """Fail early, so that a small disk does not cost a whole download at every start."""
    if free_space(folder) < size:
        _entry.prune(user)
    if 0 < free_space(folder) < size:  # Some network file systems always report 0.
        raise OSError(f"it needs {format_size(size)} of free space until it is unpacked")


def _terminal_progress(size: int) -> Callable[[int, int], None]:
    shown = None

    def show(done: int, total: int) -> None:
        nonlocal shown
        percent = 100 * done // (total or size)
        with suppress(AttributeError, OSError, ValueError):  # stderr may be None or closed.
            if percent != shown and sys.stderr.isatty():
                end = "\r" if percent < 100 else "\n"
                print(f"Downloading: {percent}%", end=end, file=sys.stderr, flush=True)
        shown = percent

    return show

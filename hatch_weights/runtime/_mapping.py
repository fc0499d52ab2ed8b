"""One read-only mapping for each file, which lasts as long as anything views it."""

import mmap
import os
import sys
import weakref
from contextlib import suppress

from ._copies import span_of
from ._files import ModelFiles
from ._shared.disk import Stamp, stamp_of
from ._shared.errors import WeightsError
from ._shared.fork import forks_delayed
from ._store import REINSTALL, Span, Status, unreadable

_live: weakref.WeakValueDictionary[Stamp, mmap.mmap] = weakref.WeakValueDictionary()


class Views:
    """The open views of one model's files."""

    def __init__(self, model: ModelFiles) -> None:
        self._model = model
        self._open: dict[str, tuple[Status | None, memoryview]] = {}

    def by_name(self, name: str) -> memoryview:
        model = self._model
        status = model.status(name)
        if name not in self._open or _is_overwritten(self._open[name][0], status):
            with forks_delayed():
                mapped = model.while_unchanged([name], lambda: _view(span_of(model, name)))
            self._open[name] = status, mapped
        return self._open[name][1][:]  # The caller may release theirs.

    def clear(self) -> None:
        self._open.clear()


def _is_overwritten(before: Status | None, now: Status | None) -> bool:
    """A mapping outlives the removal of its file, but shows whatever is written into that file."""
    return bool(before and now and before != now and before.stamp.inode == now.stamp.inode)


def prefetch(span: Span) -> None:
    """Read these bytes into the page cache now, so that the first run does not wait for them."""
    if not span.size:
        return
    mapping = _map(span)
    start, end = span.offset - span.offset % mmap.PAGESIZE, span.offset + span.size
    if sys.platform != "win32":
        with suppress(OSError):
            mapping.madvise(mmap.MADV_WILLNEED, start, end - start)
    mapping[start : end : mmap.PAGESIZE]  # Advice may be ignored; a byte of each page is not.


def _view(span: Span) -> memoryview:
    if not span.size:
        return memoryview(b"")  # An empty file cannot be mapped.
    return memoryview(_map(span))[span.offset : span.offset + span.size]


def _map(span: Span) -> mmap.mmap:
    try:
        with span.path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size < span.offset + span.size:  # Reading past its end would be SIGBUS.
                raise WeightsError(f"{span.path} is cut short. {REINSTALL}")
            stamp = stamp_of(status)
            if (mapping := _live.get(stamp)) is not None:
                return mapping
            # Never writable: uv hardlinks installed files to its cache and to other venvs.
            return _live.setdefault(stamp, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise unreadable(span.path, error) from None

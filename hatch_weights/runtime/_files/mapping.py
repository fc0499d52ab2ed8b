"""One read-only mapping for each file, which lasts as long as anything views it."""

from __future__ import annotations

import mmap
import os
import sys
import weakref
from contextlib import suppress

from .._shared.errors import WeightsError
from .store import REINSTALL, Span, stamp_of, unreadable

_live: weakref.WeakValueDictionary[tuple[int, ...], mmap.mmap] = weakref.WeakValueDictionary()


def view(span: Span) -> memoryview:
    if not span.size:
        return memoryview(b"")  # An empty file cannot be mapped.
    return memoryview(_map(span))[span.offset : span.offset + span.size]


def prefetch(span: Span) -> None:
    if not span.size:
        return
    mapping = _map(span)
    start, end = span.offset - span.offset % mmap.PAGESIZE, span.offset + span.size
    if sys.platform != "win32":
        with suppress(OSError):
            mapping.madvise(mmap.MADV_WILLNEED, start, end - start)
    mapping[start : end : mmap.PAGESIZE]  # Advice may be ignored; a byte of each page is not.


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

"""Sizes as people read them."""

from __future__ import annotations


def format_size(size: int) -> str:
    """A number of bytes in decimal units, for a message."""
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"

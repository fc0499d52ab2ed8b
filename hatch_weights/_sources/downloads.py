"""The download cache, in which each file is named for its SHA-256."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from .. import _urls
from ..runtime._shared import cache
from ..runtime._shared.disk import sha256_of
from ..runtime._shared.manifest import fingerprint

_AREA = "downloads"


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return sha256_of(file)


def fetch(url: str, expected: str | None, *, remember_as: str | None = None) -> tuple[Path, str]:
    """The cached file and its hash. That may differ from `expected`; the caller checks.

    A file with no expected hash is downloaded each time, unless it has a `remember_as` key.
    """
    folder = cache.area(_AREA)
    note = folder / f"{fingerprint(remember_as)}.note" if remember_as and not expected else None

    def cached() -> tuple[Path, str] | None:
        with suppress(OSError):
            digest = note.read_text("ascii") if note else expected
            if digest and digest_of(folder / digest) == digest:  # A damaged copy must not ship.
                return folder / digest, digest
        return None

    if found := cached():
        return found
    entry = folder / (expected or fingerprint(_urls.public(url), remember_as))
    try:
        with cache.writing(entry):
            if found := cached():
                return found
            digest = _download(url, entry.with_suffix(".partial"), expected)
            entry.with_suffix(".partial").replace(folder / digest)
            if note:
                note.write_text(digest, "ascii")
            return folder / digest, digest
    except OSError as error:
        raise cache.unwritable(folder, error) from None


def _download(url: str, partial: Path, expected: str | None) -> str:
    from .http import download

    # What an earlier build left may be of another version of the file. Only a hash can tell.
    if expected and partial.exists() and partial.stat().st_size:
        download(url, partial)
        if digest_of(partial) == expected:
            return expected
    partial.unlink(missing_ok=True)
    download(url, partial)
    return digest_of(partial)

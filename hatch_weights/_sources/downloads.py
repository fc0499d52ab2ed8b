"""The download cache, in which each file is named for its SHA-256."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from .._archive.partial import replacing
from .._config import urls
from ..runtime._shared import cache
from ..runtime._shared.disk import sha256_of
from ..runtime._shared.errors import CacheUnavailableError
from ..runtime._shared.manifest import fingerprint

_AREA = "downloads"


def digest_of(path: Path) -> str:
    """The SHA-256 of a file."""
    with path.open("rb") as file:
        return sha256_of(file)


def fetch(url: str, expected: str | None, *, note_key: str | None = None) -> tuple[Path, str]:
    """Download a URL unless it is cached. Returns the file and its hash, which the caller checks.

    A file with no expected hash is downloaded each time, unless a `note_key` is given to save
    its hash under.
    """
    folder = cache.area(_AREA)
    key = None if expected else note_key

    def cached() -> tuple[Path, str] | None:
        with suppress(OSError):
            digest = read_note(key) if key else expected
            if digest and digest_of(folder / digest) == digest:  # A damaged copy must not ship.
                return folder / digest, digest
        return None

    if found := cached():
        return found
    entry = folder / (expected or fingerprint(urls.public(url), note_key))
    try:
        with cache.writing(entry):
            if found := cached():
                return found
            digest = _download(url, entry.with_suffix(".partial"), expected)
            entry.with_suffix(".partial").replace(folder / digest)
            if key:
                save_note(key, digest)
            return folder / digest, digest
    except OSError as error:
        raise cache.unwritable(folder, error) from None


def save_note(key: str, text: str) -> None:
    """Keep a small text in the cache, such as a hash, to save a request later."""
    with suppress(OSError, CacheUnavailableError):
        cache.area(_AREA)
        with replacing(_note_path(key)) as partial:
            partial.write_bytes(text.encode())


def read_note(key: str) -> str | None:
    """What `save_note` kept under this key."""
    with suppress(OSError, CacheUnavailableError):
        return _note_path(key).read_bytes().decode()
    return None


def delete_note(key: str) -> None:
    with suppress(OSError, CacheUnavailableError):
        _note_path(key).unlink()


def _note_path(key: str) -> Path:
    return cache.root() / _AREA / f"{fingerprint(key)}.note"


def _download(url: str, partial: Path, expected: str | None) -> str:
    from .http import DecodingError, decode, download

    def complete() -> str:
        encoding = download(url, partial)
        digest = digest_of(partial)
        # Some servers send a .gz file with `Content-Encoding: gzip`. That must stay compressed.
        keeps_encoding = (
            digest == expected if expected else urlsplit(url).path.endswith((".gz", ".tgz"))
        )
        if encoding and not keeps_encoding:
            decode(url, partial, encoding)
            return digest_of(partial)
        return digest

    # What an earlier build left may be of another version of the file. Only a hash can tell.
    if expected and partial.exists() and partial.stat().st_size:
        with suppress(DecodingError):
            if complete() == expected:
                return expected
    partial.unlink(missing_ok=True)
    return complete()

"""Files on Hugging Face, through huggingface_hub, which has its own locked, resuming cache."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .. import _urls
from .._config.values import HubAddress, hub_address
from ..runtime._shared import cache
from ..runtime._shared.errors import WeightsError
from .downloads import digest_of, recall, remember

REQUIREMENT = "huggingface_hub>=0.26"


def fetch(address: str, expected: str | None) -> tuple[Path, str]:
    """The cached file and its hash. That may differ from `expected`; the caller checks."""
    place, is_damaged = hub_address(address), False
    with _explained(address):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        for folder in _caches() if expected or place.is_pinned else ():
            path = try_to_load_from_cache(
                place.repo, place.path, folder, place.revision, place.kind
            )
            if isinstance(path, str):
                digest = digest_of(Path(path))
                if digest != expected and _known_digest(Path(path), place) not in (None, digest):
                    is_damaged = True
                elif expected in (None, digest) or place.is_pinned:
                    return Path(path), digest
        path = hf_hub_download(
            place.repo,
            place.path,
            repo_type=place.kind,
            revision=place.revision,
            cache_dir=_caches()[0],
            force_download=is_damaged,
        )
        digest = digest_of(Path(path))
    if place.is_pinned:
        remember(repr(place), digest)
    return Path(path), digest


def list_folder(address: str) -> tuple[list[str], bool]:
    """The files below a pinned folder, and whether the list is sure to be complete."""
    place = hub_address(address)
    key = f"files of {place._replace(path='')!r}"
    names, is_complete = json.loads(recall(key) or "null"), True
    if names is None:
        with _explained(address):
            from huggingface_hub import HfApi

            try:
                names = HfApi().list_repo_files(
                    place.repo, revision=place.revision, repo_type=place.kind
                )
                remember(key, json.dumps(names))
            except Exception:  # Offline, a snapshot that another tool downloaded is all there is.
                names, is_complete = _snapshot_files(place), False
                if not names:
                    raise
    prefix = f"{place.path.rstrip('/')}/".lstrip("/")
    return sorted(n.removeprefix(prefix) for n in names if n.startswith(prefix)), is_complete


def _caches() -> list[str | None]:
    """Where downloads go, and then the user's own cache, which is worth a look too."""
    return [str(cache.root() / "huggingface"), None] if os.environ.get(cache.VARIABLE) else [None]


def _known_digest(path: Path, place: HubAddress) -> str | None:
    """The hash that a cached file should have.

    A large file is a link to a blob that is named for its SHA-256. That blob may link on to a
    shared one with another kind of name. Where there are no links, a note from its download tells.
    """
    with suppress(OSError):
        blob = Path(os.readlink(path))
        if blob.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", blob.name):
            return blob.name
    return recall(repr(place)) if place.is_pinned else None


def _snapshot_files(place: HubAddress) -> list[str]:
    from huggingface_hub import constants

    repo = f"{place.kind}s--{place.repo.replace('/', '--')}"
    snapshots = (
        Path(folder or constants.HF_HUB_CACHE, repo, "snapshots", str(place.revision))
        for folder in _caches()
    )
    files = ((top, path) for top in snapshots for path in top.rglob("*") if path.is_file())
    return list({path.relative_to(top).as_posix() for top, path in files})


@contextmanager
def _explained(address: str) -> Iterator[None]:
    try:
        yield
    except WeightsError:
        raise
    except ImportError:
        raise WeightsError(
            f"{address} needs huggingface_hub. A build asks for it by itself, unless isolation "
            f"is off. Run `pip install '{REQUIREMENT}'`."
        ) from None
    except Exception as error:  # Its errors come from whichever HTTP library it uses.
        cause = _urls.redact(" ".join(str(error).split())[:300])
        raise WeightsError(
            f"{address} could not be downloaded: {type(error).__name__}: {cause} Check the address "
            "and the network. A folder's address ends with a slash. For a private repository, set "
            "HF_TOKEN."
        ) from None

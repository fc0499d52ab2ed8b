"""Files on Hugging Face, through huggingface_hub, which has its own locked, resuming cache.

huggingface_hub checks only the length of a download, and many of its versions do not retry a
request that was rate-limited. This module does both.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from .._config import urls
from .._config.values import HubAddress, hub_address
from ..runtime._shared import cache
from ..runtime._shared.disk import BLOCK
from ..runtime._shared.errors import WeightsError
from .downloads import digest_of, read_note, save_note

REQUIREMENT = "huggingface_hub>=0.26"
# The hub names a Git LFS file by its SHA-256, and any other file by its git blob hash.
_HASH = re.compile(r"[0-9a-f]{64}|[0-9a-f]{40}")
# A request that took this long to fail has been retried by huggingface_hub itself.
_RETRIED_SECONDS = 15

_Result = TypeVar("_Result")


def fetch(address: str, expected: str | None) -> tuple[Path, str]:
    """The cached file and its SHA-256, once it matches the hub's own hash of that file.

    The caller checks that the SHA-256 is `expected`.
    """
    place = hub_address(address)
    with _reporting_errors(address):
        from huggingface_hub import hf_hub_download

        if found := _from_cache(place, expected):
            return found
        download = partial(
            hf_hub_download,
            place.repo,
            place.path,
            repo_type=place.kind,
            revision=place.revision,
            cache_dir=_caches()[0],
        )
        # The first call may return a damaged file from the cache, and so the second ignores that.
        for is_forced in (False, True):
            path = Path(str(_with_retries(partial(download, force_download=is_forced))))
            digest, exact = digest_of(path), _at_commit_of(path, place)
            known = _known_hash(path, exact) or _with_retries(partial(_ask_for_hash, exact))
            save_note(_hash_key(exact), known or digest)
            if digest == expected or _has_hash(path, digest, known):
                return path, digest
            path.unlink()  # Where the cache has no links, a forced download would not replace it.
    raise WeightsError(
        f"{address} was downloaded twice, and neither copy has the hash that the hub gives "
        f"for it, {known}. Check any proxy or mirror (HF_ENDPOINT), and build again."
    )


def list_folder(address: str) -> tuple[list[str], bool]:
    """The files below a pinned folder, and whether the list is sure to be complete."""
    place = hub_address(address)
    key = f"files of {place._replace(path='')!r}"
    names, is_complete = json.loads(read_note(key) or "null"), True
    if not names:
        with _reporting_errors(address, "listed"):
            from huggingface_hub import HfApi, constants

            if constants.HF_HUB_OFFLINE and (names := _files_of_offline_snapshot(place)):
                is_complete = False
            else:
                ask = partial(HfApi().list_repo_files, revision=place.revision)
                names = _with_retries(partial(ask, place.repo, repo_type=place.kind))
                save_note(key, json.dumps(names))
    prefix = f"{place.path.rstrip('/')}/".lstrip("/")
    return sorted(n.removeprefix(prefix) for n in names if n.startswith(prefix)), is_complete


def resolve_commit(place: HubAddress) -> str:
    """The commit that an address's branch or tag is at now. With neither, that of `main`."""
    address = _repository_address(place)
    with _reporting_errors(address, "looked up"):
        commit = str(_repository_info(place).sha)
    if not place._replace(revision=commit).is_pinned:
        raise WeightsError(f"{address}: the hub's reply names no commit. Check HF_ENDPOINT.")
    return commit


def card_licences(place: HubAddress) -> list[str]:
    """The licences that a repository's card states at a commit, in the hub's spelling."""
    with _reporting_errors(_repository_address(place), "looked up"):
        card = _repository_info(place).card_data
        fields = _read_card(place) if card is None else card.to_dict()
    stated = fields.get("license")
    names: list[Any] = stated if isinstance(stated, list) else [stated]
    names = [fields.get("license_name") if name == "other" else name for name in names]
    is_stated = all(isinstance(name, str) and name.strip() not in ("", "unknown") for name in names)
    return names if is_stated else []


def _repository_info(place: HubAddress) -> Any:
    from huggingface_hub import HfApi

    revision = place.revision or "main"
    return _with_retries(
        lambda: HfApi().repo_info(place.repo, revision=revision, repo_type=place.kind, timeout=60)
    )


def _read_card(place: HubAddress) -> dict[str, Any]:
    """The header of a repository's README.md, for a mirror whose API leaves the card out."""
    from huggingface_hub import metadata_load

    try:
        path, _ = fetch(f"{_repository_address(place)}/README.md", None)
    except WeightsError:  # A repository need not have a card.
        return {}
    return metadata_load(path) or {}


def _repository_address(place: HubAddress) -> str:
    kind = "" if place.kind == "model" else f"{place.kind}s/"
    return f"hf://{kind}{place.repo}{f'@{place.revision}' if place.revision else ''}"


def _caches() -> list[str | None]:
    """The caches to search: first the one that downloads go to, then the user's own (None)."""
    return [str(cache.root() / "huggingface"), None] if os.environ.get(cache.VARIABLE) else [None]


def _from_cache(place: HubAddress, expected: str | None) -> tuple[Path, str] | None:
    """An undamaged copy that is on this machine already, with its SHA-256."""
    from huggingface_hub import try_to_load_from_cache

    for folder in _caches() if expected or place.is_pinned else ():
        found = try_to_load_from_cache(place.repo, place.path, folder, place.revision, place.kind)
        if not isinstance(found, str):
            continue
        digest = digest_of(path := Path(found))
        if digest == expected:
            return path, digest
        if place.is_pinned:
            known = _known_hash(path, place)
            with suppress(Exception):  # Another tool's copy must be usable with no network.
                if not known and (known := _ask_for_hash(place)):
                    save_note(_hash_key(place), known)
            if _has_hash(path, digest, known):
                return path, digest
    return None


def _at_commit_of(path: Path, place: HubAddress) -> HubAddress:
    """The address with the commit that a file of the cache is from: snapshots/COMMIT/FILE."""
    return place._replace(revision=path.parents[place.path.count("/")].name)


def _hash_key(place: HubAddress) -> str:
    return f"hash of {place!r}"


def _known_hash(path: Path, place: HubAddress) -> str | None:
    """The hash that a cached file should have, if that can be told without the network.

    The file is a link to a blob that is named for its hash. Only that first link is read, since the
    blob may link to a file with another name. Without links, a note saved at download has the hash.
    """
    with suppress(OSError):
        blob = Path(os.readlink(path))
        if blob.parent.name == "blobs" and _HASH.fullmatch(blob.name):
            return blob.name
    return read_note(_hash_key(place))


def _ask_for_hash(place: HubAddress) -> str | None:
    """The hub's hash of a file. A mirror may have none."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(place.repo, place.path, repo_type=place.kind, revision=place.revision)
    etag = get_hf_file_metadata(url).etag or ""
    return etag if _HASH.fullmatch(etag) else None


def _has_hash(path: Path, sha256: str, known: str | None) -> bool:
    if known is None or len(known) == len(sha256):
        return known in (None, sha256)
    # Git hashes a header and then the content. A mirror may give the SHA-1 of the content alone.
    headers = (b"blob %d\0" % path.stat().st_size, b"")
    hashers = [hashlib.sha1(header, usedforsecurity=False) for header in headers]
    with path.open("rb") as file:
        while block := file.read(BLOCK):
            for hasher in hashers:
                hasher.update(block)
    return any(hasher.hexdigest() == known for hasher in hashers)


def _files_of_offline_snapshot(place: HubAddress) -> list[str]:
    """The files that another tool, such as `hf download`, has put in the cache for a commit."""
    from huggingface_hub import constants

    repo = f"{place.kind}s--{place.repo.replace('/', '--')}"
    snapshots = (
        Path(folder or constants.HF_HUB_CACHE, repo, "snapshots", str(place.revision))
        for folder in _caches()
    )
    files = ((top, path) for top in snapshots for path in top.rglob("*") if path.is_file())
    names = list({path.relative_to(top).as_posix() for top, path in files})
    # Files that builds fetched one by one say nothing of what else the folder has.
    are_all_ours = all(read_note(_hash_key(place._replace(path=name))) for name in names)
    return [] if are_all_ours else names


def _with_retries(request: Callable[[], _Result]) -> _Result:
    """Make a request, and retry it while the hub answers with 429 or a temporary server error."""
    from . import http

    failures = 0
    while True:
        started = time.monotonic()
        try:
            return request()
        except Exception as error:
            response, failures = _response_behind(error), failures + 1
            is_temporary = response is not None and response.status_code in http.TEMPORARY_STATUSES
            was_retried = time.monotonic() - started > _RETRIED_SECONDS
            if not is_temporary or was_retried or failures == http.ATTEMPTS:
                raise
            http.wait_before_retry(failures, http.retry_after(response.headers))


def _response_behind(error: BaseException | None) -> Any:
    """The HTTP response that caused an error, which huggingface_hub often wraps in another."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(error, "response", None)


@contextmanager
def _reporting_errors(address: str, action: str = "downloaded") -> Iterator[None]:
    try:
        yield
    except WeightsError:
        raise
    except ImportError:
        raise WeightsError(
            f"{address} needs huggingface_hub. A build installs it, unless build isolation is "
            f"off. Run `pip install '{REQUIREMENT}'`."
        ) from None
    except Exception as error:  # Its errors come from whichever HTTP library it uses.
        cause = urls.redact(" ".join(str(error).split())[:300])
        response = _response_behind(error)
        status = "" if response is None else f"HTTP {response.status_code}, "
        raise WeightsError(
            f"{address} could not be {action}: {status}{type(error).__name__}: {cause} Check the "
            "address and the network. A folder's address ends with a slash. For a private "
            "repository, set HF_TOKEN."
        ) from None

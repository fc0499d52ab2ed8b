"""Files on Hugging Face, through huggingface_hub, which has its own locked, resuming cache.

That library checks neither the hash nor the commit of a download, and retries only some of its
requests, after only some errors. This module does the rest.
"""

import hashlib
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from .._archive.atomic import write_together
from .._config import urls
from .._config.values import HubAddress, hub_address
from ..runtime._shared import cache
from ..runtime._shared.disk import BLOCK
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.manifest import fingerprint
from .downloads import AREA, digest_of

REQUIREMENT = "huggingface_hub>=0.26"
# The hub names a Git LFS file by its SHA-256, and any other file by its git blob hash.
_HASH = re.compile(r"[0-9a-f]{64}|[0-9a-f]{40}")
_LONGEST_PAUSE = 310  # Seconds. The hub counts requests in windows of five minutes.

_Result = TypeVar("_Result")


def fetch(address: str, expected: str | None) -> tuple[Path, str]:
    """The cached file and its SHA-256, once it is `expected` or has the hub's own hash.

    The caller checks that the SHA-256 is `expected`.
    """
    place = hub_address(address)
    with _reporting_errors(address):
        from huggingface_hub import hf_hub_download

        if found := _from_cache(place, expected):
            return found
        download = partial(hf_hub_download, place.repo, place.path, repo_type=place.kind)
        download = partial(download, revision=place.revision, cache_dir=_caches()[0])
        # The first call may return a damaged file from the cache, and so the second ignores that.
        for is_forced in (False, True):
            path = Path(str(_with_retries(partial(download, force_download=is_forced))))
            if (digest := digest_of(path)) == expected:
                return path, digest
            _require_commit(place, commit := _commit_of(path, place))
            exact = place._replace(revision=commit)
            known = _known_hash(path, exact) or _with_retries(partial(_ask_for_hash, exact))
            _save_note(exact, known or digest)
            if _has_hash(path, digest, known):
                return path, digest
            path.unlink()  # Where the cache has no links, a forced download would not replace it.
    raise WeightsError(
        f"{address} was downloaded twice, and neither copy has the hash that the hub gives "
        f"for it, {known}. Check any proxy or mirror (HF_ENDPOINT), and build again."
    )


def list_folder(address: str) -> list[str]:
    """All the files below a pinned folder. Which files happen to be cached says nothing of that."""
    place = hub_address(address)
    whole = place._replace(path="")
    if not (names := _read_note(whole)):
        with _reporting_errors(address, "listed"):
            from huggingface_hub import HfApi

            ask = partial(HfApi().list_repo_files, revision=place.revision, repo_type=place.kind)
            names = _cached_listing(place) or _with_retries(partial(ask, place.repo))
        _save_note(whole, names)
    prefix = f"{place.path.rstrip('/')}/".lstrip("/")
    return sorted(name.removeprefix(prefix) for name in names if name.startswith(prefix))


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

    ask = partial(HfApi().repo_info, revision=place.revision or "main", repo_type=place.kind)
    info = _with_retries(partial(ask, place.repo, timeout=60))
    _require_commit(place, str(info.sha))
    return info


def _require_commit(place: HubAddress, commit: str) -> None:
    """Some mirrors have one revision of a repository, and serve it whichever is asked for."""
    if place.is_pinned and commit != place.revision:
        _save_note(place._replace(path=""), None)  # The listing may be that revision's too.
        raise WeightsError(
            f"{_repository_address(place)} is pinned, but the hub answered with commit {commit}. "
            "Use a mirror (HF_ENDPOINT) that has the pinned commit, or run "
            "`hatch-weights pin --upgrade`."
        )


def _read_card(place: HubAddress) -> dict[str, Any]:
    """The header of a repository's README.md, for a mirror whose API leaves the card out."""
    from huggingface_hub import metadata_load

    try:
        path, _ = fetch(f"{_repository_address(place)}/README.md", None)
    except WeightsError as error:
        reply = _response_behind(error.__context__)
        if reply is not None and reply.status_code == 404:  # A repository need not have a card.
            return {}
        raise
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
        if _commit_of(path, place) == place.revision:
            known = _known_hash(path, place)
            with suppress(Exception):  # Another tool's copy must be usable with no network.
                if not known and (known := _ask_for_hash(place)):
                    _save_note(place, known)
            if _has_hash(path, digest, known):
                return path, digest
    return None


def _cached_listing(place: HubAddress) -> list[str]:
    """The listing of a commit that a recent `hf download` keeps beside the files."""
    for folder in _caches():
        with suppress(Exception):  # There is none, or the library is too old to keep one.
            from huggingface_hub import get_cached_repo_tree as tree

            files = tree(
                place.repo, repo_type=place.kind, revision=place.revision, cache_dir=folder
            )
            return [file.path for file in files]
    return []


def _commit_of(path: Path, place: HubAddress) -> str:
    """The commit that a cached file is from. Its path ends in snapshots/COMMIT/FILE."""
    return path.parents[place.path.count("/")].name


def _known_hash(path: Path, place: HubAddress) -> str | None:
    """The hash that a cached file should have, if that can be told without the network.

    The file is a link to a blob that is named for its hash. Only that first link is read, since the
    blob may link to a file with another name. Without links, a note saved at download has the hash.
    """
    with suppress(OSError):
        blob = Path(os.readlink(path))
        if blob.parent.name == "blobs" and _HASH.fullmatch(blob.name):
            return blob.name
    note: str | None = _read_note(place)
    return note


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


def _save_note(place: HubAddress, fact: object) -> None:
    """Keep a file's hash or a repository's listing, so that later builds need no network."""
    with suppress(WeightsError):
        note = cache.area(AREA) / f"{fingerprint(*place)}.json"
        write_together({note: json.dumps(fact).encode()})


def _read_note(place: HubAddress) -> Any:
    with suppress(OSError, ValueError, WeightsError):
        return json.loads((cache.root() / AREA / f"{fingerprint(*place)}.json").read_bytes())
    return None


def _with_retries(request: Callable[[], _Result]) -> _Result:
    """Make a request, and repeat it while the hub answers with 429 or a server error."""
    from ..runtime._shared import http

    for failures in range(1, http.ATTEMPTS):
        try:
            return request()
        except Exception as error:
            reply = _response_behind(error)
            if reply is None or not http.is_temporary(reply.status_code):
                raise
        pause = http.pause_after(failures, reply.headers)
        # The header reads `"api";r=0;t=55`: no requests remain for the next 55 seconds.
        if limit := re.search(r"\br=0\s*;\s*t=(\d+)", reply.headers.get("RateLimit", "")):
            pause = max(pause, float(limit[1]))
        pause = min(pause, _LONGEST_PAUSE)
        cause = "its rate limit" if reply.status_code == 429 else f"HTTP {reply.status_code}"
        print(f"The hub answered with {cause}. Waiting {pause:.0f} s.", file=sys.stderr, flush=True)
        time.sleep(pause)
    return request()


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
            "repository, set HF_TOKEN. To build offline, build once online first."
        ) from None

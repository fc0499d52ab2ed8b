"""Download one URL to a file, for the build and for the loader.

This module imports the network stack, so import it only when there is something to download.
"""

import os
import re
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPException, HTTPResponse, InvalidURL
from pathlib import Path
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

from .disk import BLOCK
from .errors import WeightsError
from .fork import forks_allowed

ATTEMPTS = 5  # In a row that receive no new bytes.
_TIMEOUT = "HATCH_WEIGHTS_TIMEOUT"
_URL_SAFE = "%/:=&?~+!$,;'@()*[]"


class _TemporaryError(Exception):
    """A failure that is worth a retry, with the reply's headers if there was a reply."""

    def __init__(self, cause: str, headers: Any = None) -> None:
        super().__init__(cause)
        self.headers = headers or {}


def download(
    url: str,
    target: Path,
    progress: Callable[[int, int], None],
    *,
    limit: float = float("inf"),
    login: Callable[[str], dict[str, str]] = lambda _: {},
) -> str:
    """Complete `target`, which may hold the start of the file. Returns its Content-Encoding.

    `progress` gets the bytes so far and the total, which is 0 if the server does not tell.
    `login` gives the headers that authenticate a request, and is asked again after a redirect.
    A WeightsError has the cause and the fix, and the caller adds the address.
    """
    target.touch()
    failures, furthest = 0, target.stat().st_size
    while True:
        try:
            with _get(url, target.stat().st_size, login) as reply:
                _save(reply, target, limit, progress)
                return reply.headers.get("Content-Encoding", "").strip().lower()
        except _TemporaryError as error:
            size = target.stat().st_size
            failures, furthest = (1, size) if size > furthest else (failures + 1, furthest)
            if failures == ATTEMPTS:
                raise WeightsError(
                    f"{error}, {ATTEMPTS} times in a row. Check the network and any proxy, or "
                    f"raise {_TIMEOUT} (seconds). The next try resumes the download."
                ) from None
            pause = min(pause_after(failures, error.headers), 30)
            with forks_allowed():
                time.sleep(pause)


def is_temporary(status: int) -> bool:
    """Whether a request that got this HTTP status may succeed later."""
    return status in (408, 425, 429) or status >= 500


def pause_after(failures: int, headers: Any) -> float:
    """The seconds to wait: twice as many after each failure, or what Retry-After asks for."""
    text = headers.get("Retry-After", "").strip()
    asked = float(text) if text.isdecimal() else 0
    if date := parsedate_tz(text):
        asked = mktime_tz(date) - time.time()
    return max(asked, 0.25 * (1 << failures - 1))


def seconds_from(variable: str, default: float) -> float:
    """Read a timeout from the environment."""
    with suppress(ValueError):
        if 0 < (seconds := float(os.environ.get(variable) or default)) < 1e6:
            return seconds
    raise WeightsError(f"{variable} is not a number of seconds. Correct or unset it.")


def _get(url: str, offset: int, login: Callable[[str], dict[str, str]]) -> HTTPResponse:
    """Request a file from `offset` on, following redirects."""
    # With no handler for redirects or errors, every reply comes back here. The context is our
    # own, because some apps turn off the verification of certificates in urllib's default one.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.UnknownHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler(context=ssl.create_default_context()))
    headers = {"User-Agent": "hatch-weights", **({"Range": f"bytes={offset}-"} if offset else {})}
    for _ in range(10):
        try:
            parts = urlsplit(url)
            path = quote(f"{parts.path}?{parts.query}".removesuffix("?"), _URL_SAFE)
            bare = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
            request = urllib.request.Request(bare, headers={**headers, **login(url)})
            reply: HTTPResponse = opener.open(request, timeout=seconds_from(_TIMEOUT, 30))
            if reply.status in (200, 206) or (reply.status == 416 and offset):
                return reply
            reply.close()
            url = _redirect_of(reply, url)
        except (ValueError, InvalidURL):
            raise WeightsError("an address is not valid. Check it and any proxy's.") from None
        except (OSError, HTTPException) as error:
            raise _network_error(error) from None
    raise WeightsError("it redirects too many times. Use the file's direct link.")


def _redirect_of(reply: HTTPResponse, url: str) -> str:
    """Where a reply without the file sends us next. Raises if it is no safe redirect."""
    if is_temporary(reply.status):
        raise _TemporaryError(f"HTTP {reply.status}", reply.headers)
    if reply.status in (401, 403, 407):
        raise WeightsError(f"HTTP {reply.status}. The server or a proxy wants credentials.")
    if reply.status not in (301, 302, 303, 307, 308) or "Location" not in reply.headers:
        raise WeightsError(f"HTTP {reply.status}. Check the address.")
    target = urljoin(url, quote(reply.headers["Location"], f"{_URL_SAFE}#", "latin-1"))
    if urlsplit(target).scheme not in ("https", urlsplit(url).scheme):
        raise WeightsError("it redirects to an address that is not https. Use an https link.")
    return target


def _save(
    reply: HTTPResponse, target: Path, limit: float, progress: Callable[[int, int], None]
) -> None:
    """Write a reply's body at its place in the file."""
    have, start, total = target.stat().st_size, 0, reply.length or 0
    content_range = reply.headers.get("Content-Range", "")
    if reply.status == 416 and content_range == f"bytes */{have}":
        return  # An earlier try received the whole file.
    if reply.status == 206 and (found := re.match(r"bytes (\d+)-\d+/(\d*)", content_range)):
        start, total = int(found[1]), int(found[2] or 0)
    if reply.status == 416 or start > have:
        os.truncate(target, 0)
        raise _TemporaryError("the server refused to resume")
    with target.open("r+b") as file:
        file.truncate(file.seek(start))
        while block := _receive(reply):
            if max(total, file.tell() + len(block)) > limit:
                file.truncate(0)
                raise WeightsError("the reply is longer than the file can be. Check the address.")
            file.write(block)
            file.flush()  # A child that is forked meanwhile must inherit no unwritten bytes.
            progress(file.tell(), total)
        if file.tell() < total:
            raise _TemporaryError("the connection was cut off")


def _receive(reply: HTTPResponse) -> bytes:
    try:
        with forks_allowed():
            return reply.read1(BLOCK)  # read() would lose what had arrived before a stall.
    except (OSError, HTTPException) as error:
        raise _network_error(error) from None


def _network_error(error: Exception) -> Exception:
    cause = error.reason if isinstance(error, urllib.error.URLError) else error
    if isinstance(cause, ssl.SSLCertVerificationError):
        fix = "Point SSL_CERT_FILE to the certificate of the authority that signed it."
        return WeightsError(f"its certificate is not trusted ({cause.verify_message}). {fix}")
    if isinstance(cause, HTTPException):  # Its text is whatever the server sent.
        cause = "the connection was cut off"
    return _TemporaryError(str(cause))

"""Download one URL to a file, retrying after timeouts, cut-offs and temporary errors."""

from __future__ import annotations

import base64
import http.client
import netrc
import os
import re
import ssl
import time
import urllib.error
import urllib.request
import zlib
from collections.abc import Mapping
from contextlib import suppress
from email.message import Message
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from urllib.parse import quote, unquote, urljoin, urlsplit

from .._config import urls
from .._config.values import seconds_from
from .._progress import Progress
from ..runtime._shared.disk import BLOCK
from ..runtime._shared.errors import WeightsError

TIMEOUT_VARIABLE = "HATCH_WEIGHTS_TIMEOUT"
_TIMEOUT = 30.0
ATTEMPTS = 5  # In a row that receive no new bytes.
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 30.0
_REDIRECTS = 10
TEMPORARY_STATUSES = {408, 425, 429, 500, 502, 503, 504}
_URL_SAFE = "%/:=&?~+!$,;'@()*[]"


class _TemporaryError(Exception):
    """A failure that is worth a retry."""

    def __init__(self, cause: str, pause: float = 0) -> None:
        super().__init__(cause)
        self.pause = pause


class DecodingError(WeightsError):
    """A download could not be decoded as its Content-Encoding says."""


def download(url: str, target: Path) -> str | None:
    """Complete `target`, which may hold the start of the file from an earlier attempt.

    Returns its Content-Encoding, if the server used one although none was asked for.
    """
    target.touch()
    failures, furthest = 0, target.stat().st_size
    while True:
        try:
            return _attempt(url, target)
        except _TemporaryError as error:
            size = target.stat().st_size
            failures, furthest = (1, size) if size > furthest else (failures + 1, furthest)
            if failures == ATTEMPTS:
                raise _download_error(
                    url,
                    f"{error}, {ATTEMPTS} times in a row",
                    f"Check the network and any proxy, or raise {TIMEOUT_VARIABLE} (seconds). "
                    "The next build resumes the download.",
                ) from None
            wait_before_retry(failures, error.pause)


def wait_before_retry(failures: int, asked: float) -> None:
    """Wait twice as long after each failure, or for the seconds that the server asked for."""
    time.sleep(min(max(asked, _FIRST_PAUSE * 2 ** (failures - 1)), _LONGEST_PAUSE))


def decode(url: str, target: Path, encoding: str) -> None:
    """Replace an encoded download with the file itself, or remove it if that cannot be done."""
    decoded = target.with_suffix(".decoded")
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # That takes both gzip and zlib framing.
    try:
        with suppress(zlib.error), target.open("rb") as file, decoded.open("wb") as output:
            while not stream.eof and (block := stream.unconsumed_tail or file.read(BLOCK)):
                output.write(stream.decompress(block, BLOCK))
            output.write(stream.flush())
        target.unlink()
        if not stream.eof:
            cause = f"its Content-Encoding is {encoding[:20]!r}, and it is cut short or not gzip"
            raise DecodingError(
                str(_download_error(url, cause, "Have the server send it unencoded."))
            )
        decoded.replace(target)
    finally:
        decoded.unlink(missing_ok=True)


def _attempt(url: str, target: Path) -> str | None:
    have = target.stat().st_size
    with _open(url, have) as response, target.open("r+b") as file:
        start, total = _range_of(response)
        if response.status == 416 or start > have:
            file.truncate(0)
            raise _TemporaryError("the server refused to resume")
        file.truncate(file.seek(start))
        name = unquote(urlsplit(url).path.rpartition("/")[2])
        with Progress(f"Downloading {name}", max(total - start, 0)) as progress:
            while block := _receive(response):
                file.write(block)
                progress.advance(len(block))
        if file.tell() < total:
            raise _TemporaryError("the connection was cut off")
    encoding = response.headers.get("Content-Encoding", "").strip().lower()
    return None if encoding in ("", "identity", "none", "utf-8", "binary") else encoding


def _receive(response: http.client.HTTPResponse) -> bytes:
    try:
        return response.read1(BLOCK)  # read() would lose what had arrived before a stall.
    except (OSError, http.client.HTTPException) as error:
        raise _TemporaryError(_describe(error)) from None


def _range_of(response: http.client.HTTPResponse) -> tuple[int, int]:
    """Where the body starts in the file, and the file's size, or 0 if it is not known."""
    found = re.match(r"bytes (\d+)-\d+/(\d*)", response.headers.get("Content-Range", ""))
    if response.status == 206 and found:
        return int(found[1]), int(found[2] or 0)
    return 0, response.length or 0


def _open(first: str, offset: int) -> http.client.HTTPResponse:
    # With no redirect or error handler, every response comes back here.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler())
    opener.add_handler(urllib.request.UnknownHandler())
    url = first
    for _ in range(_REDIRECTS):
        try:
            response: http.client.HTTPResponse = opener.open(
                _request(url, first, offset), timeout=seconds_from(TIMEOUT_VARIABLE, _TIMEOUT)
            )
        except (ValueError, http.client.InvalidURL):
            raise _download_error(
                first, "its address is not valid", "Check it and any proxy's."
            ) from None
        except (OSError, http.client.HTTPException) as error:
            if isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError):
                fix = "Point SSL_CERT_FILE to the certificate of the authority that signed it."
                raise _download_error(first, _describe(error), fix) from None
            raise _TemporaryError(_describe(error)) from None
        if response.status in (200, 206) or (response.status == 416 and offset):
            return response
        response.close()
        if response.status not in (301, 302, 303, 307, 308) or "Location" not in response.headers:
            raise _status_error(first, response)
        url = _redirect(first, url, response.headers["Location"])
    raise _download_error(first, "it redirects too many times", "Use the file's direct link.")


def _redirect(first: str, current: str, location: str) -> str:
    with suppress(ValueError):
        url = urljoin(current, quote(location, _URL_SAFE, "latin-1"))
        scheme = urlsplit(url).scheme
        if scheme == "https" or (scheme == "http" and all(map(urls.is_loopback, (current, url)))):
            return url
    raise _download_error(
        first, "it redirects to an address that is not https", "Use an https link."
    )


def _request(url: str, first: str, offset: int) -> urllib.request.Request:
    parts = urlsplit(url)
    bare = parts._replace(
        netloc=parts.netloc.rpartition("@")[2],
        path=quote(parts.path, _URL_SAFE),
        query=quote(parts.query, _URL_SAFE),
        fragment="",
    )
    headers = {"User-Agent": "hatch-weights", "Accept-Encoding": "identity"}
    if offset:
        headers["Range"] = f"bytes={offset}-"
    if login := _login(url, first):
        headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    return urllib.request.Request(bare.geturl(), headers=headers)


def _login(url: str, first: str) -> str | None:
    """`user:password` for a URL. The first URL's credentials never go to another server."""
    parts, given = urlsplit(url), urlsplit(first)
    same = (parts.scheme, parts.hostname, parts.port) == (given.scheme, given.hostname, given.port)
    if same and given.username is not None:
        return f"{unquote(given.username)}:{unquote(given.password or '')}"
    # Given no path, Python refuses a file that others can read. curl, git and pip do not.
    for path in [os.environ["NETRC"]] if "NETRC" in os.environ else ["~/.netrc", "~/_netrc"]:
        with suppress(OSError, ValueError, netrc.NetrcParseError):
            if entry := netrc.netrc(os.path.expanduser(path)).hosts.get(parts.hostname or ""):
                return f"{entry[0]}:{entry[2] or ''}"
    return None


def _status_error(url: str, response: http.client.HTTPResponse) -> Exception:
    cause = f"HTTP {response.status} {http.client.responses.get(response.status, '')}".strip()
    if response.status in TEMPORARY_STATUSES:
        return _TemporaryError(cause, retry_after(response.headers))
    if response.status in (401, 403, 407):
        return _download_error(url, cause, "Check the credentials. They can go in ~/.netrc.")
    return _download_error(url, cause, "Check the address.")


def retry_after(headers: Message | Mapping[str, str]) -> float:
    """The seconds to wait, which Retry-After gives as a number or as a date."""
    asked = headers.get("Retry-After", "").strip()
    if asked.isdecimal():
        return int(asked)
    until, now = (parsedate_tz(text) for text in (asked, headers.get("Date", "")))
    return mktime_tz(until) - (mktime_tz(now) if now else time.time()) if until else 0


def _describe(error: Exception) -> str:
    reason = error.reason if isinstance(error, urllib.error.URLError) else error
    if isinstance(reason, TimeoutError):
        return "the connection timed out"
    if isinstance(reason, http.client.HTTPException):  # Its text is whatever the server sent.
        return "the connection was cut off"
    return urls.redact(str(reason))


def _download_error(url: str, cause: str, fix: str) -> WeightsError:
    return WeightsError(f"{urls.public(url)} could not be downloaded: {cause}. {fix}")

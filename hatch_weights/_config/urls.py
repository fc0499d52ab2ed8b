"""Keep the credentials in URLs out of logs, manifests and artifacts."""

from __future__ import annotations

import re
from urllib.parse import urlsplit

# A secret can go by any name, so only parameters known to be harmless are kept.
_HARMLESS = {
    *("dl", "download", "export", "file", "filename", "format", "id", "inline"),
    *("path", "raw", "ref", "rev", "revision", "version"),
}
_URL = re.compile(r"(?i)\b[a-z][a-z0-9+.-]{0,15}://[^\s\"]*[^\s\"'.,:;)}\]]")
_USERINFO = re.compile(r"(?<=://)[^/]*@")
_BROKEN_USERINFO = re.compile(r"(?<=://)[^/:@\[]*:(?!\d+/).*@")  # A password with a slash in it.


def public(url: str) -> str:
    """The URL without its user name, password and any query parameter that may be a secret."""
    address, _, query = _without_login(url).partition("#")[0].partition("?")
    kept = [part for part in query.split("&") if part.partition("=")[0].lower() in _HARMLESS]
    return f"{address}?{'&'.join(kept)}" if kept else address


def redact(text: str) -> str:
    """The text with each URL in it made public."""
    return _URL.sub(lambda match: public(match[0]), text)


def without_logins(text: str) -> str:
    """The text with the user name and password removed from each URL, and all else kept."""
    return _URL.sub(lambda match: _without_login(match[0]), text)


def has_login(url: str) -> bool:
    """Whether a URL has a user name or a password."""
    return _without_login(url) != url


def _without_login(url: str) -> str:
    return _BROKEN_USERINFO.sub("", _USERINFO.sub("", url, count=1), count=1)


def is_loopback(url: str) -> bool:
    """Whether a URL names this machine."""
    import ipaddress

    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

"""Read single values as people write them. Each reader raises ValueError with the fix."""

import ipaddress
import keyword
import re
from decimal import Decimal
from typing import Literal, NamedTuple
from urllib.parse import unquote, urlsplit

from ..runtime._shared import manifest
from . import names, urls
from .alignment import ALIGNMENTS

_SIZE = re.compile(
    r"(?i)\+?(?=\.?\d)(?P<number>(?:\d{1,3}(?:[, ]\d{3}){2,}|\d[\d_]{0,24})?(?:\.\d{0,18})?"
    r"(?:e\+?\d{1,2})?)\s*(?:(?P<prefix>[kmgt])(?P<binary>i)?)?(?:b|bytes?)?"
)
_HUB = re.compile(
    r"hf://(?:(?P<kind>models|datasets|spaces)/)?(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)
SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_RESERVED_NAMES = {manifest.NAME, "py.typed"}


def size(text: str, *, always_binary: bool = False) -> int:
    """A number of bytes, from text such as 100MB or 1.5MiB."""
    match = _SIZE.fullmatch(" ".join(text.split()))
    if not match:
        raise ValueError(
            f"{text[:40]!r} is not a size. Write it like 100MB (MB is 10^6 bytes) or 1.5MiB "
            "(MiB is 2^20), with a dot for decimals and no commas."
        )
    number = Decimal(re.sub(r"[_, ]", "", match["number"]))
    power = "kmgt".index(match["prefix"].lower()) + 1 if match["prefix"] else 0
    if not power and number != int(number):
        raise ValueError(f"{text!r} is not a whole number of bytes. Add a unit, such as MB.")
    return int(number * (1024 if match["binary"] or always_binary else 1000) ** power)


def positive_size(text: str) -> int:
    """A size that is a limit, and so cannot be zero."""
    if not (count := size(text)):
        raise ValueError(f"{text!r} is zero. Give a larger size, or null for no limit.")
    return count


def alignment(text: str) -> int:
    """A size that is a power of two."""
    count = size(text, always_binary=True)  # Here 4K can only mean 4096.
    if count not in ALIGNMENTS:
        raise ValueError(f"{text!r} is not a power of two from 64 to 1GiB. The usual is 4KiB.")
    return count


def sha256(text: str) -> str:
    """A SHA-256 hash in lower case, without any `sha256:` in front."""
    digest = text.strip().lower().removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise ValueError(
            "this is not a SHA-256 hash, which has 64 hexadecimal digits. "
            "Copy it again, or run `sha256sum` on the file."
        )
    return digest


def package(text: str) -> str:
    """The dotted name of a Python package."""
    dotted = re.sub(r"[/\\]", ".", text.strip())
    if not all(part.isidentifier() and not keyword.iskeyword(part) for part in dotted.split(".")):
        raise ValueError(f"{text!r} is not a package name. Write it as it is imported: my_app.")
    return dotted


def project(text: str) -> str:
    """The normalized name of a project or an extra."""
    if not re.fullmatch(r"(?ai)[a-z0-9]([\w.-]{0,98}[a-z0-9])?", text.strip()):
        raise ValueError(
            f"{text[:80]!r} is not a name that PyPI accepts. Use letters, digits and hyphens."
        )
    return names.project_name(text)


def switch(text: str) -> bool:
    """A YAML boolean."""
    if (word := text.strip().lower()) not in SWITCHES:
        raise ValueError(f"{text[:40]!r} is neither true nor false. Write one of those.")
    return SWITCHES[word]


def tolerance(text: str) -> float:
    """A number from 0 up."""
    if not re.fullmatch(r"(?i)(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?", text.strip()):
        raise ValueError(f"{text[:40]!r} is not a number from 0 up. Write it like 0.001 or 1e-3.")
    return float(text)


def pattern(text: str) -> str:
    """An `include` or `exclude` pattern, with forward slashes."""
    plain = text.strip().replace("\\", "/").removeprefix("./")
    if not plain or plain.startswith("/") or ".." in plain.split("/"):
        raise ValueError(f"{text[:80]!r} is not a pattern inside the folder. Write it like *.json.")
    return plain


def model_name(name: str) -> str:
    """A model's name, which becomes the name of a folder beside the loader's files."""
    problem = names.name_problem(name, reserve=len(".onnx.data.9999"))
    if not problem and (name.startswith(("_", ".")) or name.casefold() in _RESERVED_NAMES):
        problem = "the loader keeps such names for its own files"
    if problem:
        raise ValueError(f"{name[:80]!r} is unsafe as a file name: {problem}. Rename the model.")
    return name


def file_name(text: str) -> str:
    """A portable relative path inside a model's folder."""
    name = text.replace("\\", "/")
    if problem := names.path_problem(name):
        raise ValueError(f"{text[:80]!r} is unsafe as a file name: {problem}. Choose another.")
    return name


class HubAddress(NamedTuple):
    """The parts of an hf:// address."""

    kind: str
    repo: str
    revision: str | None
    path: str

    @property
    def is_folder(self) -> bool:
        return not self.path or self.path.endswith("/")

    @property
    def is_pinned(self) -> bool:
        return bool(re.fullmatch(r"[0-9a-f]{40}", self.revision or ""))


def hub_address(address: str) -> HubAddress:
    """Split an hf:// address into its parts."""
    match = _HUB.fullmatch(address)
    if not match or ".." in (match["path"] or "").split("/"):
        raise ValueError(
            "this is not an address on Hugging Face. Write it as "
            "hf://OWNER/REPO@COMMIT/path/to/file, or end it with a slash for a folder."
        )
    kind, revision = (match["kind"] or "models")[:-1], unquote(match["revision"] or "") or None
    return HubAddress(kind, match["repo"], revision, match["path"] or "")


def local_path(text: str) -> str:
    """An address that has to be a path."""
    kind, path = address(text)
    if kind != "path":
        raise ValueError("this has to be a local file. Give its path, relative to this file.")
    return path


def address(text: str) -> tuple[Literal["path", "url", "hf"], str]:
    """The kind of a source's address, and the address in its normal form."""
    text = text.strip()
    scheme = re.match(r"([A-Za-z][\w+.-]+)://", text)
    if not scheme:
        if not text or "\0" in text:
            raise ValueError("this is not a path. Give the file's path, relative to this file.")
        return "path", re.sub(r"\\+", "/", text)
    text = scheme[0].lower() + text[scheme.end() :]
    if text.startswith("hf://"):
        hub_address(text)
        return "hf", text
    if not text.startswith(("http://", "https://")):
        raise ValueError(f"{scheme[0]} is not supported. Use a path, https:// or hf://.")
    _check_url(text)
    if text.startswith("http://") and not _is_loopback(urlsplit(text).hostname or ""):
        raise ValueError("plain http is allowed only for loopback addresses. Use https://.")
    return "url", text


def download_folder(text: str) -> str:
    """The address of the folder that serves a model wheel, with a slash at its end.

    Plain http is allowed, since the loader checks what it gets against the app's own hashes.
    """
    text = text.strip()
    scheme, _, rest = text.partition("://")
    if scheme.lower() not in ("http", "https") or re.search(r"[\s\\]", text):
        raise ValueError(
            "this is not the address of a folder on the web. Write it like "
            "https://example.org/releases/, and percent-encode any special characters."
        )
    if "?" in rest or "@" in unquote(rest.partition("/")[0]) or urls.public(text) != text:
        raise ValueError(
            "this address has a user name, a password or a parameter, and the app's wheel would "
            "publish it. Give the plain address of a folder that needs no credentials."
        )
    _check_url(text)
    if rest.endswith(".whl"):
        raise ValueError("this is the address of a wheel. Give the folder that will serve it.")
    return f"{scheme.lower()}://{rest.removesuffix('/')}/"


def _check_url(text: str) -> None:
    try:
        parts = urlsplit(text)
        is_valid = bool(parts.hostname) and parts.port != 0 and text.isprintable()
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError("this is not a valid URL. Percent-encode any special characters in it.")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

"""Keep the credentials in URLs out of logs, manifests and artifacts."""

import re
from collections.abc import Callable
from urllib.parse import unquote

_URL = re.compile(r"(?i)\b[a-z][a-z0-9+.-]{0,15}://[^\s\"]*[^\s\"'.,:;)}\]]")
_USERINFO = re.compile(r"(?<=://)[^/]*@")
_BROKEN_USERINFO = re.compile(r"(?<=://)[^/:@\[]*:(?!\d+/).*@")  # A password with a slash in it.
# A path can have parameters too: `m.onnx;jsessionid=1`, or `/token=1/m.onnx`.
_PATH_PARAMETER = re.compile(r";[^;/]*|(?<!/)/[^;/=]*=[^;/]*(?=/)")
# The parameters whose names consist of these words say which file is meant, as `FilePath` does.
_NAMES_A_FILE = re.compile(
    r"(?i)(?:alt|branch|commit|dir|dl|download|export|file|format|generation|id|inline|model|name"
    r"|path|raw|ref|repo|rev|revision|tag|type|v|version|[-_])+"
)
_FILE_NAME = re.compile(
    r"(?i)\.(?:onnx|onnx_data|data|bin|json|txt|model|npy|npz|ya?ml)(?:$|[?&;])"
)
_SECRET = re.compile(r"(?i)auth|cred|key|jwt|passw|pwd|secret|sess|sig|ticket|token")


def public(url: str) -> str:
    """The URL with only the parts that say which file it means. A secret can go by any name."""

    def is_kept(name: str, value: str) -> bool:
        has_url = re.search(r"[?;&]|://.*@", unquote(value))  # It may have credentials of its own.
        names_a_file = _NAMES_A_FILE.fullmatch(name) or _FILE_NAME.search(value or name)
        return bool(names_a_file) and not has_url

    return _with_parameters(_without_login(url).partition("#")[0], is_kept)


def redact(text: str) -> str:
    """The text with each URL in it made public."""
    return _URL.sub(lambda match: public(match[0]), text)


def without_logins(text: str) -> str:
    """Prose without the logins and tokens in its URLs. The links keep all else, for readers."""

    def cleaned(match: re.Match[str]) -> str:
        url, _, fragment = _without_login(match[0]).partition("#")
        url = _with_parameters(url, lambda name, _: not _SECRET.search(name))
        return url if not fragment or "=" in fragment else f"{url}#{fragment}"

    return _URL.sub(cleaned, text)


def may_lose_its_file(url: str) -> bool:
    """Whether `public` removes a parameter that looks like no secret, and leaves no file name."""
    url = _without_login(url).partition("#")[0]
    return url != public(url) and url == without_logins(url) and not _FILE_NAME.search(public(url))


def _without_login(url: str) -> str:
    return _BROKEN_USERINFO.sub("", _USERINFO.sub("", url, count=1), count=1)


def _with_parameters(url: str, is_kept: Callable[[str, str], bool]) -> str:
    """The URL with only some of the parameters in its path and query."""

    def kept(match: re.Match[str]) -> str:
        name, _, value = match[0][1:].partition("=")
        is_folder = match[0].startswith("/") and not _SECRET.search(name)  # Such as /lang=en/.
        return match[0] if is_folder or is_kept(name, value) else ""

    path, _, query = url.partition("?")
    query = re.sub(r"[&;][^&;]*", kept, f"&{query}")
    return _PATH_PARAMETER.sub(kept, path) + (f"?{query[1:]}" if query[1:] else "")

"""Names: which are safe as file names on every platform, and which count as the same."""

import re
import unicodedata

from packaging.utils import canonicalize_name

_WINDOWS_DEVICE = re.compile(r"(?i)(con|prn|aux|nul|com[0-9¹²³]|lpt[0-9¹²³]) *(\..*)?")
_LONGEST = 255


def name_problem(name: str, reserve: int = 0) -> str | None:
    """Why one component of a path is not portable, leaving `reserve` bytes for a suffix."""
    if not name:
        return "it is empty"
    if bad := next((c for c in name if c in '/\\:*?"<>|' or _is_invisible(c)), None):
        return f"it contains {bad!r}"
    if name != name.strip() or name.endswith("."):
        return "it begins or ends with a space, or ends with a dot"
    if _WINDOWS_DEVICE.fullmatch(name):
        return "Windows reserves it for a device"
    if len(name.encode()) + reserve > _LONGEST:
        return f"it is longer than {_LONGEST - reserve} bytes"
    return None


def path_problem(path: str) -> str | None:
    """Why a relative path is not portable, if it is not."""
    return next(filter(None, map(name_problem, path.split("/"))), None)


def case_folded(name: str) -> str:
    """A key that is equal for names that macOS or Windows treat as the same file."""
    return unicodedata.normalize("NFC", name).casefold()


def _is_invisible(character: str) -> bool:
    return unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp")


def project_name(requirement: str) -> str:
    """The normalized name that a requirement, or a bare project name, refers to."""
    return canonicalize_name(re.split(r"[^\w.-]", requirement.strip())[0])

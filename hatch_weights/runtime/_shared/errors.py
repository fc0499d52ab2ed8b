"""What users are told: errors, warnings, and the parts of their messages."""

from collections.abc import Iterable

from .fork import forks_delayed

# The loader's own import name, such as `my_app._weights`.
LOADER = __name__.rsplit(".", 2)[0]

_said: set[str] = set()


class WeightsError(Exception):
    """A model cannot be used. The message names the file, the cause and the fix."""


class UnknownNameError(WeightsError, KeyError):
    """No model, tensor or file has this name."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would print the message's repr.


class MissingDependencyError(WeightsError, ImportError):
    """numpy or onnxruntime is needed and is not installed."""


class CacheUnavailableError(WeightsError):
    """A cache entry cannot be made or used here. `mode="auto"` carries on without it."""


def warn_once(message: str, topic: str | None = None, *, is_minor: bool = False) -> None:
    """Log a message, unless it or another on the same topic has been logged.

    A minor one is logged as information, which Python does not show by default.
    """
    if (topic or message) not in _said:
        _said.add(topic or message)
        with forks_delayed():
            import logging
        logging.getLogger(LOADER).log(logging.INFO if is_minor else logging.WARNING, message)


def format_size(size: int) -> str:
    """A number of bytes in decimal units, for a message."""
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"


def short_cause(error: Exception) -> str:
    """The end of an error from onnxruntime, where it names the cause, on one line."""
    return " ".join(str(error).split())[-300:]


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    with forks_delayed():
        import difflib

    by_fold = {name.casefold(): name for name in known}
    close = difflib.get_close_matches(word.casefold(), by_fold, n=1)
    return f" Did you mean {by_fold[close[0]]!r}?" if close else ""


def unknown_name(kind: str, name: object, known: Iterable[str], owner: str) -> UnknownNameError:
    """The error for a name that is not among the known ones, with the nearest of them."""
    choices = list(known)
    listed = ", ".join(map(repr, choices[:10])) + (", ..." if len(choices) > 10 else "")
    # Mapping.get() comes through here, so a miss in a huge model must stay cheap.
    hint = suggestion(str(name), choices) if len(choices) <= 1000 else ""
    return UnknownNameError(f"{owner} has no {kind} {name!r}.{hint} It has: {listed or 'none'}.")


def missing_dependency(module: str, purpose: str, cause: ImportError) -> MissingDependencyError:
    """The error for a library that cannot be imported, with the command that installs it."""
    return MissingDependencyError(
        f"{purpose} needs {module}, which cannot be imported ({cause}). "
        f"Run `pip install {module}`, and list it in the app's dependencies."
    )

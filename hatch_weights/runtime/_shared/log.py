"""Warnings that are worth one line in a process's log."""

from __future__ import annotations

from .fork import forks_delayed

# The loader's own import name, such as `my_app._weights`.
LOADER = __name__.rsplit(".", 2)[0]

_said: set[str] = set()


def warn_once(message: str, topic: str | None = None, *, is_minor: bool = False) -> None:
    """Log a message, unless it or another on the same topic has been logged.

    A minor one is logged as information, which Python does not show by default.
    """
    if (topic or message) not in _said:
        _said.add(topic or message)
        with forks_delayed():
            import logging
        logging.getLogger(LOADER).log(logging.INFO if is_minor else logging.WARNING, message)

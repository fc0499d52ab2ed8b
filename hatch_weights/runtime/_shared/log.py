"""Warnings that are worth one line in a process's log."""

from __future__ import annotations

# The loader's own import name, such as `my_app._weights`.
LOADER = __name__.rsplit(".", 2)[0]

_said: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    import logging

    if topic not in _said:
        _said.add(topic)
        logging.getLogger(LOADER).warning(message)

"""Write entries of models.yaml, for `init` and for errors that show what to add."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from .names import case_folded
from .values import model_name

_KEYWORDS = {"y", "n", "yes", "no", "on", "off", "true", "false", "null"}


class Proposal(NamedTuple):
    """An entry of models.yaml that has no name yet."""

    source: str
    keep_path: bool = False
    files: tuple[str, ...] = ()  # Files named after the graph, such as voice.onnx.json.
    exclude: tuple[str, ...] = ()


def models_section(models: Iterable[Proposal | str]) -> str:
    """The `models:` key for some sources, each under a name of its own."""
    proposals = [Proposal(model) if isinstance(model, str) else model for model in models]
    lines = ["models:"]
    for name, model in zip(model_names(p.source for p in proposals), proposals, strict=True):
        lines += [f"  {yaml_scalar(name)}:", f"    source: {yaml_scalar(model.source)}"]
        if model.keep_path:
            lines.append("    keep-path: true")
        if model.exclude:
            lines += [
                "    exclude:",
                *(f"      - {yaml_scalar(pattern)}" for pattern in model.exclude),
            ]
        if model.files:
            lines.append("    files:")
        for file in model.files:
            renamed = f"{name}.onnx{file.removeprefix(model.source)}"
            if model.keep_path or renamed == posixpath.basename(file):
                lines.append(f"      - {yaml_scalar(file)}")
            else:  # The graph is renamed after the model, so rename this file to match.
                lines += [
                    f"      - source: {yaml_scalar(file)}",
                    f"        name: {yaml_scalar(renamed)}",
                ]
    return "\n".join(lines)


def model_names(sources: Iterable[str]) -> Iterator[str]:
    """A valid and distinct model name for each source, made from its path."""
    taken: set[str] = set()
    for source in sources:
        name = next(name for name in _names_for(source) if case_folded(name) not in taken)
        taken.add(case_folded(name))
        yield name


def _names_for(source: str) -> Iterator[str]:
    folder, file = posixpath.split(source)
    stem = posixpath.splitext(file)[0]
    for option in (stem, f"{posixpath.basename(folder)}-{stem}", f"{folder}-{stem}"):
        with suppress(ValueError):
            yield model_name(re.sub(r"[^\w.-]+", "-", option).strip("_.-"))
    yield from (f"model-{number}" for number in count(1))


def yaml_scalar(text: str) -> str:
    """Text in a form that every YAML reader takes for that same text."""
    is_plain = re.fullmatch(r"(?:[^\W\d]|\.\./)[\w./-]*", text) and text.lower() not in _KEYWORDS
    return text if is_plain else json.dumps(text, ensure_ascii=False)

"""Write entries of models.yaml, for `init` and for errors that show what to add."""

import glob
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from .edit import yaml_lines
from .names import case_folded
from .values import model_name


class Proposal(NamedTuple):
    """An entry of models.yaml that has no name yet."""

    source: str
    keep_path: bool = False
    files: tuple[str, ...] = ()  # Files named after the graph, such as voice.onnx.json.
    include: tuple[str, ...] = ()  # The names of a folder's files.


def models_section(models: Sequence[Proposal], taken: Iterable[str] = ()) -> str:
    """The `models:` key for some sources, each under a name of its own that is not `taken`."""
    names, entries = model_names((model.source for model in models), taken), {}
    for name, model in zip(names, models, strict=True):
        entry = {
            "source": model.source,
            "keep-path": model.keep_path,
            "include": [glob.escape(file) for file in model.include],
            "files": [_file_item(file, model, name) for file in model.files],
        }
        entries[name] = {key: value for key, value in entry.items() if value}
    return "\n".join(yaml_lines({"models": entries}))


def _file_item(file: str, model: Proposal, name: str) -> object:
    """The graph is renamed after the model, so a file named after the graph is renamed too."""
    renamed = f"{name}.onnx{file.removeprefix(model.source)}"
    keeps_name = model.keep_path or renamed == posixpath.basename(file)
    return file if keeps_name else {"source": file, "name": renamed}


def model_names(sources: Iterable[str], taken: Iterable[str] = ()) -> Iterator[str]:
    """A valid and distinct model name for each source, made from its path."""
    used = set(map(case_folded, taken))
    for source in sources:
        name = next(name for name in _names_for(source) if case_folded(name) not in used)
        used.add(case_folded(name))
        yield name


def _names_for(source: str) -> Iterator[str]:
    folder, file = posixpath.split(source)
    stem = posixpath.splitext(file)[0]
    for option in (stem, f"{posixpath.basename(folder)}-{stem}", f"{folder}-{stem}"):
        with suppress(ValueError):
            yield model_name(re.sub(r"[^\w.-]+", "-", option).strip("_.-"))
    yield from (f"model-{number}" for number in count(1))

"""Match the globs and patterns of models.yaml, for a build and for an editable install."""

import glob
import os
import posixpath
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple


class Search(NamedTuple):
    """A search of a local folder for some of a model's files."""

    folder: str
    pattern: str
    prefix: str | None  # Where the matches go in the model. None for the model's own folder.

    def run(self) -> list[str]:
        """The names below the folder that match."""
        found = files_matching(f"{glob.escape(self.folder)}/{self.pattern}")
        return sorted(Path(path).relative_to(self.folder).as_posix() for path in found)


def is_included(name: str, patterns: Sequence[str]) -> bool:
    """Whether `include` chooses a file. Only a pattern with its dot chooses a hidden file."""
    if is_hidden(name):
        return any(matches(name, pattern) for pattern in filter(is_hidden, patterns))
    return not patterns or any(matches(name, pattern) for pattern in patterns)


def is_hidden(name: str) -> bool:
    """Whether a file or one of its folders has a name that begins with a dot."""
    return any(part.startswith(".") for part in name.split("/"))


def matches(name: str, pattern: str) -> bool:
    """As in Hugging Face's own patterns, `*` crosses folders. A folder matches its files."""
    forms = {pattern, pattern.replace("**/", ""), posixpath.join(pattern, "*")}
    return name == pattern or any(fnmatchcase(name, form) for form in forms)


def files_matching(pattern: str) -> list[str]:
    """The files that a glob matches. As in a shell, hidden files do not count."""
    found = {path for path in _expand(pattern) if not os.path.isdir(path)}
    return sorted(path for path in found if "__pycache__" not in Path(path).parts)


def _expand(pattern: str) -> Iterator[str]:
    """Expand `**` here, because glob's own follows symbolic links round in circles."""
    head, stars, tail = f"{pattern}/".partition("/**/")
    if not stars:
        yield from glob.glob(pattern)
        return
    for top in glob.glob(f"{head}/"):
        for folder in _folders_below(top, set(), is_linked=False):
            yield from _expand(f"{glob.escape(folder)}/{tail.rstrip('/') or '*'}")


def _folders_below(folder: str, seen: set[Path], *, is_linked: bool) -> Iterator[str]:
    """Skip a link to a folder above it, and a link behind a link to a folder already seen."""
    yield folder.rstrip("/\\")
    here = Path(folder).resolve()
    seen.add(here)
    for child in sorted(glob.glob(f"{glob.escape(folder)}/*/")):
        target = Path(child).resolve()
        is_link = target != here / Path(child).name
        if not (is_link and (here.is_relative_to(target) or (is_linked and target in seen))):
            yield from _folders_below(child.rstrip("/\\"), seen, is_linked=is_linked or is_link)

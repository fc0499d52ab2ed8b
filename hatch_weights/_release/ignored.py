"""The rule that a folder or a glob never ships a file that git ignores by accident."""

import os
import re
import subprocess
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from pathspec import GitIgnoreSpec

from .._config.model import Where
from .project import Project
from .resolve import ResolvedModel

_WILDCARDS = re.compile(r"([*?]|\[[^/]*?\])+")


def ignored_file_problems(
    project: Project, models: Sequence[ResolvedModel]
) -> Iterator[tuple[Where, str]]:
    """Find the files that git ignores, and that a folder or a glob took along.

    Such a file is meant if git ignores whatever that folder or glob could match. To find that
    out, git is asked about a made-up name that matches it too. A folder's graphs are also meant
    if git ignores them all, as it often does for their size, and data goes with its graph.
    """
    if project.folder.is_sdist:  # It holds only what an earlier build has passed.
        return
    for model in models:
        samples = {
            file: [_sample_of(each) for each in globs]
            for file, globs in model.chosen_by.items()
            if file not in globs
        }
        if not samples:
            continue
        graphs = {each.file.path for each in model.local(g.file for g in model.graphs.values())}
        asked = graphs.union(samples, *samples.values())
        ignored = ignored_paths(project.folder.root, asked)
        if graphs <= ignored:
            ignored -= graphs
        for file, made_up in samples.items():
            if file in ignored and not ignored.intersection(made_up):
                yield (
                    model.config.where,
                    f"{project.address_of(file)} would ship with this model, and git ignores it. "
                    "If it is meant to be published, name it under `files` or `include`. "
                    "Otherwise leave it out with `exclude` or a narrower glob, or move it.",
                )


def _sample_of(pattern: Path) -> Path:
    """A path that a glob would match, and that no rule of git's would single out."""
    folder = next(parent for parent in pattern.parents if os.path.isdir(parent))
    return folder / _WILDCARDS.sub("any-name", pattern.relative_to(folder).as_posix())


def ignored_paths(root: Path, paths: Collection[Path]) -> set[Path]:
    """The paths that git ignores. They need not exist."""
    names = {os.fsencode(os.path.abspath(path)): path for path in paths}
    with suppress(OSError):
        command = ["git", "check-ignore", "--stdin", "-z"]
        done = subprocess.run(command, cwd=root, input=b"\0".join(names), capture_output=True)
        if done.returncode in (0, 1):
            return {names[name] for name in done.stdout.split(b"\0") if name in names}
    # git is missing, as in many containers, or a path lies outside a repository.
    return _ignored_by_files(paths)


def _ignored_by_files(paths: Collection[Path]) -> set[Path]:
    """Apply the .gitignore files above each path, of which the nearest that matches decides."""

    @cache
    def rules_in(folder: Path) -> GitIgnoreSpec:
        files = (folder / ".git/info/exclude", folder / ".gitignore")
        texts = (file.read_text("utf-8-sig", "replace") for file in files if os.path.isfile(file))
        return GitIgnoreSpec.from_lines("\n".join(texts).splitlines())

    def is_ignored(path: Path) -> bool:
        for folder in path.parents:
            verdict = rules_in(folder).check_file(path.relative_to(folder).as_posix()).include
            if verdict is not None or os.path.exists(folder / ".git"):
                return bool(verdict)
        return False

    return {path for path in paths if is_ignored(Path(os.path.abspath(path)))}

"""Write files so that they appear whole or not at all.

`Draft` is for an artifact, `write_together` for small files such as the user's models.yaml, and
`staged` for a converted model. Each writes under a hidden name, and renames at the end.
"""

import itertools
import os
import shutil
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from ..runtime._shared.disk import flush
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.lock import locked

_CURRENT_FOLDER, _EXCHANGE = -100, 2  # AT_FDCWD and RENAME_EXCHANGE.


class Draft(AbstractContextManager["Draft"]):
    """An artifact that is being written. It is gone after its `with` block, unless published."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._partial = _hidden_path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self._nameless = _open_nameless(folder)
        self.file: IO[bytes] = self._nameless or self._partial.open("w+b")

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # It flushes, which fails again on a full disk.
            self.file.close()
        _discard(self._partial)

    @property
    def size(self) -> int:
        return self.file.seek(0, os.SEEK_END)

    def publish(self, name: str) -> Path:
        """Give the finished artifact its name, replacing any earlier file of that name."""
        target = self._folder / name
        with explain_write_errors(target):
            if self._nameless:
                _give_name(self._nameless, self._partial)
            self.file.close()
            self._partial.chmod(0o644)  # As Hatchling leaves its artifacts.
            if not (target.is_file() and _exchange(self._partial, target)):
                self._partial.replace(target)
        return target


def set_aside(artifact: Path) -> str:
    """Move an earlier artifact to where `dist/*` does not match it. Returns a line that says so.

    After a failed build it could be released by mistake, but it may hold a model's only copy.
    """
    places = (artifact.parent / ".earlier" / str(n) / artifact.name for n in itertools.count(1))
    place = next(path for path in places if not os.path.lexists(path))
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
        artifact.rename(place)
    except OSError:  # Windows refuses while it is open.
        with suppress(OSError):
            os.removedirs(place.parent)
        return f"{artifact} is from an earlier build. Do not release it."
    return f"{artifact.name} is from an earlier build, and was moved to {place}."


def write_together(
    files: Mapping[Path, bytes], expected: Mapping[Path, bytes | None] | None = None
) -> None:
    """Give small files their new content. If one cannot be written, all stay as they were.

    `expected` has the bytes that the caller read from a file, or None if there was no such file.
    Nothing is written if that has changed. A file keeps its mode, its owner and symbolic links.
    """
    with ExitStack() as cleanup:
        # The old content is written out too, so that undoing needs no room on a full disk.
        old, new, undo = {}, {}, {}
        for path, content in files.items():
            with explain_write_errors(path):
                new[path] = _write_beside(path, content, cleanup)
                old[path] = before = path.read_bytes() if path.exists() else None
                if before is not None:
                    undo[path] = _write_beside(path, before, cleanup)
        for path, before in (expected or {}).items():
            if old.get(path, before) != before:
                raise WeightsError(f"{path} changed meanwhile. Run the command again.")

        with ExitStack() as rollback:
            for path in files:
                target = path.resolve()
                with explain_write_errors(path):
                    os.replace(new[path], target)
                if path in undo:
                    rollback.callback(os.replace, undo[path], target)
                else:
                    rollback.callback(_discard, target)
            rollback.pop_all()


@contextmanager
def staged(destination: Path, earlier: Callable[[], list[Path]] = list) -> Iterator[Path]:
    """Yield an empty folder. What the block puts there is then moved beside `destination`.

    The block writes a file or a folder with the destination's name, and any files that go with
    it. `earlier()` lists the files of the output that these replace, the destination first.
    """
    work = destination.with_name(f".{destination.name}.partial")
    with explain_write_errors(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
        with locked(destination.with_name(f".{destination.name}.lock")):
            shutil.rmtree(work, ignore_errors=True)  # Left by a run that was killed.
            (work / "new").mkdir(parents=True)
            (work / "old").mkdir()
            try:
                yield work / "new"
                _swap(destination, earlier(), work / "new", work / "old")
            finally:
                shutil.rmtree(work, ignore_errors=True)


@contextmanager
def explain_write_errors(target: Path) -> Iterator[None]:
    """Turn an error in writing `target` into a WeightsError that says what to do."""
    try:
        yield
    except (OSError, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or error
        raise WeightsError(
            f"{target} cannot be written: {cause}. Check the space and permissions there, and "
            "close any program that has it open."
        ) from None


def _hidden_path(folder: Path) -> Path:
    return folder / f".hatch-weights-{os.urandom(6).hex()}.partial"


def _discard(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _write_beside(path: Path, content: bytes, cleanup: ExitStack) -> Path:
    """Write a hidden file that can take the place of the file that `path` leads to."""
    partial = _hidden_path(path.resolve().parent)
    cleanup.callback(_discard, partial)
    # A file that only its owner may read can hold a token, so its copy begins private too.
    partial.touch(0o600 if path.exists() else 0o666)
    partial.write_bytes(content)
    flush(partial)
    if path.exists():
        if sys.platform != "win32":
            with suppress(OSError):  # Only root may give a file away.
                os.chown(partial, path.stat().st_uid, path.stat().st_gid)
        shutil.copymode(path, partial)
    return partial


def _swap(destination: Path, earlier: list[Path], new: Path, old: Path) -> None:
    for path in filter(Path.is_file, new.rglob("*")):
        flush(path)
    if folder := next(filter(Path.is_dir, earlier), None):
        raise WeightsError(f"{folder} is a folder. Move it, or choose another destination.")
    _require_closed(earlier)
    if destination.is_dir() and (new / destination.name).is_dir():
        shutil.copymode(destination, new / destination.name)
        destination.rmdir()  # Windows cannot rename over a folder, even an empty one.

    # The old graph leaves first and the new one arrives last. A kill in between leaves no graph,
    # which every reader refuses, and never a graph beside another model's data.
    fresh = sorted(new.iterdir(), key=lambda path: path.name == destination.name)
    moves = [(path, old / path.name) for path in earlier]
    moves += [(path, destination.with_name(path.name)) for path in fresh]
    with ExitStack() as rollback:
        for source, target in moves:
            os.replace(source, target)
            rollback.callback(os.replace, target, source)
        rollback.pop_all()


def _require_closed(paths: list[Path]) -> None:
    """Windows may let a file that is in use be moved aside, and then not let it be removed."""
    if sys.platform == "win32":
        import _winapi

        for path in filter(os.path.isfile, paths):  # Sharing mode 0 fails if anyone has it open.
            access = _winapi.GENERIC_READ | _winapi.GENERIC_WRITE
            _winapi.CloseHandle(
                _winapi.CreateFile(str(path), access, 0, 0, _winapi.OPEN_EXISTING, 0, 0)
            )


def _exchange(first: Path, second: Path) -> bool:
    """Swap two files in one step, where the system can.

    ext4 flushes a file to disk before a rename replaces another, which doubles a build's time.
    Deleting the old file first avoids that too, but a concurrent build could then find no file.
    """
    if sys.platform == "linux":
        with suppress(ImportError, OSError, AttributeError):
            import ctypes

            places = _CURRENT_FOLDER, os.fsencode(first), _CURRENT_FOLDER, os.fsencode(second)
            return bool(ctypes.CDLL(None).renameat2(*places, _EXCHANGE) == 0)
    return False


def _open_nameless(folder: Path) -> IO[bytes] | None:
    """On Linux, open a file with no name, so that a killed build leaves nothing behind."""
    if sys.platform == "linux":
        with suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o644), "w+b")
    return None


def _give_name(file: IO[bytes], path: Path) -> None:
    file.flush()
    try:
        # Given a directory descriptor, os.link uses linkat, which can follow the link in /proc.
        os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())
    except OSError:  # There is no /proc, or hard links are not allowed.
        file.seek(0)
        with path.open("wb") as copy:
            shutil.copyfileobj(file, copy)

"""When the app exits, remove what the cache has of models whose files were only temporary.

People decrypt a model to a temporary file, and would not want it to stay on the disk in the clear.
"""

import atexit
import gc
import os
import sys
import time
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from . import _entry
from ._shared import cache

opened_paths: set[Path] = set()  # The models for which this process has used the cache.


def _prune() -> None:
    # A worker of multiprocessing may be ended without a chance to do this for itself.
    if opened_paths or "multiprocessing" in sys.modules:
        cache.lifelong_leases.clear()
        doomed = {*filter(_is_deleted, opened_paths), *_open_temporary_files()}
        _entry.prune(
            None,
            of_deleted_files=True,
            is_doomed=lambda file: Path(file) in doomed or _looks_temporary(Path(file)),
        )


def _is_deleted(file: Path) -> bool:
    """A path below /proc/self/fd still leads to a file that has lost its name."""
    return not os.path.exists(file) or file.stat().st_nlink == 0


def _open_temporary_files() -> list[Path]:
    """Python deletes a NamedTemporaryFile that is left open only after all exit handlers."""
    kind = getattr(sys.modules.get("tempfile"), "_TemporaryFileWrapper", None)
    objects = gc.get_objects() if kind else []
    return [Path(str(each.name)) for each in objects if type(each) is kind]


def _looks_temporary(file: Path) -> bool:
    """Whether the app wrote a file in a temporary place. A worker's parent deletes that later."""
    temp = getattr(sys.modules.get("tempfile"), "tempdir", None)
    with suppress(OSError):
        started = _start_of_app()
        written = takewhile(lambda path: path.stat().st_ctime >= started, (file, *file.parents))
        # A folder that has the cache too needs no care: if it goes, so does the copy.
        places = (path for path in written if not cache.root().is_relative_to(path))
        return any(path.name.startswith("tmp") or str(path.parent) == temp for path in places)
    return False


def _start_of_app() -> float:
    """When this process or a worker's parent started. Outside Linux, the loader's import."""
    if sys.platform == "linux":
        status = Path(f"/proc/{_PARENT.pid if _PARENT else 'self'}/stat").read_bytes()
        ticks = int(status.rpartition(b")")[2].split()[19]) + 1  # Since the boot, rounded up.
        booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        return booted + ticks / os.sysconf("SC_CLK_TCK")
    return _IMPORTED


class _LastExitHandler:
    """Runs after the app's own exit handlers, which may be what deletes the files.

    Python lets go of its exit handlers once it has called them all.
    """

    has_exited = False  # multiprocessing lets go of them in a new worker too.

    def __call__(self) -> None:
        self.has_exited = True

    def __del__(self) -> None:
        if self.has_exited:
            _prune()


_IMPORTED = time.time()
_PARENT = getattr(sys.modules.get("multiprocessing"), "parent_process", lambda: None)()
atexit.register(_LastExitHandler())
if _PARENT:  # This worker has imported the loader by itself, and may run no exit handlers.
    sys.modules["multiprocessing.util"].Finalize(None, _prune, exitpriority=0)

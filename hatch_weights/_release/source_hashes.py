"""Hash the sources of converted models on another core, while the build goes on.

The SBOM records each source's hash, and computing it takes as long as writing the wheel.
"""

from __future__ import annotations

import hashlib
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from .._archive.content import Blob, Content, SourceFile
from ..runtime._shared.errors import WeightsError
from .project import Project

if TYPE_CHECKING:  # The hashing starts before the planner is imported.
    from .models import ModelPlan

_SMALLEST = 8 << 20  # A smaller file is not worth a thread.
_BLOCK = 4 << 20
# The thread needs the interpreter lock twice for each block. By default it would wait 5 ms each
# time while the build scans a graph, which is longer than the hashing takes.
_SWITCH_INTERVAL = 0.0003

_threads: dict[object, threading.Thread] = {}
_digests: dict[object, str] = {}


def start_early(project: Project) -> None:
    """Begin with the files that are sure to be converted, before any model has been scanned."""
    _threads.clear()
    _digests.clear()
    files = []
    for model in project.models_to_build:
        if model.source.kind == "path" and not model.source.sha256 and model.externalize != "never":
            with suppress(WeightsError):  # It is a folder, or the build will report it.
                files.append(SourceFile.at(project.locate(model.source.address)))
    _start(file for file in files if file.size >= project.config.policy.threshold)


def start(models: Iterable[ModelPlan]) -> None:
    """Begin with the rest: the converted files whose hash is not known from their download."""
    for resolved in (model.resolved for model in models if model.action != "copied"):
        _start(each.file for each in resolved.local(resolved.weights) if not each.sha256)


def sha256_of(blob: Blob) -> str:
    """A blob's hash, which is computed now unless a thread has done it."""
    key = _key(blob) if isinstance(blob, SourceFile) else None
    if thread := _threads.pop(key, None):
        thread.join()
    return _digests.pop(key, None) or Content.of(blob).sha256()


def _start(files: Iterable[SourceFile]) -> None:
    if new := {_key(f): f for f in files if f.size >= _SMALLEST and _key(f) not in _threads}:
        thread = threading.Thread(target=_hash, args=(new.values(),), daemon=True)
        _threads.update(dict.fromkeys(new, thread))
        thread.start()


def _key(file: SourceFile) -> object:
    return file.identity, file.size, file.modified


def _hash(files: Iterable[SourceFile]) -> None:
    interval, block = sys.getswitchinterval(), memoryview(bytearray(_BLOCK))
    sys.setswitchinterval(_SWITCH_INTERVAL)
    for file in files:
        hasher = hashlib.sha256()
        with suppress(OSError, WeightsError), file.open() as stream:  # `sha256_of` reports it.
            while size := stream.readinto(block):  # type: ignore[attr-defined]
                hasher.update(block[:size])
            file.open().close()  # This fails if the file has changed meanwhile.
            _digests[_key(file)] = hasher.hexdigest()
    # Another of these threads may have lowered the interval before this one began.
    sys.setswitchinterval(max(interval, sys.getswitchinterval()))

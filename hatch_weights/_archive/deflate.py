"""Raw deflate streams, made of independent blocks so that threads can share the work."""

import os
import struct
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from .._config.model import Compression
from .content import Content

_ZLIB_LEVEL = 6
_fastest: Any
try:
    from isal import isal_zlib as _fastest

    _FASTEST_LEVEL = 2
except ImportError:
    _fastest, _FASTEST_LEVEL = zlib, _ZLIB_LEVEL

END = b"\x03\x00"  # An empty final block.
_LONGEST_STORED = 0xFFFF
_SAMPLES, _SAMPLE_SIZE = 48, 8192
_BLOCKS_AHEAD = 2
_Result = TypeVar("_Result")


def threaded_map(
    work: Callable[[bytes], _Result], blocks: Iterable[bytes], *, workers: int = 1
) -> Iterator[_Result]:
    """Like `map`, but the work is done by threads while the caller uses earlier results."""
    pending: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for block in blocks:
            pending.append(pool.submit(work, block))
            if len(pending) > workers + _BLOCKS_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def crc32(data: bytes, running: int) -> int:
    """Continue a CRC-32 with the fastest implementation that is installed."""
    return int(_fastest.crc32(data, running))


def is_worth_deflating(content: Content, compression: Compression) -> bool:
    """Whether to compress a file. With `auto`, a sample of it has to shrink by a sixth."""
    if compression != "auto":
        return compression == "deflate"
    sample = content.sample(_SAMPLES, _SAMPLE_SIZE)
    # Always with zlib, so that the choice does not depend on what is installed.
    packed = sum(len(zlib.compress(stretch, 1)) for stretch in sample)
    return 0 < packed * 6 <= sum(map(len, sample)) * 5


def deflated(blocks: Iterable[bytes], *, is_portable: bool = False) -> Iterator[bytes]:
    """Compress blocks into a stretch of a deflate stream. More may follow it, or END.

    With `is_portable` it uses zlib, whose output is the same on every CPU. ISA-L's is not.
    """
    engine, level = (zlib, _ZLIB_LEVEL) if is_portable else (_fastest, _FASTEST_LEVEL)
    return threaded_map(
        partial(_deflate, engine, level), blocks, workers=min(os.cpu_count() or 1, 4)
    )


def deflated_text(block: bytes) -> bytes:
    """Compress a small text with zlib, as a stretch of a deflate stream."""
    return _deflate(zlib, _ZLIB_LEVEL, block)


def stored(block: bytes) -> Iterator[bytes | memoryview]:
    """The block as a stretch of a deflate stream that leaves it uncompressed."""
    view = memoryview(block)
    for start in range(0, len(block), _LONGEST_STORED):
        part = view[start : start + _LONGEST_STORED]
        yield struct.pack("<BHH", 0, len(part), len(part) ^ 0xFFFF)
        yield part


def _deflate(engine: Any, level: int, block: bytes) -> bytes:
    compressor = engine.compressobj(level, zlib.DEFLATED, -zlib.MAX_WBITS)
    # A sync flush ends on a byte boundary without ending the stream.
    return bytes(compressor.compress(block) + compressor.flush(zlib.Z_SYNC_FLUSH))

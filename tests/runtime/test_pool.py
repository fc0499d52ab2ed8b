"""The data file of a prepared entry."""

import random

import pytest

from hatch_weights.runtime._ort import pool as module
from hatch_weights.runtime._ort.pool import PAGE, WINDOWS_GRANULE, Pool, Range


def saved_file(path, contents, chance):
    """Some of the contents with gaps and repeats, as onnxruntime might save them."""
    found = {}
    with path.open("wb") as file:
        for content in chance.choices(contents, k=chance.randrange(12)):
            file.write(chance.randbytes(chance.choice([0, 0, 5, 20_000, 150_000])))
            found[Range(file.tell(), len(content))] = content
            file.write(content)
    return found


@pytest.mark.parametrize("seed", range(40))
def test_every_range_is_kept_aligned_and_stored_once(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "BLOCK", 10_000)  # So that most ranges move in several blocks.
    chance = random.Random(seed)
    contents = [chance.randbytes(chance.choice([9, 4096, 9000, 90_000])) for _ in range(6)]
    contents.append(bytes([contents[0][0] ^ 1]) + contents[0][1:])
    pool, placed = Pool(tmp_path / "pool", PAGE), set()
    for _ in range(3):
        found = saved_file(tmp_path / "saved", contents, chance)
        offsets = pool.absorb(tmp_path / "saved", dict.fromkeys(found, False))
        placed |= {(offsets[part], content) for part, content in found.items()}
    data = pool.path.read_bytes()
    for offset, content in placed:
        assert (offset % PAGE, data[offset : offset + len(content)]) == (0, content)
    assert len(placed) == len({content for _, content in placed})
    assert len(data) == max((offset + len(content) for offset, content in placed), default=0)


def test_a_file_that_a_full_disk_cut_short_is_refused(tmp_path):
    (tmp_path / "saved").write_bytes(bytes(99))
    with pytest.raises(OSError, match="cut short"):
        Pool(tmp_path / "pool", PAGE).absorb(tmp_path / "saved", {Range(0, 100): False})


def test_old_onnxruntime_on_windows_gets_every_blob_on_64_kib(tmp_path):
    (tmp_path / "saved").write_bytes(bytes(range(200)))
    ranges = {Range(start, 50): start >= 100 for start in range(0, 200, 50)}
    offsets = Pool(tmp_path / "pool", WINDOWS_GRANULE).absorb(tmp_path / "saved", ranges)
    assert list(offsets.values()) == [0, PAGE, WINDOWS_GRANULE, 2 * WINDOWS_GRANULE]

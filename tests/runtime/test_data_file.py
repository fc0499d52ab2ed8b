"""The data file of a prepared entry."""

import hashlib
import random

import pytest

from hatch_weights.runtime._prepare.datafile import PAGE, WINDOWS_GRANULE, DataFile, Span

pytestmark = pytest.mark.fast


def saved_file(path, contents, chance):
    """Some of the contents with gaps and repeats, as onnxruntime might save them."""
    found = {}
    with path.open("wb") as file:
        for content in chance.choices(contents, k=chance.randrange(12)):
            file.write(chance.randbytes(chance.choice([0, 0, 5, 20_000, 150_000])))
            found[Span(path, file.tell(), len(content))] = content
            file.write(content)
    return found


@pytest.mark.parametrize("seed", range(12))
def test_every_range_is_kept_aligned_and_stored_once(seed, tmp_path):
    chance = random.Random(seed)
    contents = [chance.randbytes(chance.choice([9, 4096, 9000, 1_100_000])) for _ in range(6)]
    contents.append(bytes([contents[0][0] ^ 1]) + contents[0][1:])
    contents.append(contents[1][:-1] + bytes([contents[1][-1] ^ 1]))
    file, placed = DataFile(tmp_path / "data"), set()
    for _ in range(3):
        found = saved_file(tmp_path / "saved", contents, chance)
        placed |= {(file.add(span), content) for span, content in found.items()}
    data = file.path.read_bytes()
    for offset, content in placed:
        assert (offset % PAGE, data[offset : offset + len(content)]) == (0, content)
    assert len(placed) == len({content for _, content in placed})
    assert len(data) == max((offset + len(content) for offset, content in placed), default=0)
    assert file.describe() == {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def test_a_file_that_a_full_disk_cut_short_is_refused(tmp_path):
    (tmp_path / "saved").write_bytes(bytes(99))
    with pytest.raises(OSError, match="cut short"):
        DataFile(tmp_path / "data").add(Span(tmp_path / "saved", 0, 100))


def test_old_onnxruntime_on_windows_gets_everything_on_64_kib(tmp_path):
    file = DataFile(tmp_path / "data", WINDOWS_GRANULE)
    offsets = [file.append([b"fifty"] * 10).offset for _ in range(3)]
    assert offsets == [0, WINDOWS_GRANULE, 2 * WINDOWS_GRANULE]

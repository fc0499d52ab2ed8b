import io
import zipfile
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hatch_weights._archive import zip as writer
from hatch_weights._archive.content import BLOCK, Content, Extent, MemoryBlob, Zeros
from tests.support.zips import check_strictly

DATE = (2020, 2, 2, 0, 0, 0)


def write(path, files):
    with path.open("wb") as output:
        archive = writer.ZipWriter(output)
        for name, data in files.items():
            member = writer.MemberHeader(name, DATE, writer.STORED, len(data), crc=zlib.crc32(data))
            archive.add(member, [data], align=name != "filler")
        archive.close()
    with zipfile.ZipFile(path) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == files
    return check_strictly(path)


@pytest.mark.parametrize("limit", [0xFFFFFFFF, 1000], ids=["zip32", "zip64"])
@pytest.mark.parametrize("size", [10, 1 << 20])
def test_members_are_aligned_from_every_awkward_distance(size, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_LIMIT", limit)
    for filler in range(65536 - 130, 65536 - 40):
        starts = write(tmp_path / "a.zip", {"filler": bytes(filler), "重": b"w" * size})
        assert starts["重"] % 4096 == 0


def test_more_members_than_a_classic_zip_can_count(tmp_path):
    assert len(write(tmp_path / "a.zip", dict.fromkeys(map(str, range(66_000)), b""))) == 66_000


@given(
    st.lists(
        st.tuples(st.sampled_from("bez"), st.sampled_from([0, 1, 999, BLOCK - 1, BLOCK + 7])),
        max_size=6,
    )
)
def test_content_comes_in_whole_blocks_whatever_its_pieces(shapes):
    blob = MemoryBlob("m", bytes(range(251)) * 5000)
    pieces, wanted = [], io.BytesIO()
    for kind, size in shapes:
        data = bytes(size) if kind == "z" else blob.data[3 : 3 + size]
        pieces.append({"b": data, "e": Extent(blob, 3, size), "z": Zeros(size)}[kind])
        wanted.write(data)
    blocks = list(Content(pieces).blocks())
    assert b"".join(blocks) == wanted.getvalue()
    assert all(len(block) == BLOCK for block in blocks[:-1])
    assert all(stretch in wanted.getvalue() for stretch in Content(pieces).sample(3, 2000))

"""Unpack a downloaded model wheel, trusting only the hash that the app has for its manifest."""

import hashlib
import os
import zipfile
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from . import manifest
from .disk import BLOCK, below
from .errors import WeightsError


class MismatchError(WeightsError):
    """What was downloaded is not the expected wheel. The caller adds the address."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"it is not the model wheel that the app was built with ({cause[:200]}). Check any "
            "proxy, and that the right file was uploaded."
        )


def unpack(
    wheel: Path, pin: manifest.WheelPin, folder: Path | None
) -> dict[str, manifest.FileEntry]:
    """Verify the manifest and the files that it names, and write them to `folder` if given."""
    package, download = manifest.package_of(pin["name"]), pin["download"]
    files = {}

    def blocks(name: str, limit: int) -> Generator[bytes, None, None]:
        with _as_mismatch():
            info = archive.getinfo(f"{package}/{name}")
            # zipfile stops at the stated size. It inflates bzip2 and LZMA with no bound on memory.
            if info.file_size > limit or info.compress_type > zipfile.ZIP_DEFLATED:
                raise ValueError(f"{name} is too large or wrongly compressed")
            with archive.open(info) as stream:
                while block := stream.read(BLOCK):
                    yield block

    def copy(name: str, limit: int, sha256: str) -> None:
        hasher, target = hashlib.sha256(), below(folder, name) if folder else Path(os.devnull)
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file, closing(blocks(name, limit)) as content:
            for block in content:
                hasher.update(block)
                file.write(block)
            files[name] = manifest.FileEntry(size=file.tell(), sha256=sha256)
        if hasher.hexdigest() != sha256:
            raise MismatchError(f"{name} has the wrong SHA-256")

    with _as_mismatch():
        archive = zipfile.ZipFile(wheel)
    with archive:
        copy(manifest.NAME, download["size"], download["manifest_sha256"])
        # The manifest is read into memory only now that it is known to be the right one.
        text = b"".join(blocks(manifest.NAME, download["size"]))
        for model, entry in manifest.decode(text, download["url"], "Rebuild it.")["models"].items():
            for name, facts in entry["files"].items():
                copy(manifest.member_of(model, entry, name), facts["size"], facts["sha256"])
    return files


@contextmanager
def _as_mismatch() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # zipfile has a dozen kinds of error for a damaged archive.
        raise MismatchError(str(error)) from None

"""Make sure that a download is the real file before its hash is suggested or written down."""

from __future__ import annotations

import json
import posixpath
import zipfile

from .._content import SourceFile, read_all
from .._convert import formats
from .._convert.scan import require_whole
from ..runtime._shared.errors import WeightsError

_MARKUP = (".htm", ".html", ".md", ".svg", ".xhtml", ".xml")


def validate_download(file: SourceFile, *, is_graph: bool) -> None:
    """Refuse a Git LFS pointer, a login page, and a file whose format shows it to be cut short."""
    head = formats.head_of(file)
    suffix = posixpath.splitext(file.name.partition("?")[0])[1].lower()
    if problem := formats.lfs_pointer_problem(head) or (
        suffix not in _MARKUP and formats.web_page_problem(head)
    ):
        raise WeightsError(f"{file.name} {problem}")
    if is_graph or suffix == ".onnx":
        require_whole(file)
    elif (suffix == ".json" and not _is_json(file)) or (
        head.startswith(b"PK\3\4") and not zipfile.is_zipfile(file.path)
    ):
        raise WeightsError(
            f"{file.name} seems to be cut short or damaged. Download it again. If the file is "
            "correct, get its hash with `sha256sum` and add it to models.yaml yourself."
        )


def _is_json(file: SourceFile) -> bool:
    try:
        json.loads(read_all(file))
    except ValueError:
        return False
    return True

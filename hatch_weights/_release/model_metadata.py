"""The METADATA of a model wheel, with its licences as PEP 639 asks."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence

from .._archive import metadata
from .._archive.content import Content
from .._archive.reading import SBOM
from .._checks.licenses import spdx_expression
from .placing import PlacedModel

_LONGEST_SUMMARY = 512  # PyPI's limit.
# LICENSE, MODEL_LICENSE, LICENSE-MIT, licence.txt and LICENSES/x, but not license_plates.txt.
_LICENSE_FILE = re.compile(
    r"""(.*/)?(
        ([^/]*[-_.])?(LICEN[CS]E|COPYING|NOTICE)S?([-_.][^/]*)?
        | (?i:(licen[cs]e|copying|notice)(\.(txt|md|rst))?)
        | LICEN[CS]ES/[^/]+
    )""",
    re.VERBOSE,
)
_LARGEST_LICENSE_FILE = 1_000_000


def license_files(models: Sequence[PlacedModel]) -> dict[str, Content]:
    """The licence texts among the models' companions, by their path in `.dist-info/licenses`."""
    found = {}
    for model in (placed.model for placed in models):
        for name in filter(_LICENSE_FILE.fullmatch, model.resolved.companions):
            if model.files[name].size <= _LARGEST_LICENSE_FILE:
                # License-File forbids `..`, and parsers collapse runs of white space in it.
                path = re.sub(r"\.\.|[^\S ]| (?= )", "_", f"{model.name}/{name}")
                found[path] = model.files[name]
    return found


def compose(
    name: str, version: str, licenses: Mapping[str, str | None], files: Iterable[str]
) -> bytes:
    """Write METADATA, given each model's licence by name and the paths of the licence files."""
    summary = f"ONNX models: {', '.join(licenses)}"
    fields = [
        ("Summary", textwrap.shorten(summary, _LONGEST_SUMMARY, placeholder=" ...")),
        *_license_field(licenses),
        *(("License-File", path) for path in files),
        ("Description-Content-Type", "text/plain"),
    ]
    description = [
        "This wheel holds the ONNX models below, for the app that requires it.",
        f"The licence and origin of each are in its .dist-info folder, in {SBOM}.",
        "",
        *licenses,
    ]
    return metadata.compose(name, version, fields) + "\n".join(["", *description, ""]).encode()


def _license_field(licenses: Mapping[str, str | None]) -> list[tuple[str, str]]:
    """The licence field that covers every model. There is none if a model has no licence."""
    texts = {name: _one_line(license or "") for name, license in licenses.items()}
    if not all(texts.values()):
        return []
    distinct = sorted(set(texts.values()))
    expressions = [found for text in distinct if (found := spdx_expression(text))]
    if len(expressions) == len(distinct):
        terms = sorted(set(expressions))
        if len(terms) > 1:
            terms = [f"({term})" if " OR " in term else term for term in terms]
        return [("License-Expression", " AND ".join(terms))]
    if len(distinct) == 1:
        return [("License", distinct[0])]
    return [("License", "; ".join(f"{name}: {text}" for name, text in texts.items()))]


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())

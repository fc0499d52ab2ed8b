"""Remove the credentials from the URLs in any copy of models.yaml that ships."""

from __future__ import annotations

import re
from collections.abc import Mapping

from .._config import document, urls
from .._config.model import ConfigFile
from .._content import Blob, read_all
from ..runtime._shared.errors import WeightsError

_COMMENT = re.compile(r"(?<!\S)#.*")
_IS_URL = re.compile(r"(?i)https?://")


def public_config(config: ConfigFile) -> bytes:
    """The bytes of models.yaml without credentials. A file that has none is returned unchanged."""
    # A link in a licence or a reason is meant for readers, so it keeps its query string.
    prose = {text for model in config.models for text in (model.license, model.reason)}

    def public(value: str) -> str:
        if value.strip() in prose:
            return urls.without_logins(value)
        return urls.public(value) if _IS_URL.match(value) else urls.redact(value)

    text = config.text
    values = list(document.scalars(document.parse(text, config.file)))
    for value in sorted({scalar.text for scalar in values}, key=len, reverse=True):
        if public(value) != value:
            text = text.replace(value, public(value))
    text = _COMMENT.sub(lambda comment: urls.redact(comment[0]), text)
    after = document.scalars(document.parse(text, config.file))
    for old, new in zip(values, after, strict=False):
        if new.text != public(old.text):
            raise WeightsError(
                f"{config.file}:{old.line}: the credentials here cannot be removed from the copy "
                "of this file that ships. Write the URL on one line with no escapes, or move them "
                "to ~/.netrc."
            )
    return config.raw if text == config.text else text.encode()


def public_copies(config: ConfigFile, files: Mapping[str, Blob]) -> dict[str, bytes]:
    """Find copies of models.yaml by content, and return the credential-free bytes for each."""
    size = len(config.raw)
    copies = [n for n, blob in files.items() if blob.size == size and read_all(blob) == config.raw]
    if not size or not copies or (public := public_config(config)) == config.raw:
        return {}
    return dict.fromkeys(copies, public)

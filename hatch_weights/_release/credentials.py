"""Remove the credentials from the URLs in any copy of models.yaml that ships."""

import re
from collections.abc import Mapping
from typing import Any

from .._archive.content import Blob, read_all
from .._config import document, urls
from .._config.edit import encode_if_intended
from .._config.load import config_error
from .._config.model import Config
from ..runtime._shared.errors import WeightsError


def public_config(config: Config) -> bytes:
    """The bytes of models.yaml without credentials. A file that has none is returned unchanged."""
    # A link in a licence or a reason is meant for readers, so it keeps most of its parameters.
    prose = {text for model in config.models for text in (model.license, model.reason)}
    prose -= {source.address for source in config.sources}
    text = document.decode(config.raw, config.file)
    scalars: set[document.Node] = set()

    def public(written: str, value: str) -> str:
        if (value := value.strip()) in prose:
            return urls.without_logins(written)
        if re.match(r"(?i)https?://", value):  # The whole value is the URL, even with spaces in it.
            written = written.replace(value, urls.public(value))
        return urls.redact(written)

    def public_data(node: document.Node) -> Any:
        if isinstance(node.value, dict):
            return {urls.redact(key): public_data(item) for key, item in node.value.items()}
        if isinstance(node.value, list):
            return list(map(public_data, node.value))
        scalars.add(node)
        return node.value and public(node.value, node.value)

    wanted = public_data(document.parse(text, config.file))
    pieces, position = [], 0
    for node in sorted(scalars, key=lambda node: node.start):
        keys_and_comments = urls.redact(text[position : node.start])
        pieces += [keys_and_comments, public(node.written, str(node.value))]
        position = node.end
    edited = "".join([*pieces, urls.redact(text[position:])])
    if (raw := encode_if_intended(edited, wanted, config.raw, config.file)) is None:
        raise WeightsError(
            f"{config.file}: the credentials in a URL cannot be removed from the copy of this "
            "file that ships. Write the URL on one line with no escapes, or move them to ~/.netrc."
        )
    return raw


def public_copies(config: Config, files: Mapping[str, Blob]) -> dict[str, bytes]:
    """Find copies of models.yaml by content, and return the credential-free bytes for each."""
    size = len(config.raw)
    copies = [n for n, blob in files.items() if blob.size == size and read_all(blob) == config.raw]
    if not size or not copies or (public := public_config(config)) == config.raw:
        return {}
    return dict.fromkeys(copies, public)


def require_named_files(config: Config) -> None:
    """Refuse an sdist in which a URL that the wheel's build needs might not lead to its file."""
    advice = (
        "since a parameter that hatch-weights does not know may be a secret. No wheel could be "
        "built from that. Use another address, list a local copy, or build only the wheel."
    )
    if problems := [
        (source.where, f"the sdist would list this as {source.public}, {advice}")
        for model in config.models
        for source in (model.source, *model.files)
        if source.kind == "url" and not model.wheel and urls.may_lose_its_file(source.address)
    ]:
        raise config_error(problems)

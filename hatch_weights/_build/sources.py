"""The files that the sdist carries so that a wheel can be built from it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from .. import _urls
from .._config.load import parse_config
from .._config.load import report
from .._config.model import Config
from .._config.model import Source
from .._content import Content
from .._content import SourceFile
from .._paths import ProjectFolder, archive_name
from .resolve import Resolved

_COMMENT = re.compile(r"(?<!\S)#.*")


def sdist_members(tree: ProjectFolder, config: Config, models: Sequence[Resolved]) -> dict[str, Content]:
    members = {archive_name(config.file): _config_without_credentials(tree, config)}
    for model in models:
        for fetched in (*model.weights, *model.companions.values()):
            if fetched.local is not None:
                members.setdefault(archive_name(fetched.local), Content.of(fetched.file))
    return members


def private_sources(config: Config) -> list[Source]:
    return [source for source in config.sources if source.public != source.address]


def _config_without_credentials(tree: ProjectFolder, config: Config) -> Content:
    text = config.text
    for source in sorted(private_sources(config), key=lambda source: -len(source.address)):
        text = text.replace(source.address, source.public)
    text = _COMMENT.sub(lambda comment: _urls.redact(comment[0]), text)
    if text == config.text:
        return Content.of(SourceFile.at(tree.locate(config.file), config.file))
    before = [source.public for source in config.sources]
    after = [source.address for source in parse_config(text.encode(), config.file).sources]
    if before != after:
        fix = "Write the URL on one line with no escapes, or move the credentials to ~/.netrc."
        problem = f"its credentials cannot be removed from the sdist's copy of this file. {fix}"
        raise report((source.where, problem) for source in private_sources(config))
    return Content([text.encode()])

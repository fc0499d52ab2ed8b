"""Read commands and files from the manual, so that tests run what it says."""

import os
import re

from tests.support.apps import REPOSITORY


def blocks(page, heading, language):
    """The code blocks in one language between a heading and the next one."""
    found, current = [], None
    text = (REPOSITORY / "docs" / page).read_text("utf-8")
    for match in re.finditer(
        r"(?ms)^#+ (?P<title>[^\n]*)|^```(?P<kind>\w*)\n(?P<code>.*?)^```", text
    ):
        current = match["title"] or current
        if current == heading and match["kind"] == language:
            found.append(match["code"])
    assert found, f"{page} has no {language} block under {heading!r}"
    return found


def path_with(*folders):
    """Variables that put these folders first on PATH."""
    return {"PATH": os.pathsep.join([*map(str, folders), os.environ["PATH"]])}

"""Files on Hugging Face, through huggingface_hub, which has its own locked, resuming cache."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from .. import _urls
from .._config.values import HubFile
from ..runtime._shared import cache
from ..runtime._shared.errors import WeightsError
from .downloads import digest_of

REQUIREMENT = "huggingface_hub>=0.26"


def fetch(file: HubFile, address: str, expected: str | None) -> tuple[Path, str]:
    """The cached file and its hash. That may differ from `expected`; the caller checks."""
    try:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
    except ImportError:
        raise WeightsError(
            f"{address} needs huggingface_hub. A build asks for it by itself, unless isolation "
            f"is off. Run `pip install '{REQUIREMENT}'`."
        ) from None
    own = str(cache.root() / "huggingface") if os.environ.get(cache.VARIABLE) else None

    def copies() -> Iterator[Path]:
        for folder in dict.fromkeys([own, None]):  # The user's own cache is worth a look too.
            path = try_to_load_from_cache(file.repo, file.file, folder, file.revision, file.kind)
            if isinstance(path, str):
                yield Path(path)

    is_damaged = False
    try:
        for path in copies() if expected or file.is_pinned else ():
            digest = digest_of(path)
            blob = path.resolve().name  # The hub names large files for their SHA-256.
            if len(blob) == len(digest) and blob != digest:
                is_damaged = True
            elif expected in (None, digest) or file.is_pinned:
                return path, digest
        path = Path(
            hf_hub_download(
                file.repo,
                file.file,
                repo_type=file.kind,
                revision=file.revision,
                cache_dir=own,
                force_download=is_damaged,
            )
        )
        return path, digest_of(path)
    except Exception as error:  # Its errors come from whichever HTTP library it uses.
        cause = _urls.redact(" ".join(str(error).split())[:300])
        raise WeightsError(
            f"{address} could not be downloaded: {type(error).__name__}: {cause} "
            "Check the address and the network. For a private repository, set HF_TOKEN."
        ) from None

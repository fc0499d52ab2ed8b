"""TEMPORARY: import `SBOM` from `reading`."""

from .reading import SBOM

PATH = SBOM  # TEMPORARY

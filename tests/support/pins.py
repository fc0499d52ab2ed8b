"""The lists of exact versions in requirements/."""

from packaging.requirements import Requirement

from tests.support.apps import REPOSITORY

FOLDER = REPOSITORY / "requirements"
DATE = (FOLDER / "date").read_text("utf-8").strip()  # When the lists were made.


def path(name):
    return FOLDER / f"{name}.txt"


def read(name):
    lines = path(name).read_text("utf-8").splitlines()
    return [Requirement(line) for line in lines if not line.startswith("#")]


def names(name):
    return sorted({pin.name for pin in read(name)})

"""TEMPORARY: import these from `atomic`."""

from .atomic import Draft as Draft  # TEMPORARY
from .atomic import explain_write_errors as explain_write_errors  # TEMPORARY

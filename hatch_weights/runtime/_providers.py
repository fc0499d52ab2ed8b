"""Tell whether a session will run on the CPU alone, which is all that a prepared graph suits."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from types import ModuleType
from typing import Any

from . import _probe as probe
from ._options import CPU

NOT_ON_CPU = "Its providers do not run it on the CPU alone."


def accelerators(providers: Iterable[str]) -> set[str]:
    """The providers among these that would take nodes away from the CPU."""
    # Every default build lists the Azure provider, which takes no node of an ordinary model.
    return set(providers) - {CPU, "AzureExecutionProvider"}


def runs_on_cpu(ort: ModuleType, providers: Any) -> bool:
    """Whether these providers, as InferenceSession takes them, leave every node to the CPU."""
    names = [provider if isinstance(provider, str) else provider[0] for provider in providers or ()]
    ahead = accelerators(names[: [*names, CPU].index(CPU)])
    if ahead.isdisjoint(ort.get_available_providers()):
        return True
    with suppress(Exception):  # A provider can be installed and lack its libraries or its device.
        session = ort.InferenceSession(probe.with_dimensions(), None, providers)
        return ahead.isdisjoint(session.get_providers())
    return False

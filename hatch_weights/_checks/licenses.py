"""SPDX licence expressions, and the rule of `policy.licenses` for a build and for `check`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from .._archive.sbom import SbomFacts
from .._config.load import config_error
from .._config.model import ModelConfig
from .._config.urls import without_logins
from .._content import Blob
from ..runtime._shared.manifest import ModelEntry

Allowed = Sequence[str] | None  # None if there is no policy.
_LONGEST_EXPRESSION = 2000


def spdx_expression(license: str) -> str | None:
    """The licence in SPDX's own spelling, or None if it is free text."""
    from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

    if len(license) > _LONGEST_EXPRESSION:
        return None
    try:
        return canonicalize_license_expression(license)
    except InvalidLicenseExpression:
        return None


def require_allowed(models: Iterable[ModelConfig], allowed: Allowed) -> None:
    """Raise WeightsError with every model of models.yaml whose licence is absent or not allowed."""
    found = ((model.where, listed_problem(model.license, allowed)) for model in models)
    if problems := [(where, problem) for where, problem in found if problem]:
        raise config_error(problems)


def wheel_problems(
    members: Mapping[str, Blob],
    entries: Mapping[str, ModelEntry],
    unlisted_graphs: Iterable[str],
    allowed: Allowed,
) -> Iterator[str]:
    """Check a wheel's licences against `allowed`, or else against the policy in its SBOM."""
    if allowed is None:
        allowed = SbomFacts.from_members(members).allowed_licenses
    for name, entry in entries.items():
        if problem := listed_problem(entry["license"], allowed):
            yield f"model {name!r}: {problem}"
    yield from unlisted_problems(unlisted_graphs, allowed)


def listed_problem(license: str | None, allowed: Allowed) -> str | None:
    """Why the policy refuses a model with this licence, if it does."""
    if allowed is None or (license and _is_allowed(license, allowed)):
        return None
    policy = f"policy.licenses allows only {', '.join(allowed) or 'an empty list'}"
    if not license:
        return (
            f"it has no `license`, and {policy}. Add the model's licence to models.yaml. "
            "For a hub model, `hatch-weights pin` does that."
        )
    return (
        f"its licence is {without_logins(license)!r}, and {policy}. Use another model, or add "
        "this licence to policy.licenses."
    )


def unlisted_problems(graphs: Iterable[str], allowed: Allowed) -> Iterator[str]:
    """A graph that models.yaml does not list has no licence on record, so a policy refuses it."""
    for graph in () if allowed is None else graphs:
        yield (
            f"{graph} is a model with no licence on record, which policy.licenses forbids. List it "
            "in models.yaml with its `license` and `keep-path: true`, or exclude it from the build."
        )


def _is_allowed(license: str, allowed: Sequence[str]) -> bool:
    """Whether the policy names the licence, one side of each OR in it, and both of each AND."""
    names = set(map(_comparable, allowed))
    if _comparable(license) in names:
        return True
    if (expression := spdx_expression(license)) is None:
        return False
    # For each open parenthesis: its alternatives, of which the last is still being read.
    groups = [[True]]
    for token in re.findall(r"[()]|[^\s()]+(?: WITH [^\s()]+)?", expression):
        if token == "(":
            groups.append([True])
        elif token == "OR":
            groups[-1].append(True)
        elif token != "AND":
            is_met = any(groups.pop()) if token == ")" else token.casefold() in names
            groups[-1][-1] &= is_met
    return any(groups[0])


def _comparable(license: str) -> str:
    return (spdx_expression(license) or " ".join(without_logins(license).split())).casefold()

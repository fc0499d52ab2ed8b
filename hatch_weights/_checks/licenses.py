"""SPDX licence expressions, and the rule of `policy.licenses` for a build and for `check`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from .._config.load import config_error
from .._config.model import ModelConfig
from .._config.urls import without_logins

Allowed = Sequence[str] | None  # None if there is no policy.

_OPERATORS = ("AND", "OR", "WITH")
# The grammar of an expression, over one character for each token: `n` is a name, and an operator
# is its first letter.
_GRAMMAR = re.compile(r"\(*n(Wn)?\)*([AO]\(*n(Wn)?\)*)*")
_GNU_LICENSE = re.compile(r"\b((?:[al]?gpl|gfdl)-\d\.\d)(\+)?(?![\w+-])")


def spdx_expression(license: str) -> str | None:
    """The licence in SPDX's own spelling, or None if it is free text."""
    licenses, exceptions = _spdx_identifiers()
    spelled: list[str] = []
    for token in _tokens(license):
        name = token.lower().removesuffix("+")
        if token in (*_OPERATORS, "(", ")"):
            spelled.append(token)
        elif spelled[-1:] == ["WITH"]:
            if token.lower() not in exceptions:
                return None
            spelled.append(exceptions[name])
        elif name in licenses:
            spelled.append(licenses[name] + token[len(name) :])
        elif own := re.fullmatch(r"(?ai)LicenseRef-([a-z0-9.-]+)", token):
            spelled.append(f"LicenseRef-{own[1]}")
        else:
            return None
    return " ".join(spelled).replace("( ", "(").replace(" )", ")") or None


def require_allowed(models: Iterable[ModelConfig], allowed: Allowed) -> None:
    """Raise WeightsError with every model of models.yaml whose licence is absent or not allowed."""
    found = ((model.where, listed_problem(model.license, allowed)) for model in models)
    if problems := [(where, problem) for where, problem in found if problem]:
        raise config_error(problems)


def listed_problem(license: str | None, allowed: Allowed) -> str | None:
    """Why the policy refuses a model with this licence, if it does."""
    if allowed is None or (license and _is_allowed(license, set(map(_comparable, allowed)))):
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


@cache
def _spdx_identifiers() -> list[dict[str, str]]:
    """The licences and the exceptions of SPDX, each by its lower-case spelling.

    packaging has such a list too, but it grows. The list decides a model wheel's METADATA, and so
    its version, which must not change with the version of another library.
    """
    _, *lists = Path(__file__).with_name("spdx.txt").read_text("ascii").split("\n\n")
    return [{name.lower(): name for name in names.split()} for names in lists]


def _tokens(license: str) -> list[str]:
    """Split an expression, whether or not SPDX knows its names. Other text gives no tokens."""
    tokens, shape, depth = [], "", 0
    for token in re.findall(r"[()]|[^\s()]+", license):
        is_syntax = token.upper() in (*_OPERATORS, "(", ")")
        tokens.append(token.upper() if is_syntax else token)
        shape += token.upper()[0] if is_syntax else "n"
        depth += (token == "(") - (token == ")")
        if depth < 0:
            return []
    return tokens if depth == 0 and _GRAMMAR.fullmatch(shape) else []


def _is_allowed(license: str, names: set[str]) -> bool:
    """Whether the policy names the licence, one side of each OR in it, and both of each AND."""
    if _comparable(license) in names:
        return True
    if not (tokens := _tokens(license)):
        # `pin` joins the licences of a model card with AND, and one of them may be free text.
        parts = license.split(" AND ")
        return len(parts) > 1 and all(_is_allowed(part, names) for part in parts)
    # For each open parenthesis: its alternatives, of which the last is still being read.
    groups = [[True]]
    for term in re.findall(r"\S+(?: WITH \S+)?", " ".join(tokens)):
        if term == "(":
            groups.append([True])
        elif term == "OR":
            groups[-1].append(True)
        elif term != "AND":
            is_met = any(groups.pop()) if term == ")" else _comparable(term) in names
            groups[-1][-1] &= is_met
    return any(groups[0])


def _comparable(license: str) -> str:
    """One spelling for a licence. SPDX renamed GPL-3.0, which the hub uses, to GPL-3.0-only."""
    text = " ".join(without_logins(license).split()).casefold()
    return _GNU_LICENSE.sub(lambda gnu: gnu[1] + ("-or-later" if gnu[2] else "-only"), text)

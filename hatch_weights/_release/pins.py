"""The pins by which an app requires its model wheels: what counts as one, and where each goes.

The build adds the pins to every artifact's metadata. uv resolves a project from pyproject.toml
without building it, so it sees only the pins that `hatch-weights pin` has written there too.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement

from .._config.edit import edit_toml, parse_toml
from .._config.model import ModelConfig, Where
from .._config.names import project_name
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.manifest import WheelPin
from .project import Project

FILE = "pyproject.toml"
_RUN_PIN = "Run `hatch-weights pin`."
# A model wheel's version is a zero and three numbers from a hash, of about nine digits each.
_HASH_VERSION = re.compile(r"(?=.{24})0(\.\d+){3}")

# Requirements by the normalized name of their extra. Those of `dependencies` are under None.
Requirements = Mapping[str | None, Sequence[str]]


class PinChange(NamedTuple):
    """One requirement to add (`old` is None), to replace, or to remove (`new` is None)."""

    extra: str | None
    old: str | None
    new: str | None

    @property
    def place(self) -> str:
        return f"optional-dependencies.{self.extra}" if self.extra else "dependencies"


def pinned_version(text: str) -> str | None:
    """The version that a requirement pins with `==`, if that is all that it asks for."""
    with suppress(InvalidRequirement, ValueError):
        requirement = Requirement(text)
        (specifier,) = requirement.specifier
        return specifier.version if specifier.operator == "==" and not requirement.extras else None
    return None


def stands_for_a_model_wheel(text: str, app: str | None) -> bool:
    """Whether a requirement that names one of the app's model wheels is its pin or a placeholder.

    Anything else is a real dependency of the same name, which the pin must not replace.
    """
    version = pinned_version(text) or ""
    if _HASH_VERSION.fullmatch(version) or re.fullmatch(r"0(\.0)*", version):
        return True
    # A wheel that is named after the app may also be listed with no version, or with any pin.
    with suppress(InvalidRequirement):
        requirement = Requirement(text)
        takes_any = all(map(requirement.specifier.contains, ("0.0.0.1", f"0.{2**31}")))
        is_open = takes_any and not (requirement.url or requirement.extras)
        is_pin = bool(re.fullmatch(r"0(\.\d+){3}", version))
        return project_name(text).startswith(f"{app}-") and (is_open or is_pin)
    return False


def requirement_problems(
    requirements: Iterable[str], models: Iterable[ModelConfig], app: str | None
) -> Iterator[tuple[Where, str]]:
    """Refuse a `wheel` whose pin would take the place of one of the app's own requirements."""
    wheels = {model.wheel: model for model in models if model.wheel}
    for text in requirements:
        if (model := wheels.get(project_name(text))) and not stands_for_a_model_wheel(text, app):
            yield (
                model.where,
                f"the app requires `{text}`, and the pin of `wheel: {model.wheel}` would replace "
                "that requirement. Give the model's wheel another name, or remove the requirement.",
            )


def read_pyproject(root: Path) -> bytes:
    """The bytes of a folder's pyproject.toml, which are empty if it has none."""
    try:
        return (root / FILE).read_bytes() if (root / FILE).is_file() else b""
    except OSError as error:
        raise WeightsError(f"{root / FILE} cannot be read: {error.strerror}. Check it.") from None


def declared_requirements(pyproject: Mapping[str, Any]) -> Requirements:
    """The static requirements in the data of a pyproject.toml."""
    table = pyproject.get("project", {})
    extras = table.get("optional-dependencies", {})
    if isinstance(extras, dict):
        lists: dict[str | None, Any] = {None: table.get("dependencies", [])}
        lists |= {project_name(name): items for name, items in extras.items()}
        if all(
            isinstance(items, list) and {*map(type, items)} <= {str} for items in lists.values()
        ):
            return lists
    raise WeightsError(
        f"{FILE}: `dependencies` and each extra must be a list of requirements. Correct it."
    )


def is_dynamic(pyproject: Mapping[str, Any], extra: str | None) -> bool:
    """Whether a plugin supplies the list that this extra's pin belongs in."""
    key = "optional-dependencies" if extra else "dependencies"
    return key in pyproject.get("project", {}).get("dynamic", ())


def pin_changes(
    declared: Requirements, pins: Sequence[WheelPin], *, in_sdist: bool = False
) -> list[PinChange]:
    """What has to change for each list to pin exactly the model wheels that it needs.

    `uv lock` resolves every extra, and a wheel that the app downloads is on no index. So the
    project's own pyproject.toml never pins such a wheel.
    """
    required = [pin for pin in pins if (is_published(pin) if in_sdist else "download" not in pin)]
    versions = {pin["name"]: pin["version"] for pin in pins}
    missing = dict.fromkeys((pin["extra"], pin["name"]) for pin in required)
    needed = _through_extras(declared, required)
    changes, moved = [], {}
    for extra, items in declared.items():
        for item in (item for item in items if project_name(item) in versions):
            name = project_name(item)
            if (extra, name) in needed:
                missing.pop((extra, name), None)
                if pinned_version(item) != versions[name]:
                    changes.append(PinChange(extra, item, _repinned(item, versions[name])))
            elif pinned_version(item):  # The model has moved. A looser requirement is the user's.
                changes.append(PinChange(extra, item, None))
                moved[name] = item
    for extra, name in missing:
        changes.append(PinChange(extra, None, _repinned(moved.get(name, name), versions[name])))
    return changes


def orphaned_pins(declared: Requirements, pins: Sequence[WheelPin], app: str) -> list[PinChange]:
    """The removal of each pin of a model wheel that the app had, and models.yaml no longer names.

    Other projects' model wheels have versions of the same form, so only the name tells whose a
    wheel was: `app-voice` is the app's, and `app-pro-voice` is not if the app requires `app-pro`.
    """
    listed = [(extra, item) for extra, items in declared.items() for item in items]
    hashed = [pair for pair in listed if _HASH_VERSION.fullmatch(pinned_version(pair[1]) or "")]
    projects = {project_name(item) for _, item in set(listed) - set(hashed)} | {app}
    current = {pin["name"] for pin in pins}

    def is_orphan(name: str) -> bool:
        owners = (project for project in projects if name.startswith(f"{project}-"))
        return name not in current and max(owners, key=len, default=None) == app

    return [PinChange(extra, item, None) for extra, item in hashed if is_orphan(project_name(item))]


def requirement_list(pyproject: dict[str, Any], extra: str | None) -> Any:
    """The list of an extra's requirements in the data of a pyproject.toml, added if absent."""
    if extra is None:
        return pyproject["project"].setdefault("dependencies", [])
    extras = pyproject["project"].setdefault("optional-dependencies", {})
    return extras.setdefault(next((n for n in extras if project_name(n) == extra), extra), [])


def apply_changes(pyproject: dict[str, Any], changes: Iterable[PinChange]) -> None:
    """Make the changes in the data of a pyproject.toml."""
    for extra, old, new in changes:
        items = requirement_list(pyproject, extra)
        index = items.index(old) if old else len(items)
        items[index : index + 1] = [new] if new else []


def check_declared_pins(
    project: Project, pins: Sequence[WheelPin], built_requirements: Iterable[str] | None = None
) -> list[str]:
    """Refuse a build whose pyproject.toml pins an earlier model. Returns warnings of missing pins.

    `built_requirements` are those in the backend's METADATA, which has the dynamic ones too.
    """
    if not pins or project.folder.is_sdist:
        return []
    pyproject = parse_toml(read_pyproject(project.folder.root), FILE)
    if pyproject.get("build-system", {}).get("build-backend") != "hatchling.build":
        return []  # uv does not run `repair`, so no pin could give it the models.
    changes = pin_changes(declared_requirements(pyproject), pins)
    changes = [change for change in changes if not is_dynamic(pyproject, change.extra)]
    if built_requirements is not None:
        built: dict[str | None, list[str]] = defaultdict(list)
        for item in built_requirements:
            built[_extra_of(item)].append(item)
        changes += [c for c in pin_changes(built, pins) if c.new and is_dynamic(pyproject, c.extra)]
    if stale := [
        f"{FILE}: {change.place} has the stale pin {change.old}, so uv would install an earlier "
        f"model. The model's wheel is now {change.new}. {_RUN_PIN}"
        for change in changes
        if change.new and (pinned_version(change.old or "") or "").strip("0.")
    ]:
        raise WeightsError("\n".join(stale))
    return [
        f"{FILE}: {change.place} does not pin {change.new}, so `uv sync --no-editable` and "
        f"`uv pip install .` would not install that model wheel. {_RUN_PIN}"
        if change.new
        else f"{FILE}: {change.place} pins {change.old}, which no model needs there. {_RUN_PIN}"
        for change in changes
    ]


def pyproject_for_sdist(text: bytes, pins: Sequence[WheelPin]) -> bytes:
    """An sdist's pyproject.toml with the pins, since uv reads it in preference to PKG-INFO."""
    pyproject = parse_toml(text, FILE)
    # With dynamic requirements, uv reads PKG-INFO anyway. With `require-runtime-dependencies`, a
    # pin here would make the build itself need a model wheel that may not be published yet.
    dynamic = pyproject["project"].get("dynamic", ())
    if {"dependencies", "optional-dependencies"} & set(dynamic) or b"require-runtime-" in text:
        return text
    apply_changes(pyproject, pin_changes(declared_requirements(pyproject), pins, in_sdist=True))
    return edit_toml(text, pyproject, FILE)


def with_pins(project: Project, metadata: bytes, pins: Sequence[WheelPin]) -> bytes:
    """METADATA or PKG-INFO with the pins and the models' extras, in place of any earlier lines.

    These lines come last and in a fixed order, so a wheel is the same when built from its sdist.
    """
    declared = declared_requirements(parse_toml(read_pyproject(project.folder.root), FILE))
    versions = {pin["name"]: pin["version"] for pin in pins}
    needed: dict[tuple[str | None, str], list[str]] = {
        place: [] for place in _through_extras(declared, list(filter(is_published, pins)))
    }
    newline = b"\r\n" if metadata.partition(b"\n")[0].endswith(b"\r") else b"\n"
    header, gap, body = metadata.partition(newline * 2)
    lines = []
    for line in header.removesuffix(newline).split(newline):
        key, _, value = line.decode(errors="replace").partition(":")
        key, name = key.lower(), project_name(value)
        if key == "requires-dist" and (_extra_of(value), name) in needed:
            needed[_extra_of(value), name].append(value)
        elif key == "requires-dist" and name in versions and pinned_version(value):
            continue  # The model has moved to another extra, or is now downloaded.
        elif key != "provides-extra" or name not in project.config.extras:
            lines.append(line)
    added = [f"Provides-Extra: {extra}" for extra in project.config.extras]
    for (extra, name), earlier in needed.items():
        for item in earlier or [f"{name}; extra == '{extra}'" if extra else name]:
            added.append(f"Requires-Dist: {_repinned(item, versions[name])}")
    lines += map(str.encode, dict.fromkeys(added))
    return newline.join(lines) + (gap or newline) + body


def is_published(pin: WheelPin) -> bool:
    """Whether artifacts have this pin. A wheel that is downloaded is required only by an extra."""
    return bool(pin["extra"]) or "download" not in pin


def _repinned(text: str, version: str) -> str:
    """The pin that replaces a requirement. It keeps the marker as the user wrote it."""
    marker = text.partition(";")[2].strip()
    return f"{project_name(text)}=={version}" + (f"; {marker}" if marker else "")


def _extra_of(text: str) -> str | None:
    """The extra that a requirement in METADATA belongs to, which `packaging` does not tell."""
    match = re.search(r"""\bextra\s*==\s*['"](.+?)['"]""", text.partition(";")[2])
    return project_name(match[1]) if match else None


def _through_extras(
    declared: Requirements, pins: Sequence[WheelPin]
) -> list[tuple[str | None, str]]:
    """Each pin's extra and wheel, and the same for every extra that includes it with `app[voice]`.

    Hatchling replaces such a requirement with the included extra's list before the hook runs.
    """
    included_by: dict[str | None, list[str]] = defaultdict(list)
    for extra, items in declared.items():
        for item in items:
            if extra and any(project_name(item) == pin["app"] for pin in pins):
                with suppress(InvalidRequirement):
                    for included in Requirement(item).extras:
                        included_by[project_name(included)].append(extra)
    found = list(dict.fromkeys((pin["extra"], pin["name"]) for pin in pins))
    for extra, name in found:  # The list grows until no further extra includes one that is in it.
        found += [(outer, name) for outer in included_by[extra] if (outer, name) not in found]
    return found

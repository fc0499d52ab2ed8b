"""The pins of model wheels in an app's pyproject.toml.

The hook adds these pins to every artifact's metadata. uv resolves a project from pyproject.toml
without building it, so it sees only the pins that are written there too.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._archive import metadata
from .._config.names import project_name
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.manifest import WheelPin
from .project import Project

FILE = "pyproject.toml"
RUN_PIN = "Run `hatch-weights pin`."
# The form of a model wheel's version, which is made from a hash.
_HASH_VERSION = re.compile(r"0(\.\d+){3}")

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

    @property
    def is_stale(self) -> bool:
        """Whether the old requirement pins an earlier build of the model wheel."""
        version = metadata.exact_version(self.old or "")
        is_other = self.new is not None and version != metadata.exact_version(self.new)
        return is_other and bool(_HASH_VERSION.fullmatch(version or ""))


def read_pyproject(project: Project) -> Any:
    """The project's pyproject.toml as a tomlkit document, which is empty if it has none."""
    import tomlkit

    path = project.folder.root / FILE
    try:
        return tomlkit.parse(path.read_bytes().decode("utf-8-sig") if path.is_file() else "")
    except (OSError, ValueError) as error:
        raise WeightsError(f"{path} cannot be read: {error}. Correct it.") from None


def declared_requirements(document: Any) -> Requirements:
    """The static requirements of a pyproject.toml, by extra."""
    table = document.get("project", {})
    lists: list[tuple[str | None, Any]] = [(None, table.get("dependencies", []))]
    extras = table.get("optional-dependencies", {})
    if isinstance(extras, Mapping):
        lists += [(project_name(name), items) for name, items in extras.items()]
    if not isinstance(extras, Mapping) or not all(_is_list_of_text(items) for _, items in lists):
        raise WeightsError(
            f"{FILE}: `dependencies` and each extra must be a list of requirements. Correct it."
        )
    return {extra: list(map(str, items)) for extra, items in lists}


def is_dynamic(document: Any, extra: str | None) -> bool:
    """Whether a plugin supplies the list that this extra's pin belongs in."""
    key = "optional-dependencies" if extra else "dependencies"
    return key in document.get("project", {}).get("dynamic", ())


def with_including_extras(project: Project, pins: Sequence[WheelPin]) -> list[WheelPin]:
    """The pins, and a copy of each for every extra that includes its own, as `app[voice]` does.

    Hatchling replaces such a requirement with the included extra's list before the hook runs.
    """
    if not any(pin["extra"] for pin in pins):
        return list(pins)
    return _through_extras(declared_requirements(read_pyproject(project)), pins)


def pin_changes(declared: Requirements, pins: Sequence[WheelPin]) -> list[PinChange]:
    """What has to change for each list to pin exactly the model wheels that it needs."""
    wanted = {pin["name"]: f"{pin['name']}=={pin['version']}" for pin in pins}
    versions = {pin["name"]: pin["version"] for pin in pins}
    missing = dict.fromkeys((pin["extra"], pin["name"]) for pin in pins)
    needed = {(pin["extra"], pin["name"]) for pin in _through_extras(declared, pins)}
    changes = []
    for extra, items in declared.items():
        for item in (item for item in items if project_name(item) in wanted):
            name, version = project_name(item), metadata.exact_version(item)
            if (extra, name) in needed:
                missing.pop((extra, name), None)
                if version != versions[name] or ";" in item:
                    changes.append(PinChange(extra, item, wanted[name]))
            elif version:  # The model has moved to another extra.
                changes.append(PinChange(extra, item, None))
    return changes + [PinChange(extra, None, wanted[name]) for extra, name in missing]


def orphaned_pins(declared: Requirements, pins: Sequence[WheelPin]) -> Iterator[PinChange]:
    """The removal of each pin whose model wheel models.yaml no longer names."""
    names = {pin["name"] for pin in pins}
    for extra, items in declared.items():
        for item in items:
            # A version made from a hash has three long numbers, which marks the pin as ours.
            is_ours = re.fullmatch(r"0(\.\d{4,10}){3}", metadata.exact_version(item) or "")
            if is_ours and project_name(item) not in names:
                yield PinChange(extra, item, None)


def apply_changes(document: Any, changes: Sequence[PinChange]) -> None:
    """Edit a tomlkit document in place, which keeps its comments and layout."""
    import tomlkit

    for change in changes:
        table, key = document["project"], "dependencies"
        if change.extra:
            table = table.setdefault("optional-dependencies", tomlkit.inline_table())
            key = next((name for name in table if project_name(name) == change.extra), change.extra)
        if key not in table:
            table[key] = [change.new]
        elif change.old is None:
            table[key].append(change.new)
        elif change.new is None:
            del table[key][table[key].index(change.old)]
        else:
            table[key][table[key].index(change.old)] = change.new


def check_declared_pins(
    project: Project, pins: Sequence[WheelPin], built_metadata: bytes | None = None
) -> list[str]:
    """Refuse a build whose pyproject.toml pins an earlier model. Returns warnings of missing pins.

    `built_metadata` is the backend's METADATA, which has the dynamic requirements too.
    """
    if not pins or project.folder.is_sdist:
        return []
    document = read_pyproject(project)
    if document.get("build-system", {}).get("build-backend") != "hatchling.build":
        return []  # uv does not run `repair`, so no pin could give it the models.
    changes = pin_changes(declared_requirements(document), pins)
    changes = [change for change in changes if not is_dynamic(document, change.extra)]
    if built_metadata is not None:
        supplied = pin_changes(metadata.requirements_by_extra(built_metadata), pins)
        changes += [c for c in supplied if c.new and is_dynamic(document, c.extra)]
    if stale := [change for change in changes if change.is_stale]:
        raise WeightsError(
            "\n".join(
                f"{FILE}: {change.place} has the stale pin {change.old}, so uv would install an "
                f"earlier model. The model's wheel is now {change.new}. {RUN_PIN}"
                for change in stale
            )
        )
    return [
        f"{FILE}: {change.place} does not pin {change.new}, so `uv sync --no-editable` and "
        f"`uv pip install .` would not install that model wheel. {RUN_PIN}"
        if change.new
        else f"{FILE}: {change.place} pins {change.old}, which no model needs there. {RUN_PIN}"
        for change in changes
    ]


def pyproject_for_sdist(text: bytes, pins: Sequence[WheelPin]) -> bytes:
    """An sdist's pyproject.toml with the pins, since uv reads it in preference to PKG-INFO."""
    import tomlkit

    document: Any = tomlkit.parse(text)
    # With dynamic requirements, uv reads PKG-INFO anyway. With `require-runtime-dependencies`, a
    # pin here would make the build itself need a model wheel that may not be published yet.
    dynamic = document["project"].get("dynamic", ())
    if {"dependencies", "optional-dependencies"} & set(dynamic) or b"require-runtime-" in text:
        return text
    apply_changes(document, pin_changes(declared_requirements(document), pins))
    return tomlkit.dumps(document).encode()


def _through_extras(declared: Requirements, pins: Sequence[WheelPin]) -> list[WheelPin]:
    apps = {pin["app"] for pin in pins}
    included_by: dict[str | None, list[str]] = defaultdict(list)
    for extra, items in declared.items():
        for item in items:
            if extra and project_name(item) in apps:
                for included in metadata.extras_of(item):
                    included_by[included].append(extra)
    found = {(pin["extra"], pin["name"]): pin for pin in pins}
    queue = list(found.values())
    for pin in queue:
        for extra in included_by[pin["extra"]]:
            if (extra, pin["name"]) not in found:
                found[extra, pin["name"]] = {**pin, "extra": extra}
                queue.append(found[extra, pin["name"]])
    return queue


def _is_list_of_text(items: object) -> bool:
    return isinstance(items, list) and all(isinstance(item, str) for item in items)

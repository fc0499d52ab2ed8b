"""What Hatchling would put in a wheel or an sdist, and what else it reads to build a wheel."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .._archive import metadata
from .._archive.content import MemoryBlob, SourceFile
from .._archive.reading import BaseWheel

# What these keys of Hatch's configuration name, a wheel can be built without.
_NOT_READ = {"artifacts", "envs", "exclude", "include", "only-include", "sdist"}


def member_of(file: Any) -> str:
    """The name in the archive of one of Hatchling's `IncludedFile`s."""
    return str(file.distribution_path).replace(os.sep, "/")


def by_member(files: Iterable[Any]) -> dict[str, Path]:
    """The paths of some `IncludedFile`s, by their names in the archive."""
    return {member_of(file): Path(file.path) for file in files}


def selected_files(builder: Any) -> dict[str, Path]:
    """The files that Hatchling selects, by member, without those that hooks have yet to make."""
    config = builder.config
    forced = {s: target for s, target in config.get_force_include().items() if os.path.exists(s)}
    return by_member(
        [*builder.recurse_selected_project_files(), *builder.recurse_forced_files(forced)]
    )


def shared_files(builder: Any, stem: str) -> dict[str, Path]:
    """The files that a wheel gets outside its packages, by member. `stem` is NAME-VERSION."""
    config = builder.config
    tables = {
        f"{stem}.data/data": config.shared_data,
        f"{stem}.data/scripts": config.shared_scripts,
        f"{stem}.dist-info/extra_metadata": config.extra_metadata,
    }
    return {
        f"{folder}/{name}": path
        for folder, table in tables.items()
        for name, path in by_member(builder.recurse_explicit_files(table)).items()
    }


def base_wheel(builder: Any) -> BaseWheel:
    """The wheel that Hatchling would make, without running any hook."""
    stem = _stem(builder)
    origins = {**selected_files(builder), **shared_files(builder, stem)}
    names = builder.metadata.core.license_files
    licenses = {f"{stem}.dist-info/licenses/{name}": Path(builder.root, name) for name in names}
    files = {
        n: SourceFile.at(path, n) for n, path in (origins | licenses).items() if path.is_file()
    }
    return BaseWheel({**files, **empty_wheel(builder).members}, origins)


def empty_wheel(builder: Any) -> BaseWheel:
    """A wheel with only the fields of METADATA that a plan reads."""
    core, name = builder.metadata.core, f"{_stem(builder)}.dist-info/METADATA"
    extras = (item for items in core.optional_dependencies.values() for item in items)
    fields = [("Requires-Dist", item) for item in (*core.dependencies, *extras)]
    fields.append(("Requires-Python", core.requires_python))
    return BaseWheel({name: MemoryBlob(name, metadata.compose(core.name, "0", fields))}, {})


def has_other_hooks(builder: Any) -> bool:
    """Whether another build hook may make the wheel differ from `base_wheel`."""
    return not set(builder.config.hook_config) <= {"weights"}


def named_files(builder: Any) -> list[Path]:
    """The files and folders that a wheel's configuration names, and so cannot do without.

    Hatchling and its plugins have many keys that name a file, so any text that does so counts.
    """
    project, root = builder.metadata, Path(builder.root)
    tables = [project.hatch.config, project.config.get("project", {}).get("license")]
    names = [text for text in _strings_in(tables) if os.path.isfile(root / text)]
    names += [project.core.readme_path, *project.core.license_files, *builder.config.force_include]
    return [root / name for name in (*names, "pyproject.toml", "hatch.toml") if name]


def _stem(builder: Any) -> str:
    return f"{builder.metadata.core.name.replace('-', '_')}-VERSION"


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings_in([[key, item] for key, item in value.items() if key not in _NOT_READ])
    elif isinstance(value, list):
        for item in value:
            yield from _strings_in(item)

"""Check a finished wheel or a model file against the rules, whichever tool made it."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from .._archive.metadata import Metadata
from .._archive.reading import REBUILD, WheelFile, installed_path
from .._config.model import Config, Policy
from .._config.names import project_name
from .._content import Blob, read_all
from .._convert.scan import scan
from .._convert.structure import ScannedModel
from ..runtime._shared import manifest
from ..runtime._shared.errors import WeightsError
from . import integrity, licenses, rules


@dataclass
class CheckResult(rules.Findings):
    """What `check` found in one wheel or model."""

    notes: list[str] = field(default_factory=list)
    manifests: dict[str, manifest.Manifest] = field(default_factory=dict)  # By folder.
    metadata: Metadata | None = None

    @property
    def entries(self) -> dict[str, manifest.ModelEntry]:
        return {n: e for each in self.manifests.values() for n, e in each["models"].items()}

    @property
    def is_model_wheel(self) -> bool:
        return any(each["version"] for each in self.manifests.values())


def find_manifests(members: Mapping[str, Blob]) -> dict[str, manifest.Manifest]:
    """The manifests of a wheel by folder: the app's `_weights`, or a model wheel's package."""
    found = {}
    for member, blob in members.items():
        folder, name = posixpath.split(member)
        is_top_level = "/" not in folder and folder.startswith("_") and folder.endswith("_weights")
        if name == manifest.NAME and (folder.endswith("/_weights") or is_top_level):
            found[folder] = manifest.decode(read_all(blob), member, REBUILD)
            if key := integrity.mistyped_key(found[folder], manifest.Manifest):
                raise WeightsError(f"{member} is damaged ({key} has the wrong type). {REBUILD}")
    return found


def members_of(folder: str, model: str, entry: manifest.ModelEntry) -> dict[str, str]:
    """The wheel's member for each of a model's files."""
    places = ((name, manifest.member_of(model, entry, name)) for name in entry["files"])
    return {name: posixpath.normpath(f"{folder}/{place}") for name, place in places}


def check_model(graphs: Sequence[ScannedModel], threshold: int) -> CheckResult:
    """Check a model outside any wheel: one file, or the graphs of a folder together."""
    problems = list(rules.layout_problems(rules.Layout.unconverted(graphs), threshold, None))
    return CheckResult(problems, models=[graph.file.name for graph in graphs])


def check_wheel(path: Path, threshold: int | None, config: Config | None) -> CheckResult:
    """Check a wheel, also against the models.yaml that it was built from if `config` gives it."""
    result = CheckResult()
    try:
        with WheelFile.at(path) as wheel:
            if oversized := list(integrity.oversized_members(wheel)):
                return CheckResult(oversized)
            result.problems += integrity.unsafe_members(wheel)
            result.problems += integrity.record_problems(wheel)
            _check_models(wheel, threshold, config.policy.licenses if config else None, result)
            if result.manifests:  # It is needed only to match model wheels with their pins.
                result.metadata = Metadata.from_members(wheel.members)
        if config:
            result.problems += rules.wheel_size_problems(config, path.name, path.stat().st_size)
            if not result.is_model_wheel:
                result.problems += _missing_models(config, result.entries)
    except WeightsError as error:
        result.problems.append(str(error))
    except OSError as error:
        result.problems.append(f"{path} cannot be read: {error.strerror or error}. Check it.")
    return result


def _check_models(
    wheel: WheelFile, threshold: int | None, allowed: licenses.Allowed, result: CheckResult
) -> None:
    result.manifests = find_manifests(wheel.members)
    if threshold is None:
        thresholds = (each["threshold"] for each in result.manifests.values())
        threshold = next(thresholds, Policy.threshold)
    unlisted: dict[str, Blob] = dict(wheel.members)
    listed: set[str] = set()  # With the companions, which are under their model's licence.
    for folder, listing in result.manifests.items():
        for name, entry in listing["models"].items():
            members = members_of(folder, name, entry)
            listed.update(members.values())
            result.problems += _manifest_problems(wheel, members, entry)
            graphs = [
                members[graph] for graph in entry["graphs"] if members[graph] in wheel.members
            ]
            result.models += graphs
            _check_listed_model(wheel, graphs, entry, threshold, listing["alignment"], result)
            for file in (*entry["graphs"], *entry["data"]):
                unlisted.pop(members[file], None)
    found = rules.unlisted_files(unlisted, threshold, has_manifest=bool(result.manifests))
    result.problems += found.problems
    result.warnings += found.warnings
    result.models += found.models
    others = [graph for graph in found.models if graph not in listed]
    result.problems += licenses.wheel_problems(wheel.members, result.entries, others, allowed)


def _check_listed_model(
    wheel: WheelFile,
    graphs: list[str],
    entry: manifest.ModelEntry,
    threshold: int,
    alignment: int,
    result: CheckResult,
) -> None:
    if not graphs:
        return
    try:
        scans = [
            scan(wheel.members[name], rules.data_finder(wheel.members, name)) for name in graphs
        ]
    except WeightsError as error:
        result.problems.append(str(error))
        return
    sizes = [entry["files"][name]["size"] for name in entry["data"]]
    layout = replace(
        rules.Layout.unconverted(scans), data_sizes=sizes, is_kept=bool(entry["paths"])
    )
    externalize, reason = entry["externalize"], entry["reason"]
    listing = rules.ListedSettings(externalize, reason, alignment)
    problems = list(rules.layout_problems(layout, threshold, listing))
    result.problems += problems
    if externalize == "never" and not problems:
        why = reason if rules.is_reason(reason) else "it is under the threshold"
        result.notes.append(f"{layout.name} ships as it is: {why}")


def _manifest_problems(
    wheel: WheelFile, members: Mapping[str, str], entry: manifest.ModelEntry
) -> Iterator[str]:
    for name, member in members.items():
        expected = entry["files"][name]["size"], entry["files"][name]["sha256"]
        if member not in wheel.members:
            yield f"{member} is in the manifest but is missing from the wheel. {REBUILD}"
        elif (wheel.members[member].size, wheel.digest(member).hex()) != expected:
            yield f"{member} does not match its size and sha256 in the manifest. {REBUILD}"


def _missing_models(config: Config, shipped: Mapping[str, manifest.ModelEntry]) -> Iterator[str]:
    for model in config.models:
        pinned = model.source.sha256
        if model.name not in shipped:
            yield (
                f"{model.where}: this model is missing from the wheel. Build it again with the "
                "hook on, without --no-hooks or HATCH_BUILD_NO_HOOKS. With another build backend, "
                "run `hatch-weights repair` on it."
            )
        elif pinned and shipped[model.name]["origin"]["sha256"] not in (None, pinned):
            yield f"{model.where}: the wheel's source for it had another sha256. {REBUILD}"


def loader_folder(result: CheckResult) -> str | None:
    """The loader's folder in an app's wheel, relative to site-packages."""
    folders = (folder for folder, each in result.manifests.items() if not each["version"])
    return next(map(installed_path, folders), None)


def pin_problems(
    app: CheckResult, pin: manifest.WheelPin, others: Mapping[Path, CheckResult]
) -> list[str]:
    """Check that an app's wheel requires a model wheel, and that one of `others` matches it."""
    wanted, problems = f"{pin['name']}=={pin['version']}", []
    required = app.metadata.requirements if app.metadata else ()
    if not any(item.replace(" ", "").partition(";")[0] == wanted for item in required):
        problems.append(f"Its models need {wanted}, which its METADATA lacks. {REBUILD}")
    if not wheel_for(pin, others):
        named = [p.name for p in others if project_name(p.name.split("-")[0]) == pin["name"]]
        found = f"does not match {', '.join(named)}" if named else "is missing"
        problems.append(
            f"It needs the model wheel {wanted}, which {found}. Run `hatch-weights wheels`, and "
            "check the wheels together."
        )
    return problems


def wheel_file_name(project: str, version: str) -> str:
    """The file name of a model wheel."""
    return f"{project.replace('-', '_')}-{version}-py3-none-any.whl"


def wheel_for(pin: manifest.WheelPin, others: Mapping[Path, CheckResult]) -> Path | None:
    """The wheel among `others` that satisfies a pin."""
    package = manifest.package_of(pin["name"])
    for path, result in others.items():
        if package in result.manifests and result.metadata:
            versions = {result.manifests[package]["version"], result.metadata.version}
            if versions == {pin["version"]}:
                return path
    return None

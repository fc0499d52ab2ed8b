"""Check a finished wheel or a model file against the rules, whichever tool made it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .._archive.listing import ListedModel, Listing
from .._archive.metadata import Metadata
from .._archive.reading import REBUILD, WheelFile
from .._config.model import Config, Policy
from .._config.names import project_name
from .._convert.scan import scan
from .._release.pins import is_published, pinned_version
from ..runtime._shared import manifest
from ..runtime._shared.errors import WeightsError
from . import integrity, licenses, rules


@dataclass
class CheckResult(rules.Findings):
    """What `check` found in one wheel or model."""

    listing: Listing = field(default_factory=Listing)
    metadata: Metadata | None = None  # Only of a wheel that has a manifest.
    manifest_sha256: str | None = None  # Only of a model wheel.


def check_wheel(wheel: WheelFile, threshold: int | None, config: Config | None) -> CheckResult:
    """Check a wheel, also against the models.yaml that it was built from if `config` gives it."""
    listing = Listing.read(wheel.members)
    result = CheckResult(listing=listing)
    result.problems += integrity.unsafe_members(wheel)
    result.problems += integrity.record_problems(wheel)
    if threshold is None:
        recorded = (each["threshold"] for each in listing.manifests.values())
        threshold = next(recorded, Policy.threshold)
    allowed = config.policy.licenses if config else None
    if allowed is None:
        allowed = listing.allowed_licenses

    unlisted = dict(wheel.members)  # The companion files stay, since any of them may be a model.
    for model in listing.models:
        result.problems += _file_problems(wheel, model)
        _check_layout(wheel, model, threshold, result)
        if problem := licenses.listed_problem(model.entry["license"], allowed):
            result.problems.append(f"model {model.name!r}: {problem}")
        for name in (*model.entry["graphs"], *model.entry["data"]):
            unlisted.pop(model.members[name], None)
    found = rules.unlisted_files(
        unlisted, threshold, listed=wheel.members, has_manifest=bool(listing.manifests)
    )
    result.problems += found.problems
    result.warnings += found.warnings
    result.models += found.models
    # A companion file is under the licence of its model.
    result.problems += licenses.unlisted_problems(
        sorted({*found.models} - listing.members), allowed
    )

    if config:
        result.problems += rules.wheel_size_problems(config, Path(wheel.name).name, wheel.size)
        if not listing.is_model_wheel:
            result.problems += _missing_models(config, listing)
    for folder in listing.manifests:
        result.metadata = Metadata.from_members(wheel.members)
        if listing.is_model_wheel:
            result.manifest_sha256 = wheel.digest(f"{folder}/{manifest.NAME}").hex()
    return result


def _file_problems(wheel: WheelFile, model: ListedModel) -> Iterator[str]:
    for name, member in model.members.items():
        file = model.entry["files"][name]
        expected = file["size"], file["sha256"]
        if member not in wheel.members:
            yield f"{member} is in the manifest but is missing from the wheel. {REBUILD}"
        elif (wheel.members[member].size, wheel.digest(member).hex()) != expected:
            yield f"{member} does not match its size and sha256 in the manifest. {REBUILD}"


def _check_layout(
    wheel: WheelFile, model: ListedModel, threshold: int, result: CheckResult
) -> None:
    members, entry = wheel.members, model.entry
    graphs = [graph for graph in model.graphs if graph in members]
    result.models += graphs
    if not graphs:
        return
    try:
        scans = [scan(members[name], rules.data_finder(members, name)) for name in graphs]
    except WeightsError as error:
        result.problems.append(str(error))
        return
    sizes, is_kept = [entry["files"][name]["size"] for name in entry["data"]], bool(entry["paths"])
    layout = rules.Layout.unconverted(scans)._replace(data_sizes=sizes, is_kept=is_kept)
    externalize, reason = entry["externalize"], entry["reason"]
    settings = rules.ListedSettings(externalize, reason, model.alignment)
    problems = list(rules.layout_problems(layout, threshold, settings))
    result.problems += problems
    if externalize == "never" and not problems:
        why = reason if rules.is_reason(reason) else "it is under the threshold"
        result.notes.append(f"{layout.name} ships as it is: {why}")


def _missing_models(config: Config, listing: Listing) -> Iterator[str]:
    shipped = {model.name: model.entry for model in listing.models}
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


def wheel_for(pin: manifest.WheelPin, others: Mapping[Path, CheckResult]) -> Path | None:
    """The wheel among `others` that satisfies a pin."""
    for path, result in others.items():
        own = result.listing.manifests.get(manifest.package_of(pin["name"]))
        if own and result.metadata and own["version"] == result.metadata.version == pin["version"]:
            return path
    return None


def pin_problems(
    app: CheckResult, pin: manifest.WheelPin, others: Mapping[Path, CheckResult]
) -> Iterator[str]:
    """Check that an app's wheel requires a model wheel, and that one of `others` matches it.

    A model with `download` needs neither, since the loader fetches its wheel.
    """
    wanted, download = f"{pin['name']}=={pin['version']}", pin.get("download")
    required = app.metadata.requirements if app.metadata else ()
    versions = [pinned_version(item) for item in required if project_name(item) == pin["name"]]
    if pin["version"] not in versions and is_published(pin):
        yield f"Its models need {wanted}, which its METADATA lacks. {REBUILD}"
    path = wheel_for(pin, others)
    if path and download and others[path].manifest_sha256 != download["manifest_sha256"]:
        yield f"{path.name} differs from the model wheel that it was built with. Build both again."
    elif not (path or download):
        named = [p.name for p in others if project_name(p.name.split("-")[0]) == pin["name"]]
        found = f"does not match {', '.join(named)}" if named else "is missing"
        yield (
            f"It needs the model wheel {wanted}, which {found}. Run `hatch-weights wheels`, and "
            "check the wheels together."
        )

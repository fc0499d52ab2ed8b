"""The release gate: hold a finished wheel or model, whoever made it, to the policy."""

from __future__ import annotations

import hashlib
import posixpath
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .._alignment import PAGE
from .._archive.reading import scan_member
from .._archive.wheel import read_record, record_hash, record_of
from .._config.model import Config, Policy
from .._content import BLOCK, SourceFile
from .._convert import placement
from .._convert.external import beside
from .._convert.placement import misaligned, survey
from .._convert.scan import scan
from .._convert.structure import ScannedModel
from ..runtime._shared import manifest
from ..runtime._shared.errors import WeightsError
from ..runtime._shared.units import format_size
from .rules import is_model

_REBUILD = "Build the wheel again."


@dataclass
class Verdict:
    models: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def check_model(path: Path, threshold: int) -> Verdict:
    verdict = Verdict([path.name])
    try:
        file = SourceFile.at(path)
        model = scan(file, beside(file))
        verdict.problems += _model_problems(model, threshold, PAGE, is_converted=False)
    except WeightsError as error:
        verdict.problems.append(str(error))
    return verdict


def check_wheel(path: Path, threshold: int | None, expected: Config | None) -> Verdict:
    """`expected` is the models.yaml that the wheel should have been built from, if it is known."""
    verdict = Verdict()
    try:
        with SourceFile.at(path).open() as file, zipfile.ZipFile(file) as wheel:
            _WheelCheck(wheel, verdict).run(threshold, expected)
    except WeightsError as error:
        verdict.problems.append(str(error))
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        verdict.problems.append(f"{path} is damaged or is not a wheel ({error}). {_REBUILD}")
    return verdict


def _model_problems(
    model: ScannedModel, threshold: int, alignment: int, *, is_converted: bool
) -> Iterator[str]:
    name = model.file.name
    fix = "List it in models.yaml and build with the hook, or run `hatch-weights convert`."
    if model.size >= threshold and not is_converted:
        movable = survey(model, Policy.min_tensor_size).inline_reasons.get(placement.MOVABLE, 0)
        # A little external data does not excuse a model that is still mostly inline.
        if movable and (not model.data_files or movable >= threshold or movable * 2 > model.size):
            yield (
                f"{name} is {format_size(model.size)}, at or over the threshold of "
                f"{format_size(threshold)}, and has {format_size(movable)} of weights inline. {fix}"
            )
    if askew := misaligned(model, alignment):
        yield (
            f"{name} has external tensors that are not aligned to {alignment} bytes: "
            f"{len(askew):,}, the first of them {askew[0].name!r}. {fix}"
        )


class _WheelCheck:
    def __init__(self, wheel: zipfile.ZipFile, verdict: Verdict) -> None:
        self._wheel = wheel
        self._verdict = verdict
        self._sizes = {i.filename: i.file_size for i in wheel.infolist() if not i.is_dir()}
        self._digests: dict[tuple[str, str], bytes] = {}

    def run(self, threshold: int | None, expected: Config | None) -> None:
        problems = self._verdict.problems
        problems += self._record_problems()
        listed: dict[str, tuple[manifest.Manifest, manifest.ModelEntry]] = {}
        shipped: dict[str, manifest.ModelEntry] = {}
        for member in self._sizes:
            if member.endswith(f"/_weights/{manifest.NAME}"):
                found = manifest.decode(self._wheel.read(member), member, _REBUILD)
                threshold = found["threshold"] if threshold is None else threshold
                shipped.update(found["models"])
                for name, entry in found["models"].items():
                    folder = f"{posixpath.dirname(member)}/{name}"
                    listed[f"{folder}/{entry['graphs'][0]}"] = found, entry
                    problems += self._manifest_problems(folder, entry)
        if expected:
            problems += _missing_models(expected, shipped)
        threshold = Policy.threshold if threshold is None else threshold
        for member in filter(is_model, self._sizes):
            self._verdict.models.append(member)
            try:
                self._check_model(member, threshold, listed.get(member))
            except WeightsError as error:
                problems.append(str(error))

    def _check_model(
        self,
        member: str,
        threshold: int,
        listing: tuple[manifest.Manifest, manifest.ModelEntry] | None,
    ) -> None:
        model = scan_member(self._wheel, member)
        alignment, is_converted = PAGE, False
        if listing:
            found, entry = listing
            alignment, is_converted = found["alignment"], bool(entry["data"])
            if entry["externalize"] == "never" and (entry["reason"] or model.size < threshold):
                reason = entry["reason"] or "it is under the threshold"
                self._verdict.notes.append(f"{member} ships as it is: {reason}")
                return
        self._verdict.problems += _model_problems(
            model, threshold, alignment, is_converted=is_converted
        )

    def _digest(self, member: str, algorithm: str = "sha256") -> bytes:
        if (member, algorithm) not in self._digests:
            hasher = hashlib.new(algorithm)
            with self._wheel.open(member) as stream:
                while block := stream.read(BLOCK):
                    hasher.update(block)
            self._digests[member, algorithm] = hasher.digest()
        return self._digests[member, algorithm]

    def _record_problems(self) -> Iterator[str]:
        record = record_of(self._wheel)
        if record is None:
            yield f"There is no RECORD, so the hashes cannot be checked. {_REBUILD}"
            return
        hashes = {row[0]: "".join(row[1:2]) for row in read_record(self._wheel, record)}
        for member in hashes.keys() - self._sizes.keys():
            if not member.endswith("/"):
                yield f"{member} is in RECORD but is missing from the wheel. {_REBUILD}"
        for member in self._sizes:
            if not member.startswith(record.filename):  # RECORD and its signatures have no hash.
                algorithm, _, expected = hashes.get(member, "").partition("=")
                if algorithm not in hashlib.algorithms_guaranteed:
                    yield f"{member} has no hash in RECORD. {_REBUILD}"
                elif record_hash(self._digest(member, algorithm)) != expected.rstrip("="):
                    yield f"{member} does not match its hash in RECORD. {_REBUILD}"

    def _manifest_problems(self, folder: str, entry: manifest.ModelEntry) -> Iterator[str]:
        for name, file in entry["files"].items():
            member = f"{folder}/{name}"
            if member not in self._sizes:
                yield f"{member} is in the manifest but is missing from the wheel. {_REBUILD}"
            elif (self._sizes[member], self._digest(member).hex()) != (
                file["size"],
                file["sha256"],
            ):
                yield f"{member} does not match its size and sha256 in the manifest. {_REBUILD}"


def _missing_models(config: Config, shipped: dict[str, manifest.ModelEntry]) -> Iterator[str]:
    for model in config.models:
        pinned = model.source.sha256
        if model.name not in shipped:
            yield (
                f"{model.where}: this model is missing from the wheel. Build it again with the "
                "hook on: without --no-hooks or HATCH_BUILD_NO_HOOKS."
            )
        elif pinned and shipped[model.name]["origin"]["sha256"] not in (None, pinned):
            yield f"{model.where}: the wheel has this model from another sha256. {_REBUILD}"

"""Run a packaged model through its packaged loader, and check it against its `test`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from .._archive.listing import find_manifests
from .._archive.reading import WheelFile, installed_path
from .._checks.gate import CheckResult
from .._checks.rules import Findings
from .._config.model import ArrayFile, ModelConfig, ModelTestConfig, Where
from .._convert.structure import ScannedModel
from .._release.project import Project
from .._release.resolve import ResolvedModel, resolve
from ..runtime._shared.errors import WeightsError, suggestion
from ..runtime._shared.manifest import ModelEntry
from .arrays import Feed, difference, read_arrays
from .processes import format_memory
from .scratch import ScratchInstall, scratch_folder, write_loader
from .worker import Figures, WorkerError, run_once
from .workloads import Outputs


@dataclass(frozen=True)
class ModelTest:
    """One model's `test`, with its graphs, and the inputs and expected outputs of each."""

    name: str
    settings: ModelTestConfig
    graphs: Mapping[str, ScannedModel | str]  # Each one's source, or else its installed path.
    inputs: Mapping[str, Feed] = field(default_factory=dict)
    outputs: Mapping[str, Feed] = field(default_factory=dict)
    must_run: bool = True  # Otherwise it may only load, if no inputs can be generated.

    @classmethod
    def from_config(
        cls, project: Project, config: ModelConfig, source: ResolvedModel | Mapping[str, str]
    ) -> ModelTest:
        """The test in models.yaml. `source` has the graphs to compare the outputs with."""
        graphs = source.graphs if isinstance(source, ResolvedModel) else source
        test = config.test or ModelTestConfig(config.where)

        def by_graph(files: Sequence[ArrayFile], *, may_be_empty: bool) -> dict[str, Feed]:
            found = {}
            for file in files:
                graph = file.graph or (next(iter(graphs)) if len(graphs) == 1 else "")
                if graph not in graphs:
                    raise WeightsError(
                        f"{file.where}: give each file under the name of its graph, one of "
                        f"{', '.join(graphs)}.{suggestion(graph, graphs)}"
                    )
                try:
                    found[graph] = read_arrays(project.locate(file.path))
                except WeightsError as error:
                    raise WeightsError(f"{file.where}: {error}") from None
                if not (found[graph] or may_be_empty):
                    raise WeightsError(
                        f"{file.where}: {file.path} has no arrays, so it would check nothing. "
                        "Save the expected outputs with numpy.savez(path, name=array, ...)."
                    )
            return found

        inputs = by_graph(test.inputs, may_be_empty=True)  # A graph may take no inputs.
        outputs = by_graph(test.outputs, may_be_empty=False)
        return cls(config.name, test, graphs, inputs, outputs, must_run=bool(config.test))


def run_on_wheels(
    wheels: Sequence[WheelFile], loader: str | None, tests: Sequence[ModelTest]
) -> Findings:
    """Install wheels in a temporary folder, and run the tests there.

    `loader` is the installed folder of the app's loader, or None if there are only model wheels.
    """
    results = Findings()
    with scratch_folder() as folder:
        scratch = ScratchInstall(folder)
        own_loaders = {}
        for wheel in wheels:
            wheel.unpack(scratch.site)
            # A model wheel has no loader, so without the app's it gets a copy of this version's.
            for package, listing in () if loader else find_manifests(wheel.members).items():
                write_loader(scratch.site / package)
                own_loaders.update(dict.fromkeys(listing["models"], package))
        for model_test in tests:
            scratch.loader = loader or own_loaders[model_test.name]
            try:
                results.problems += _run(scratch, model_test, results.notes)
            except WorkerError as error:
                results.problems.append(f"{model_test.settings.where}: the model {error}.")
    return results


def run_on_built_wheels(
    checked: Mapping[Path, CheckResult], loader: str | None, project: Project | None
) -> Findings:
    """Run every model of an app's wheel, which comes first, and of its model wheels.

    With no `loader`, the one wheel is a model wheel.
    """
    packaged = {
        model.name: {g: str(installed_path(model.members[g])) for g in model.entry["graphs"]}
        for result in checked.values()
        for model in result.listing.models
    }
    models = next(iter(checked.values())).listing.models
    tests = [_test_for(model.name, model.entry, packaged[model.name], project) for model in models]
    with ExitStack() as closing:
        wheels = [closing.enter_context(WheelFile.at(path)) for path in checked]
        return run_on_wheels(wheels, loader, tests)


def _test_for(
    name: str, entry: ModelEntry, packaged: Mapping[str, str], project: Project | None
) -> ModelTest:
    """A model's test from models.yaml, or else from what the manifest records of it."""
    config = next((m for m in project.config.models if m.name == name), None) if project else None
    if project and config:
        with suppress(WeightsError):  # A device may have the repository without the models.
            (source,) = resolve(project, [config])
            if list(source.graphs) == list(packaged):
                return ModelTest.from_config(project, config, source)
        return ModelTest.from_config(project, config, packaged)
    recorded = entry["test"]
    budget = recorded["max_private_memory"] if recorded else None
    test = ModelTestConfig(Where(f"model {name!r}", 0), max_private_memory=budget)
    return ModelTest(name, test, packaged, must_run=bool(recorded and not recorded["has_inputs"]))


def _run(scratch: ScratchInstall, model_test: ModelTest, notes: list[str]) -> list[str]:
    test = model_test.settings
    sources = {
        graph: scratch.site / source if isinstance(source, str) else scratch.source_path(source)
        for graph, source in model_test.graphs.items()
    }
    inputs: dict[str, Feed | None] = dict(model_test.inputs)
    for graph in [graph for graph in sources if graph not in inputs]:
        fix = "name the file under `test: inputs:`"
        inputs[graph], advice = scratch.generate_inputs(sources[graph], fix)
        if advice and model_test.must_run:
            return [f"{test.where}: {graph} does not run: {advice}."]
        if advice:
            notes.append(f"{model_test.name}: {graph} was loaded and not run: {advice}")

    job = scratch.packaged_job(model_test.name, "auto", inputs)
    packaged = run_once(job)
    if packaged.run_error:
        return [f"{test.where}: the model does not run: {packaged.run_error}. Check its inputs."]
    if test.max_private_memory is not None:
        packaged = run_once(job)  # The limit is for a start with a filled cache.
    reference = run_once(scratch.stock_job(sources, inputs))
    if reference.run_error:
        return [f"{test.where}: the source does not run: {reference.run_error}. Check its inputs."]

    problems = list(_output_problems(model_test, packaged.runs[0], reference, notes))
    notes += [f"warning: {message}" for message in packaged.log]
    used, budget = packaged.private, test.max_private_memory
    if budget is not None and used > budget:
        problems.append(
            f"{test.budget_where or test.where}: the model adds {format_memory(used)} of private "
            f"memory ({used:,} bytes), over its max-private-memory of {format_memory(budget)} "
            f"({budget:,} bytes). "
            + " ".join([*packaged.log, "Run `hatch-weights measure` on it, or raise the limit."])
        )
    if not problems:
        allowed = "" if budget is None else f" of {format_memory(budget)} allowed"
        memory = f"{format_memory(used)} of private memory{allowed}"
        notes.append(f"{model_test.name}: test passed, with {memory}")
    return problems


def _output_problems(
    model_test: ModelTest, found: Outputs, reference: Figures, notes: list[str]
) -> Iterator[str]:
    test, (first, second) = model_test.settings, reference.runs
    for graph, outputs in found.items():
        unstable = [
            name
            for name in outputs
            if difference(first[graph][name], second[graph][name], test.tolerance)
        ]
        if unstable:
            notes.append(
                f"{model_test.name}: {graph} is not deterministic. Its own runs differ in "
                f"{', '.join(unstable)}, which therefore cannot be compared."
            )
        expectations = [(test.where, "the source's", first[graph])]
        if graph in model_test.outputs:
            file = next(file for file in test.outputs if (file.graph or graph) == graph)
            expectations.append((file.where, file.path, model_test.outputs[graph]))
        for where, title, expected in expectations:
            for name, values in expected.items():
                if name not in outputs:
                    known = ", ".join(outputs)
                    yield f"{where}: {title} has {name!r}, and the outputs of {graph} are {known}."
                elif name not in unstable and (
                    gap := difference(outputs[name], values, test.tolerance)
                ):
                    yield (
                        f"{where}: against {title}, the output {name!r} of {graph} {gap}, beyond "
                        f"the tolerance of {test.tolerance:g}. If that is intended, update "
                        "`outputs` or raise `tolerance`."
                    )

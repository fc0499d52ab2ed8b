"""Run a packaged model through its packaged loader, and hold it to its `test`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from .._archive.reading import WheelFile, installed_path
from .._build.project import Project
from .._build.resolve import ResolvedModel, resolve
from .._checks import gate
from .._config.model import ArrayFile, ModelConfig, ModelTestConfig, Where
from .._convert.structure import ScannedModel
from ..runtime._shared.errors import WeightsError, suggestion
from ..runtime._shared.manifest import ModelEntry
from .bench import Bench, format_memory, once, temporary_bench
from .inputs import read_arrays
from .outputs import difference
from .worker import Opened, Outputs, WorkerError


@dataclass
class ModelTestResults:
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ModelTest:
    """One model's `test`, with the files that it names found."""

    name: str
    settings: ModelTestConfig
    graphs: Mapping[str, ScannedModel | str]  # Each one's source, or else its path in the site.
    inputs: Mapping[str, Path] = field(default_factory=dict)
    outputs: Mapping[str, Path] = field(default_factory=dict)
    must_run: bool = True  # Otherwise it may only load, if no inputs can be made up.

    @classmethod
    def listed(
        cls, project: Project, config: ModelConfig, source: ResolvedModel | Mapping[str, str]
    ) -> ModelTest:
        """The test that models.yaml gives, against the sources or else the packaged graphs."""
        graphs = source.graphs if isinstance(source, ResolvedModel) else source
        test = config.test or ModelTestConfig(config.where)

        def by_graph(files: Sequence[ArrayFile], *, may_be_empty: bool) -> dict[str, Path]:
            found = {}
            for file in files:
                graph = file.graph or (next(iter(graphs)) if len(graphs) == 1 else "")
                if graph not in graphs:
                    raise WeightsError(
                        f"{file.where}: give each file under the name of its graph, one of "
                        f"{', '.join(graphs)}.{suggestion(graph, graphs)}"
                    )
                found[graph] = project.locate(file.path)
                try:
                    arrays = read_arrays(found[graph])
                except WeightsError as error:
                    raise WeightsError(f"{file.where}: {error}") from None
                if not (arrays or may_be_empty):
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
) -> ModelTestResults:
    """`loader` is the app's, from site-packages, or None if the wheels are only model wheels."""
    results = ModelTestResults()
    with temporary_bench() as bench:
        bench.install(wheels, loader)
        for model_test in tests:
            try:
                results.problems += _run(bench, model_test, results.notes)
            except WorkerError as error:
                results.problems.append(f"{model_test.settings.where}: the model {error}.")
    return results


def run_on_finished(
    verdicts: Mapping[Path, gate.CheckResult], loader: str | None, project: Project | None
) -> ModelTestResults:
    """Run every model of an app's wheel, which comes first, and of its model wheels.

    With no `loader`, the one wheel is a model wheel.
    """
    packaged = {}
    for verdict in verdicts.values():
        for folder, listing in verdict.manifests.items():
            for name, entry in listing["models"].items():
                members = gate.members_of(folder, name, entry)
                packaged[name] = {g: str(installed_path(members[g])) for g in entry["graphs"]}
    entries = next(iter(verdicts.values())).entries
    tests = [_test_for(name, entry, packaged[name], project) for name, entry in entries.items()]
    with ExitStack() as closing:
        wheels = [closing.enter_context(WheelFile.at(path)) for path in verdicts]
        return run_on_wheels(wheels, loader, tests)


def _test_for(
    name: str, entry: ModelEntry, packaged: Mapping[str, str], project: Project | None
) -> ModelTest:
    """As models.yaml has it, or else by what the manifest kept of it."""
    config = next((m for m in project.config.models if m.name == name), None) if project else None
    if project and config:
        with suppress(WeightsError):  # A device may have the repository without the models.
            (source,) = resolve(project, [config])
            if list(source.graphs) == list(packaged):
                return ModelTest.listed(project, config, source)
        return ModelTest.listed(project, config, packaged)
    kept = entry["test"]
    budget = kept["max_private_memory"] if kept else None
    test = ModelTestConfig(Where(f"model {name!r}", 0), max_private_memory=budget)
    return ModelTest(name, test, packaged, must_run=bool(kept and not kept["has_inputs"]))


def _run(bench: Bench, model_test: ModelTest, notes: list[str]) -> list[str]:
    test = model_test.settings
    sources = {
        graph: bench.site / source if isinstance(source, str) else bench.source_path(source)
        for graph, source in model_test.graphs.items()
    }
    inputs: dict[str, Path | None] = {}
    for graph, path in sources.items():
        if (feed := model_test.inputs.get(graph)) is None:
            made_up = bench.make_up_inputs(path)
            if (feed := made_up.path) is None:
                advice = made_up.advice("name the file under `test: inputs:`")
                if model_test.must_run:
                    return [f"{test.where}: {graph} does not run: {advice}."]
                notes.append(f"{model_test.name}: {graph} was loaded and not run: {advice}")
        inputs[graph] = feed

    job = bench.packaged(model_test.name, "auto", inputs)
    packaged = once(job)
    if packaged.run_error:
        return [f"{test.where}: the model does not run: {packaged.run_error}. Check its inputs."]
    if test.max_private_memory is not None:
        packaged = once(job)  # The first start prepared the model. The budget is for all others.
    reference = once(bench.stock(sources, inputs))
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
    model_test: ModelTest, found: Outputs, reference: Opened, notes: list[str]
) -> Iterator[str]:
    test, (first, second) = model_test.settings, reference.runs
    for graph, outputs in found.items():
        unstable = [n for n in outputs if difference(first[graph][n], second[graph][n])]
        if unstable:
            notes.append(
                f"{model_test.name}: {graph} is not deterministic. Its own runs differ in "
                f"{', '.join(unstable)}, which therefore cannot be compared."
            )
        expectations: list[tuple[Where, str, Outputs]] = [
            (test.where, "the source's", first[graph])
        ]
        if path := model_test.outputs.get(graph):
            expectations.append((test.outputs[0].where, path.name, read_arrays(path)))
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
                        f"the tolerance of {test.tolerance:g}. If that is meant, update `outputs` "
                        "or raise `tolerance`."
                    )

"""Read models.yaml."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..runtime._shared.errors import WeightsError
from . import document, urls
from .kinds import ParsedValue, Problems
from .model import ArrayFile, ConfigFile, ModelConfig, ModelTestConfig, Policy, Source, Where
from .paths import ProjectFolder
from .schema import DOCUMENT

DEFAULT_FILE = "models.yaml"
_MOST_PROBLEMS = 100


def load_config(folder: ProjectFolder, file: str = DEFAULT_FILE) -> ConfigFile:
    """Read and check a project's models.yaml."""
    try:
        with folder.locate(file).open("rb") as stream:
            raw = stream.read(document.MAX_BYTES + 1)
    except FileNotFoundError:
        raise WeightsError(
            f"{file} does not exist in {folder.root}. Run `hatch-weights init` to create it, or "
            "name it with `config` under [tool.hatch.build.hooks.weights]."
        ) from None
    except OSError as error:
        raise WeightsError(f"{file} cannot be read: {error.strerror}. Check it.") from None
    return parse_config(raw, file)


def parse_config(raw: bytes, file: str = DEFAULT_FILE) -> ConfigFile:
    """Check the bytes of a models.yaml, and raise one WeightsError with all its problems."""
    text = document.decode(raw, file)
    top = Where(file, 1)
    problems: Problems = []
    found = DOCUMENT.read(document.parse(text, file), top, problems) or {}
    if problems:
        raise config_error(problems)
    package = found.get("package", ParsedValue(None, Where(file, 1, "package")))
    policy = _policy(found["policy"].value) if "policy" in found else Policy()
    models = tuple(_model(name, *entry) for name, entry in found["models"].value.items())
    if problems := [problem for model in models for problem in _conflicts(model, models)]:
        raise config_error(problems)
    return ConfigFile(models, policy, file, package.value, package.where.line, raw=raw, text=text)


def config_error(problems: Iterable[tuple[Where, str]]) -> WeightsError:
    """One error that lists every problem in the order of the file."""
    ordered = sorted(problems, key=lambda problem: problem[0].line)
    lines = list(dict.fromkeys(f"{where}: {message}" for where, message in ordered))
    if len(lines) > _MOST_PROBLEMS:
        lines[_MOST_PROBLEMS:] = [f"... and {len(lines) - _MOST_PROBLEMS} more."]
    return WeightsError(urls.redact("\n".join(lines)))


def _arguments(table: Mapping[str, ParsedValue]) -> dict[str, Any]:
    return {key.replace("-", "_"): found.value for key, found in table.items()}


def _policy(table: Mapping[str, ParsedValue]) -> Policy:
    given = _arguments(table)
    if "licenses" in given:
        given["licenses"] = tuple(given["licenses"])
    return Policy(**given)


def _source(table: Mapping[str, ParsedValue]) -> Source:
    given = _arguments(table)
    kind, address = given["source"]
    return Source(kind, address, table["source"].where, given.get("sha256"), given.get("name"))


def _model(name: str, table: Mapping[str, ParsedValue], where: Where) -> ModelConfig:
    given = _arguments(table)
    given.pop("sha256", None)
    given["source"] = _source(table)
    given["files"] = tuple(map(_source, given.get("files", ())))
    given["data_sha256"] = {k: found.value for k, found in given.get("data_sha256", {}).items()}
    given["include"], given["exclude"] = (tuple(given.get(k, ())) for k in ("include", "exclude"))
    if given.get("test") is not None:
        given["test"] = _test(*table["test"])
    return ModelConfig(name, where, **given)


def _test(table: Mapping[str, ParsedValue], where: Where) -> ModelTestConfig:
    given = _arguments(table)
    for key in {"inputs", "outputs"} & table.keys():
        by_graph = {None: table[key]} if isinstance(given[key], str) else given[key]
        given[key] = tuple(ArrayFile(graph, *found) for graph, found in by_graph.items())
    budget = table.get("max-private-memory")
    return ModelTestConfig(where, **given, budget_where=budget.where if budget else None)


def _conflicts(model: ModelConfig, models: Iterable[ModelConfig]) -> Iterator[tuple[Where, str]]:
    if model.download and not model.wheel:
        yield model.where, "`download` serves a model's own wheel. Add `wheel`, or remove it."
    first = next(other for other in models if other.wheel == model.wheel)
    if model.wheel and first.download != model.download:
        problem = f"it shares the wheel {model.wheel} with {first.name}, but not its `download`."
        yield model.where, f"{problem} Give both the same one."
    if model.extra and not model.wheel:
        yield model.where, "`extra` makes a model's own wheel optional. Add `wheel`, or remove it."
    if model.keep_path and model.wheel:
        yield (
            model.where,
            "`keep-path` ships it in the app's wheel, and `wheel` does not. Keep one.",
        )
    if model.keep_path and model.source.kind != "path":
        yield model.where, "`keep-path` needs a source inside the package. Remove it."

"""Read models.yaml. `python -m hatch_weights._config.load` prints the file's JSON Schema."""

import json
from collections.abc import Iterable, Iterator

from ..runtime._shared.errors import WeightsError
from . import document, urls
from .kinds import Problems
from .model import DOCUMENT, Config, ModelConfig, Policy, Where
from .paths import ProjectFolder

DEFAULT_FILE = "models.yaml"
_MOST_PROBLEMS = 100


def load_config(folder: ProjectFolder, file: str = DEFAULT_FILE) -> Config:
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


def parse_config(raw: bytes, file: str = DEFAULT_FILE) -> Config:
    """Check the bytes of a models.yaml, and raise one WeightsError with all its problems."""
    tree = document.parse(document.decode(raw, file), file)
    problems: Problems = []
    given = {"policy": Policy(), **DOCUMENT.read(tree, Where(file, 1), problems)}
    if problems := problems or list(_conflicts(given["models"])):
        raise config_error(problems)
    package_line = tree.keys["package"].line if "package" in given else 1
    return Config(**given, file=file, package_line=package_line, raw=raw)


def config_error(problems: Iterable[tuple[Where, str]]) -> WeightsError:
    """One error that lists every problem in the order of the file."""
    ordered = sorted(problems, key=lambda problem: problem[0].line)
    lines = list(dict.fromkeys(f"{where}: {message}" for where, message in ordered))
    if len(lines) > _MOST_PROBLEMS:
        lines[_MOST_PROBLEMS:] = [f"... and {len(lines) - _MOST_PROBLEMS} more."]
    return WeightsError(urls.redact("\n".join(lines)))


def json_schema() -> str:
    """The text of models.schema.json."""
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": DEFAULT_FILE}
    anchors = {"patternProperties": {"^x-": {"description": "A place for YAML anchors."}}}
    return json.dumps({**header, **DOCUMENT.schema, **anchors}, indent=2)


def _conflicts(models: Iterable[ModelConfig]) -> Iterator[tuple[Where, str]]:
    """The keys that are each valid, but do not go together."""
    first_in_wheel: dict[str | None, ModelConfig] = {}
    for model in models:
        where, first = model.where, first_in_wheel.setdefault(model.wheel, model)
        if model.extra and not model.wheel:
            yield where, "`extra` makes a model's own wheel optional. Add `wheel`, or remove it."
        if model.download and not model.wheel:
            yield where, "`download` serves a model's own wheel. Add `wheel`, or remove it."
        if model.wheel and model.download != first.download:
            yield where, f"it is in the wheel of {first.name}. Give both the same `download`."
        if model.keep_path and model.wheel:
            yield where, "`keep-path` ships it in the app's wheel, and `wheel` does not. Keep one."
        if model.keep_path and model.source.kind != "path":
            yield where, "`keep-path` needs a source inside the package. Remove it."


if __name__ == "__main__":
    print(json_schema())

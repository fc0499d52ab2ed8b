"""The `hatch-weights` command: its arguments and exit codes. Each subcommand has a module."""

import argparse
import glob
import io
import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from .._config import values
from ..runtime._shared.errors import WeightsError
from .printing import Outcome

_EXIT_CODES = "Exit codes: 0 success, 1 a bad model, config or release, 2 wrong usage."
_Reader = Callable[[str], object]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand, print its report, and return the exit code."""
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    if "paths" in arguments:
        arguments.paths = [path for pattern in arguments.paths for path in _expand_pattern(pattern)]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Tensor names can be any bytes.
    try:
        outcome: Outcome = import_module(f"{__name__}.{arguments.command}").run(arguments)
    except WeightsError as error:
        print(error, file=sys.stderr)
        outcome = Outcome([], {"error": str(error)}, ok=False)
    except KeyboardInterrupt:
        return 130
    try:
        if arguments.json:
            print(json.dumps({"ok": outcome.ok, **outcome.facts}, indent=2), flush=True)
        elif outcome.lines:
            print("\n".join(outcome.lines), flush=True)
    except BrokenPipeError:  # As with `| head`. Python would try to flush again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0 if outcome.ok else 1


def _parse(words: list[str]) -> argparse.Namespace:
    """Parse a command line. For `measure`, what follows the first `--` is a command to run.

    argparse does not see that part, since some versions of it drop a second `--`.
    """
    parser = _parser()
    if words[:1] != ["measure"]:
        return parser.parse_args(words)
    end = words.index("--") if "--" in words else len(words)
    arguments, unknown = parser.parse_known_args(words[:end])
    command_line = words[end + 1 :]
    if unknown or (arguments.model is None) == (not command_line):
        found = f"unrecognized arguments: {' '.join(unknown)}. " if unknown else ""
        parser.error(f"{found}measure takes either a model, or `--` and then a command to run")
    if command_line and (arguments.inputs or arguments.workers):
        parser.error("--inputs and --workers are for measuring a model, not a command")
    arguments.command_line = command_line
    return arguments


def _expand_pattern(pattern: Path) -> list[Path]:
    """Expand `dist/*`, which cmd and PowerShell do not. A pattern that matches nothing is kept."""
    found = [] if os.path.lexists(pattern) else sorted(glob.glob(str(pattern)))
    return list(map(Path, found)) or [pattern]


def _positive_integer(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise ValueError(f"{text!r} is not a whole number from 1 up.")
    return int(text)


class _Command:
    """Declares one subcommand and its arguments."""

    def __init__(self, commands: Any, name: str, summary: str) -> None:
        self.parser = commands.add_parser(
            name, help=summary, description=summary, epilog=_EXIT_CODES
        )
        self.flag("--json", "report as JSON")

    def flag(self, name: str, summary: str) -> None:
        self.parser.add_argument(name, action="store_true", help=summary)

    def path(self, names: str, metavar: str, summary: str, **more: Any) -> None:
        self.parser.add_argument(*names.split(), type=Path, metavar=metavar, help=summary, **more)

    def value(
        self, name: str, metavar: str, read: _Reader, summary: str, default: str = ""
    ) -> None:
        def convert(text: str) -> object:
            try:
                return read(text)
            except ValueError as error:  # argparse would replace the message with its own.
                raise argparse.ArgumentTypeError(str(error)) from None

        summary += f" (default: {default})" if default else ""
        self.parser.add_argument(
            name, type=convert, default=default or None, metavar=metavar, help=summary
        )


def _parser() -> argparse.ArgumentParser:
    about = "Ship ONNX models page-aligned, with an mmap loader."
    parser = argparse.ArgumentParser(prog="hatch-weights", description=about, epilog=_EXIT_CODES)
    parser.add_argument("--version", action="version", version=f"%(prog)s {version(parser.prog)}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    command = partial(_Command, commands)
    threshold = "models of this size or more need external data (default: the project's, or 100MB)"
    wheel_dir = "the folder to write the wheels to (default: {})"

    init = command("init", "write models.yaml and add the hook to pyproject.toml")
    summary = "how to require hatch-weights (default: the path or commit it was installed from)"
    init.value("--requirement", "SPEC", str, summary)
    plan = command("plan", "show what a build would do, without building")
    wheels = command("wheels", "build and test only the model wheels")
    wheels.path("-w --wheel-dir", "DIR", wheel_dir.format("the app's dist"))
    pin = command("pin", "write down the commits, hashes and model wheel versions of a release")
    pin.flag("--upgrade", "move hf:// sources to their newest commit")
    pin.flag("--check", "change nothing, and exit with 1 if a pin is missing or out of date")
    for each in (init, plan, wheels, pin):
        summary = "the app's folder (default: the current one)"
        each.path("project", "PROJECT", summary, nargs="?", default=".")

    inspect = command("inspect", "show where a model's bytes are, or list a wheel's models")
    inspect.path("model", "PATH", "a model, a folder of models or a wheel")

    check = command("check", "fail if a wheel or model breaks the release policy")
    check.path("paths", "WHEEL_OR_MODEL", "a wheel, an sdist, a model or a folder", nargs="+")
    check.value("--threshold", "SIZE", values.size, threshold)
    check.flag("--run", "also run each model through the wheel's loader")
    check.flag("--online", "also verify the model that each `download` address serves")

    repair = command("repair", "add the models and the loader to wheels from any build backend")
    repair.path("paths", "WHEEL", "a wheel to make a repaired copy of", nargs="+")
    repair.path("-w --wheel-dir", "DIR", wheel_dir.format("wheelhouse"), default="wheelhouse")
    repair.value("--threshold", "SIZE", values.size, threshold)
    repair.flag("--ignore-uses", "convert a model although the package seems to need the original")

    measure = command("measure", "show the memory and speed of a model or a whole program")
    measure.parser.usage = (
        "%(prog)s [-h] [--json] [--inputs NPZ] [--workers N] MODEL_OR_FOLDER\n"
        "       %(prog)s [-h] [--json] -- COMMAND [ARG ...]"
    )
    summary = "the model to measure; to measure a whole program, give `-- COMMAND` instead"
    measure.path("model", "MODEL_OR_FOLDER", summary, nargs="?")
    summary = "an .npz file with an array for each of the model's inputs (default: generated)"
    measure.path("--inputs", "NPZ", summary)
    summary = "also show the total memory of this many processes (default: 8)"
    measure.value("--workers", "N", _positive_integer, summary)

    convert = command("convert", "convert one model to page-aligned external data")
    convert.path("source", "SOURCE", "a model or a folder of models")
    convert.value("destination", "DESTINATION", str, "the new model or folder")
    summary = "keep smaller tensors in the graph"
    for each in (convert, inspect):
        each.value("--min-tensor-size", "SIZE", values.size, summary, "1KiB")
    summary = "start each tensor at a multiple of this"
    convert.value("--alignment", "SIZE", values.alignment, summary, "4KiB")
    summary = "split the data into files of at most this size"
    convert.value("--shard-size", "SIZE", values.positive_size, summary)
    return parser

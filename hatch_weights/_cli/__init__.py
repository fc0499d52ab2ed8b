"""The `hatch-weights` command: its arguments and exit codes. Each subcommand has a module."""

from __future__ import annotations

import argparse
import glob
import io
import json
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from .._config import values
from ..runtime._shared.errors import WeightsError
from .printing import Outcome

_EXIT_CODES = "Exit codes: 0 success, 1 a bad model, config or release, 2 wrong usage."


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
    command_line: list[str] = []
    if words[:1] == ["measure"] and "--" in words:
        end = words.index("--")
        words, command_line = words[:end], words[end + 1 :]
    if words[:1] != ["measure"]:
        return parser.parse_args(words)
    arguments, unknown = parser.parse_known_args(words)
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


def _argument_type(read: Callable[[str], int]) -> Callable[[str], int]:
    """Wrap a parsing function, so that argparse shows that function's own error message."""

    def convert(text: str) -> int:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hatch-weights",
        description="Ship ONNX models page-aligned, with an mmap loader.",
        epilog=_EXIT_CODES,
    )
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {version('hatch-weights')}"
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, epilog=_EXIT_CODES)
        sub.add_argument("--json", action="store_true", help="report as JSON")
        return sub

    def size(
        sub: argparse.ArgumentParser,
        flag: str,
        read: Callable[[str], int],
        default: str | None,
        summary: str,
    ) -> None:
        summary += f" (default: {default})" if default else ""
        sub.add_argument(
            flag, type=_argument_type(read), default=default, metavar="SIZE", help=summary
        )

    init = command("init", "write models.yaml and add the hook to pyproject.toml")
    init.add_argument(
        "--requirement",
        metavar="SPEC",
        help="how to require hatch-weights (default: the path or commit it was installed from)",
    )
    plan = command("plan", "show what a build would do, without building")
    wheels = command("wheels", "build and test only the model wheels")
    pin = command("pin", "write down the commits, hashes and model wheel versions of a release")
    pin.add_argument(
        "--upgrade", action="store_true", help="move hf:// sources to their newest commit"
    )
    pin.add_argument(
        "--check",
        action="store_true",
        help="change nothing, and exit with 1 if a pin is missing or out of date",
    )
    for sub in (init, plan, wheels, pin):
        summary = "the app's folder (default: the current one)"
        sub.add_argument(
            "project", nargs="?", type=Path, default=".", metavar="PROJECT", help=summary
        )

    inspect = command("inspect", "show where a model's bytes are, or list a wheel's models")
    inspect.add_argument(
        "model", type=Path, metavar="PATH", help="a model, a folder of models or a wheel"
    )

    check = command("check", "fail if a wheel or model breaks the release policy")
    check.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="WHEEL_OR_MODEL",
        help="a wheel, a model or a folder of models",
    )
    threshold = "models of this size or more need external data (default: the project's, or 100MB)"
    size(check, "--threshold", values.size, None, threshold)
    check.add_argument(
        "--run", action="store_true", help="also run each model through the wheel's loader"
    )
    check.add_argument(
        "--online",
        action="store_true",
        help="also check that each `download` address serves the model that the wheel expects",
    )

    repair = command("repair", "add the models and the loader to wheels from any build backend")
    repair.add_argument(
        "paths", nargs="+", type=Path, metavar="WHEEL", help="a wheel to make a repaired copy of"
    )
    size(repair, "--threshold", values.size, None, threshold)
    repair.add_argument(
        "--ignore-uses",
        action="store_true",
        help="convert a model although the package seems to depend on the original file",
    )
    for sub, folder, shown in (
        (repair, "wheelhouse", "wheelhouse"),
        (wheels, None, "the app's dist"),
    ):
        summary = f"the folder to write the wheels to (default: {shown})"
        sub.add_argument(
            "-w", "--wheel-dir", type=Path, default=folder, metavar="DIR", help=summary
        )

    measure = command("measure", "show the memory and speed of a model or a whole program")
    measure.usage = (
        "%(prog)s [-h] [--json] [--inputs NPZ] [--workers N] MODEL_OR_FOLDER\n"
        "       %(prog)s [-h] [--json] -- COMMAND [ARG ...]"
    )
    measure.add_argument(
        "model",
        nargs="?",
        type=Path,
        metavar="MODEL_OR_FOLDER",
        help="the model to measure; to measure a whole program, give `-- COMMAND` instead",
    )
    measure.add_argument(
        "--inputs",
        type=Path,
        metavar="NPZ",
        help="an .npz file with an array for each of the model's inputs (default: generated)",
    )
    summary = "also show the total memory of this many processes (default: 8)"
    measure.add_argument(
        "--workers", type=_argument_type(_positive_integer), metavar="N", help=summary
    )

    convert = command("convert", "convert one model to page-aligned external data")
    convert.add_argument(
        "source", type=Path, metavar="SOURCE", help="a model or a folder of models"
    )
    convert.add_argument(
        "destination", type=Path, metavar="DESTINATION", help="the new model or folder"
    )
    for sub in (convert, inspect):
        size(sub, "--min-tensor-size", values.size, "1KiB", "keep smaller tensors in the graph")
    size(
        convert, "--alignment", values.alignment, "4KiB", "start each tensor at a multiple of this"
    )
    size(
        convert,
        "--shard-size",
        values.positive_size,
        None,
        "split the data into files of at most this size",
    )
    return parser

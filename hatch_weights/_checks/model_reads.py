"""Find the places where a package's Python code needs a model to stay as and where it is."""

import ast
import itertools
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from .._convert.formats import has_onnx_name
from .python_code import GIVEN, Code, Trail

_TAKES_BYTES = ("InferenceSession", "load_from_string", "load_model_from_string")
_RESOURCE_READS = ("read_binary", "get_data", "resource_string")
# Functions that read all of the path or the open file that is their first argument.
_FILE_READS = ("file_digest", "copyfileobj", "fromfile", "mmap", "memmap")
# Functions that take the name of a package, and then a path inside it.
_RESOURCES = {*_RESOURCE_READS, "files", "path", "open_binary"}
_RESOURCES |= {"resource_filename", "resource_stream"}
_PATH_KEYWORDS = ("path_or_bytes", "f", "s", "src")
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%(\(\w+\))?[\d.]*[sdif]")
_MOST_PATHS = 200  # For one expression.
_GIVEN = str(GIVEN.value)  # In a path, a part that comes from outside the package.
_Kind = Literal["bytes", "hash", "copy", "onnx.load"]


class ModelRead(NamedTuple):
    """One place that reads a model in a way that needs it to be a single file."""

    module: str
    line: int
    kind: _Kind
    graph: str  # The model that it names, or else the first that it may mean.


def find_reads(
    sources: Mapping[str, bytes], graphs: Sequence[str], others: Sequence[str]
) -> list[ModelRead]:
    """Search modules for reads of `graphs`. All are given by member, as are the `others`."""
    search = _Search(sources, graphs, others)
    # Of several findings on one line, the last is kept.
    found = itertools.chain(search.plain_reads(), search.byte_loads(), search.path_calls())
    return sorted({(read.module, read.line): read for read in found}.values())


def find_paths(
    sources: Mapping[str, bytes], files: Sequence[str], others: Sequence[str]
) -> list[tuple[str, str]]:
    """Each module that puts together the path of one of `files`, with that file."""
    return sorted(set(_Search(sources, files, others).paths_to_files()))


class _Search:
    """Each kind of read, with the evidence that it needs before it counts."""

    def __init__(
        self, sources: Mapping[str, bytes], graphs: Sequence[str], others: Sequence[str]
    ) -> None:
        self._code, self._graphs, self._others = Code(sources), graphs, others
        names = [posixpath.basename(graph).encode() for graph in graphs]
        self._names_a_model = any(name in text for name in names for text in sources.values())

    def plain_reads(self) -> Iterator[ModelRead]:
        """Reads of a whole file that is surely a model, whatever then happens to the bytes."""
        code = self._code
        calls = code.calls_of("read", clues=("rb'", 'rb"', "open_binary", "resource_stream"))
        calls += code.calls_of("readinto", clues=("hashlib",))
        for name in ("read_bytes", *_RESOURCE_READS, *_FILE_READS):
            calls += code.calls_of(name)
        for call in calls:
            if graph := self._surely_meant(self._files_read(call, ())):
                yield self._finding(call, "hash" if self._can_hash(call) else "bytes", graph)

    def byte_loads(self) -> Iterator[ModelRead]:
        """Bytes that are loaded as a model, from a file that may be one of the graphs."""
        for call in (call for name in _TAKES_BYTES for call in self._code.calls_of(name)):
            origins = [each for data in _first_argument(call) for each in self._code.origins(data)]
            for read, trail in origins:
                paths = self._files_read(read, trail)
                if graph := self._surely_meant(paths):
                    yield self._finding(read, "bytes", graph)
                elif graph := self._possibly_meant(paths, unless=(_GIVEN,)):
                    yield self._finding(call, "bytes", graph)

    def path_calls(self) -> Iterator[ModelRead]:
        """Calls that take a model's path, and leave its data file behind or refuse it."""
        code = self._code
        for name in ("copy", "copy2", "copyfile"):
            for call in code.calls_of(name, clues=("shutil",)):
                is_shutil = code.imported_name(call.func) == f"shutil.{name}"
                if is_shutil and (graph := self._surely_meant(self._paths(_first_argument(call)))):
                    yield self._finding(call, "copy", graph)
        for name in ("load", "load_model"):
            for call in code.calls_of(name, clues=("onnx",)):
                if code.imported_name(call.func) != f"onnx.{name}" or not _loads_data(call):
                    continue
                # Tools that export or quantize load models from all kinds of unknown folders.
                paths = self._paths(_first_argument(call))
                if graph := self._possibly_meant(paths, unless=(_GIVEN, "*")):
                    yield self._finding(call, "onnx.load", graph)

    def paths_to_files(self) -> Iterator[tuple[str, str]]:
        """Paths in a known folder that name one of the files, or that only those files fit."""
        endings = {posixpath.splitext(f)[1] or posixpath.basename(f) for f in self._graphs}
        for node in self._code.expressions_around(tuple(endings)):
            for path in map(posixpath.normpath, self._built(node, ())):
                folder, name = posixpath.split(path.replace(_GIVEN, "*"))
                files, others = (
                    [m for m in members if posixpath.dirname(m) == folder and _fits(m, name)]
                    for members in (self._graphs, self._others)
                )
                if files and not others and name != "*":
                    yield self._code.scope_of[node].member, files[0]

    def _can_hash(self, node: ast.expr) -> bool:
        return any(n.startswith("hashlib") for n in self._code.scope_of[node].imports.values())

    def _finding(self, call: ast.expr, kind: _Kind, graph: str) -> ModelRead:
        return ModelRead(self._code.scope_of[call].member, call.lineno, kind, graph)

    def _surely_meant(self, paths: Iterable[str]) -> str | None:
        """The graph that a path names in full, or as any .onnx file of a known folder."""
        for path in paths:
            folder, name = posixpath.split(path.replace(_GIVEN, "*"))
            is_known = "*" not in name or (has_onnx_name(name) and folder and "*" not in folder)
            if is_known and (graph := self._graph_at(path)):
                return graph
        return None

    def _possibly_meant(self, paths: list[str], *, unless: tuple[str, ...]) -> str | None:
        """The graph that a path can stand for.

        A path that starts with one of `unless` is taken for the user's own model. But if the code
        never names the package's model, that comes from a configuration file and may be any path.
        """
        own = (path for path in paths if not (path.startswith(unless) and self._names_a_model))
        return self._surely_meant(paths) or next(filter(None, map(self._graph_at, own)), None)

    def _graph_at(self, path: str) -> str | None:
        glob = posixpath.normpath(path.replace(_GIVEN, "*"))

        def first(members: Iterable[str], ending: str) -> str | None:
            return next((each for each in members if _fits(each, ending)), None)

        # The folder may have been worked out wrongly, so it clears a read only if it holds
        # another file that fits.
        by_name = first(self._graphs, posixpath.basename(glob))
        if by_name is None:
            return None
        return first(self._graphs, glob) or (None if first(self._others, glob) else by_name)

    def _files_read(self, node: ast.expr, trail: Trail) -> list[str]:
        """The paths that a call reads whole. There are none if it is any other expression."""
        match node:
            case ast.Call(
                func=ast.Attribute(attr="read" | "read_bytes" | "readinto", value=file), args=size
            ):
                # A read with a size may want only the first bytes, unless it feeds a hash.
                is_whole = not size or ast.unparse(size[0]) == "-1" or self._can_hash(node)
                return self._paths([file], trail) if is_whole else []
            case ast.Call(func=function) if self._code.name_of(function) in _FILE_READS:
                return self._paths(_first_argument(node), trail)
            case ast.Call(func=function) if self._code.name_of(function) in _RESOURCE_READS:
                return self._built(node, (*trail, node))
        return []

    def _paths(self, nodes: Iterable[ast.expr], trail: Trail = ()) -> list[str]:
        """The paths in the wheel that expressions can stand for, with `*` for unknown parts."""
        origins = [origin for node in nodes for origin in self._code.origins(node, trail)]
        paths = (path for origin in origins for path in self._built(*origin))
        return list(dict.fromkeys(paths))[:_MOST_PATHS]

    def _built(self, node: ast.expr, trail: Trail) -> list[str]:
        """The paths that an expression puts together."""

        def of(part: ast.expr) -> list[str]:
            return self._paths([part], trail)

        match node:
            case ast.Constant(value=value):
                return [] if value is None else [str(value).replace("\\", "/")]
            case ast.Name(id="__file__"):
                return [self._code.scope_of[node].member]
            case ast.Name(id="__package__"):
                return _folders([self._code.scope_of[node].member])
            case ast.JoinedStr(values=parts):
                return _joined("", map(of, parts))
            case ast.FormattedValue(value=value, format_spec=None):
                return of(value)
            case ast.BinOp(left=left, op=ast.Add() | ast.Div() as operator, right=right):
                return _joined("/" if isinstance(operator, ast.Div) else "", [of(left), of(right)])
            case (
                ast.BinOp(left=template, op=ast.Mod())
                | ast.Call(func=ast.Attribute(attr="format", value=template))
            ):
                return [_PLACEHOLDER.sub("*", text) for text in of(template)]
            case (
                ast.Attribute(attr="parent", value=path)
                | ast.Call(func=ast.Name(id="dirname") | ast.Attribute(attr="dirname"), args=[path])
            ):
                return _folders(of(path))
            case ast.Call(func=ast.Attribute(attr="with_name", value=path), args=[name]):
                return _joined("/", [_folders(of(path)), of(name)])
            case ast.Call(func=ast.Attribute(attr="with_suffix", value=path), args=[suffix]):
                return _joined("", [[posixpath.splitext(each)[0] for each in of(path)], of(suffix)])
            case ast.Call(func=function, args=[first, *rest]):
                called = self._code.name_of(function)
                if called in ("Path", "join") or self._code.imported_name(function) == "glob.glob":
                    return _joined("/", map(of, [first, *rest]))
                if called in ("joinpath", "glob") and isinstance(function, ast.Attribute):
                    return _joined("/", map(of, [function.value, first, *rest]))
                if called in _RESOURCES:
                    folders = [package.replace(".", "/") for package in of(first)]
                    return _joined("/", [folders, *map(of, rest)])
        return ["*"]


def _fits(member: str, ending: str) -> bool:
    """Whether a member's path has this ending, in which `*` stands for anything."""
    return fnmatchcase(f"/{member}", f"*/{ending}".replace("[", "[[]"))


def _joined(separator: str, parts: Iterable[list[str]]) -> list[str]:
    return list(map(separator.join, itertools.islice(itertools.product(*parts), _MOST_PATHS)))


def _folders(paths: Iterable[str]) -> list[str]:
    return [posixpath.dirname(path) or "*" for path in paths]


def _first_argument(call: ast.Call) -> list[ast.expr]:
    return [*call.args[:1], *(each.value for each in call.keywords if each.arg in _PATH_KEYWORDS)]


def _loads_data(call: ast.Call) -> bool:
    """Whether a call of `onnx.load` leaves `load_external_data` on."""
    given = [*call.args[2:3], *(k.value for k in call.keywords if k.arg == "load_external_data")]
    return not any(isinstance(each, ast.Constant) and not each.value for each in given)

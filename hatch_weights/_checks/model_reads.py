"""Find the places where a package's Python code reads a model as bytes or with `onnx.load`."""

from __future__ import annotations

import ast
import posixpath
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import islice
from typing import Literal, NamedTuple

from .._convert.formats import has_onnx_name

_TAKES_BYTES = {"InferenceSession", "load_from_string", "load_model_from_string"}
_GIVES_BYTES = {"read_bytes", "read", "read_binary", "get_data", "resource_string", "fromfile"}
_WRAPS_BYTES = {"bytes", "bytearray", "memoryview", "BytesIO"}
_LOADS = {"onnx.load", "onnx.load_model"}
_PATH_KEYWORDS = {"path_or_bytes", "f", "s"}
# An expression with one of these names starts from the package's own folder.
_ANCHORS = {"__file__", "__package__", "__path__", "files", "resources", "pkgutil", "pkg_resources"}
_WORTH_PARSING = re.compile(rb"(?i)onnx|InferenceSession|read_b|get_data|resource_string|.rb.\)")
# How far names are followed from one expression, so that generated code cannot slow a build.
_MOST_STEPS, _MOST_BRANCHES = 300, 30
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%(\(\w+\))?[\d.]*[sdif]")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class ModelRead(NamedTuple):
    """One place that reads a model in a way that needs it to be a single file."""

    module: str
    line: int
    kind: Literal["bytes", "onnx.load"]
    file_name: str  # The model that it names, or else the first one.


def find_reads(sources: Mapping[str, bytes], file_names: Sequence[str]) -> Iterator[ModelRead]:
    """Search modules, given by member, for reads of the model files with these names."""
    package = _Package(sources, file_names)
    for module in package.modules:
        found = filter(None, (package.read_by(module, call) for call in module.calls))
        yield from sorted({read.line: read for read in found}.values())


class _Module:
    """The calls of one module, and the expressions that each of its names can stand for."""

    def __init__(self, member: str, tree: ast.Module) -> None:
        self.member = member
        self.calls: list[ast.Call] = []
        self.strings: list[str] = []
        self.imports: dict[str, str] = {}
        self.functions: dict[ast.AST, _Function | None] = {}  # The one around each node.
        self.top_names: dict[ast.AST, str] = {}  # Of the top-level definition around each node.
        # What is assigned to each name, by function. Globals, attributes and the values that
        # functions return are under None.
        self.values: dict[tuple[_Function | None, str], list[ast.expr]] = defaultdict(list)
        for top in tree.body:
            pending: list[tuple[ast.AST, _Function | None]] = [(top, None)]
            while pending:
                node, function = pending.pop()
                self.functions[node], self.top_names[node] = function, getattr(top, "name", "")
                self._note(node, function)
                is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
                inner = node if isinstance(node, _Function) else function
                pending += [(c, inner) for c in ast.iter_child_nodes(node) if not is_docstring]

    def _note(self, node: ast.AST, function: _Function | None) -> None:
        match node:
            case ast.Call():
                self.calls.append(node)
            case ast.Constant(value=str(text)):
                self.strings.append(text)
            case ast.Import(names=names):
                self.imports.update((each.asname or each.name, each.name) for each in names)
            case ast.ImportFrom(module=module, names=names):
                self.imports.update((n.asname or n.name, f"{module}.{n.name}") for n in names)
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._bind(target, value, function)
            case (
                ast.AnnAssign(target=target, value=ast.expr() as value)
                | ast.NamedExpr(target=target, value=value)
                | ast.For(target=target, iter=value)
                | ast.comprehension(target=target, iter=value)
                | ast.withitem(optional_vars=ast.expr() as target, context_expr=value)
            ):
                self._bind(target, value, function)
            case ast.Return(value=ast.expr() as value) if function:
                self.values[None, function.name].append(value)
            case ast.arguments(posonlyargs=first, args=rest, defaults=defaults):
                for argument, value in zip([*first, *rest][::-1], defaults[::-1], strict=False):
                    self.values[function, argument.arg].append(value)

    def _bind(self, target: ast.expr, value: ast.expr, function: _Function | None) -> None:
        if name := _last_name(target):
            self.values[function if isinstance(target, ast.Name) else None, name].append(value)

    def imported_name(self, node: ast.expr) -> str:
        """The dotted name of a function as its library calls it, whatever it was imported as."""
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            return f"{self.imports.get(node.value.id)}.{node.attr}"
        return self.imports.get(_last_name(node), "") if isinstance(node, ast.Name) else ""

    def is_shared_as(self, name: str, value: ast.AST) -> bool:
        """Whether other modules can get a value by name, as a constant or a function's result."""
        function = self.functions[value]
        return function is None or function.name == name

    def is_from_outside(self, node: ast.AST) -> bool:
        """Whether a node is a function's parameter or the command line."""
        if isinstance(node, ast.Attribute):
            return node.attr in ("parse_args", "argv")
        if not (isinstance(node, ast.Name) and (function := self.functions[node])):
            return False
        names = {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)}
        return node.id in names - {"self", "cls"}


_Place = tuple[_Module, ast.AST]


class _Package:
    """The modules that may read a model, with the global names that they define."""

    def __init__(self, sources: Mapping[str, bytes], file_names: Sequence[str]) -> None:
        self._file_names = file_names
        # A name counts where it ends a path. model.onnx.json is another file than model.onnx.
        names = "|".join(map(re.escape, file_names))
        self._mention = re.compile(rf"(?:^|[/\\])({names})$")
        self._sources = sources
        self.modules = [
            _Module(member, tree)
            for member, text in sources.items()
            if _WORTH_PARSING.search(text) or re.search(names.encode(), text)
            if (tree := _parse(text))
        ]
        self._globals: dict[str, list[_Place]] = defaultdict(list)
        for module in self.modules:
            for (function, name), values in module.values.items():
                self._globals[name] += [(module, value) for value in values if function is None]

    def read_by(self, module: _Module, call: ast.Call) -> ModelRead | None:
        """What a call does to one of the models, if it is likely to read one."""
        keywords = {each.arg: each.value for each in call.keywords}
        given = [*call.args[:1], *(keywords[key] for key in keywords.keys() & _PATH_KEYWORDS)]
        imported, file_name = module.imported_name(call.func), None
        if imported in _LOADS and given:
            wanted = [keywords.get("load_external_data"), *call.args[2:3]]
            if any(isinstance(each, ast.Constant) and not each.value for each in wanted):
                return None
            file_name = self._model_behind(module, given[0])
            return (
                ModelRead(module.member, call.lineno, "onnx.load", file_name) if file_name else None
            )
        if given and {_last_name(call.func), imported.rpartition(".")[2]} & _TAKES_BYTES:
            values = self._follow(module, given[0], _same_value)
            if reads := [(owner, node) for owner, node in values if _gives_bytes(node)]:
                # A read that names its model is reported where it stands.
                is_reported = any(self._named(*read) for read in reads)
                file_name = None if is_reported else self._model_behind(module, given[0])
        elif _gives_bytes(call):
            file_name = self._named(module, call)
        return ModelRead(module.member, call.lineno, "bytes", file_name) if file_name else None

    def _model_behind(self, module: _Module, path: ast.expr) -> str | None:
        """The converted model that a path expression may stand for, or None if it cannot."""
        if named := self._named(module, path):
            return named
        places = list(self._follow(module, path, ast.iter_child_nodes))
        patterns = list(_model_name_patterns(places)) or ["*"]
        matches = (n for n in self._file_names if any(fnmatchcase(n, p) for p in patterns))
        is_anchored = any(_last_name(node) in _ANCHORS for _, node in places)
        is_given = any(owner.is_from_outside(node) for owner, node in places)
        if is_given and not is_anchored and not self._may_be_given_a_model(module, path):
            return None
        return next(matches, None)

    def _named(self, module: _Module, node: ast.AST) -> str | None:
        strings = _strings(list(self._follow(module, node, ast.iter_child_nodes)))
        return next((match[1] for text in strings if (match := self._mention.search(text))), None)

    def _may_be_given_a_model(self, module: _Module, node: ast.AST) -> bool:
        """Whether a module that names a model may call the function or class around `node`."""
        users = self._users_of_a_path
        if not users:
            return True  # The path is put together, or comes from a configuration file.
        return module.member in users or any(module.top_names[node] in w for w in users.values())

    @cached_property
    def _users_of_a_path(self) -> dict[str, set[str]]:
        """The words of each module that names a model, or uses a constant that names one."""
        naming = [m for m in self.modules if any(map(self._mention.search, m.strings))]
        constants = {
            name
            for each in naming
            for (function, name), values in each.values.items()
            for value in values
            if function is None and each.is_shared_as(name, value) and self._named(each, value)
        }
        members, users = {each.member for each in naming}, {}
        for member, text in self._sources.items():
            words = set(re.findall(r"\w+", text.decode(errors="replace")))
            if member in members or words & constants:
                users[member] = words
        return users

    def _follow(
        self, module: _Module, start: ast.AST, parts_of: Callable[[ast.AST], Iterator[ast.AST]]
    ) -> Iterator[_Place]:
        """Yield an expression, its parts, and the expressions that its names stand for."""
        places: list[_Place] = [(module, start)]
        seen = {start}
        for owner, node in places:
            yield owner, node
            parts = [(owner, part) for part in islice(parts_of(node), _MOST_BRANCHES)]
            for place in [*parts, *islice(self._values(owner, node), _MOST_BRANCHES)]:
                if place[1] not in seen and len(seen) < _MOST_STEPS:
                    seen.add(place[1])
                    places.append(place)

    def _values(self, module: _Module, node: ast.AST) -> Iterable[_Place]:
        name = _last_name(node)
        if isinstance(node, ast.Name):
            local = module.values.get((module.functions[node], name))
            if local or module.is_from_outside(node):
                return ((module, value) for value in local or ())
        if own := module.values.get((None, name)):
            return ((module, value) for value in own)
        if isinstance(node, ast.Attribute) and _last_name(node.value) in module.imports:
            return self._globals.get(name, [])
        is_imported = isinstance(node, ast.Name) and name in module.imports
        return self._globals.get(module.imports[name].rpartition(".")[2], []) if is_imported else []


def _parse(text: bytes) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Such as those about the package's escape sequences.
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None  # It may be a template, or be written for a later Python.


def _last_name(node: ast.AST) -> str:
    if isinstance(node, ast.Name):
        return node.id
    return node.attr if isinstance(node, ast.Attribute) else ""


def _gives_bytes(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and _last_name(node.func) in _GIVES_BYTES


def _same_value(node: ast.AST) -> Iterator[ast.AST]:
    """The parts of an expression whose value it may pass on as it is."""
    match node:
        case ast.IfExp(body=first, orelse=second):
            yield from (first, second)
        case ast.BoolOp(values=values):
            yield from values
        case ast.Call(func=function, args=arguments) if _last_name(function) in _WRAPS_BYTES:
            yield from arguments
        case ast.Call(func=ast.Attribute(attr="getvalue" | "tobytes", value=buffer)):
            yield buffer
        case ast.Call(func=function) if not _gives_bytes(node):
            yield function


def _model_name_patterns(places: Sequence[_Place]) -> Iterator[str]:
    """A glob for each .onnx file name in an expression, with `*` for what only a run can tell."""
    texts: dict[ast.AST, str] = {}
    for _, node in places:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            texts[node] = _PLACEHOLDER.sub("*", node.value)
    for _, node in places:
        if isinstance(node, ast.JoinedStr):
            texts[node] = "".join(texts.pop(part, "*") for part in node.values)
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add) and node.right in texts:
            texts[node.right] = f"*{texts[node.right]}"
    for text in filter(has_onnx_name, texts.values()):
        name = posixpath.basename(text.replace("\\", "/"))
        yield name if re.match(r"\w", name) else f"*{name}"  # It is a suffix, such as ".onnx".


def _strings(places: Sequence[_Place]) -> Iterator[str]:
    for _, node in places:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value

"""Follow the names in a package's Python code to what they stand for, without running it."""

from __future__ import annotations

import ast
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from .._archive.reading import installed_path

# Stands for a value that comes from the command line, or from a caller outside the package.
GIVEN = ast.Constant("\0")
Trail = tuple[ast.AST, ...]  # The expressions that were followed on the way to another.

# Calls whose result names the same file, or holds the same bytes, as their object or argument.
_SAME_AS_OBJECT = {"resolve", "absolute", "as_posix", "open", "fileno", "getvalue", "tobytes"}
_SAME_AS_ARGUMENT = {"str", "fspath", "abspath", "realpath", "as_file", "enter_context", "open"}
_SAME_AS_ARGUMENT |= {"bytes", "bytearray", "memoryview", "BytesIO", "sorted", "list", "next"}
# These belong to a path, a string or a file, even if a class of the package has the same name.
_LIBRARY_ATTRIBUTES = {"parent", "joinpath", "with_name", "with_suffix", "glob", "format"}
_LIBRARY_ATTRIBUTES |= {"read", "read_bytes"}
# Limits on one question, so that generated code cannot slow a build.
_MOST_STEPS, _LONGEST_TRAIL = 2000, 40
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass
class Scope:
    """A module, a class or a function, with the expressions that are assigned to its names.

    The name of a function stands for what it returns, and `self.x` is a name of the class.
    """

    member: str
    node: ast.AST
    imports: dict[str, str]  # The dotted name behind each imported one, for the whole module.
    outer: tuple[Scope, ...] = ()  # The scopes around this one, the nearest first.
    values: dict[str, list[ast.expr]] = field(default_factory=lambda: defaultdict(list))

    @property
    def owner(self) -> Scope | None:
        """The class that `self` belongs to here."""
        return next((each for each in self.outer if isinstance(each.node, ast.ClassDef)), None)


class Code:
    """The modules of a wheel. Each is parsed only once a word in it is of interest."""

    def __init__(self, sources: Mapping[str, bytes]) -> None:
        self.scope_of: dict[ast.AST, Scope] = {}
        self._unparsed = dict(sources)
        self._own = {"", *((installed_path(member) or "").split("/")[0] for member in sources)}
        self._searched: set[str] = set()
        self._calls: dict[str, list[ast.Call]] = defaultdict(list)
        self._shared: dict[str, list[ast.expr]] = defaultdict(list)  # Globals and attributes.
        self._steps = 0

    def calls_of(self, name: str, clues: Iterable[str] = ()) -> list[ast.Call]:
        """The calls of every function or method of this name, whatever it was imported as.

        For a common name, `clues` are rarer words, of which a module has one if it matters.
        """
        for word in clues or [name]:
            self._parse_modules_with(word)
        return list(self._calls[name])

    def expressions_around(self, endings: tuple[str, ...]) -> Iterator[ast.expr]:
        """The calls, operations and f-strings that contain a string with one of these endings."""
        for ending in endings:
            self._parse_modules_with(ending)
        around: set[ast.AST] = set()
        for node in reversed(list(self.scope_of)):  # Each node comes after those inside it.
            text = node.value if isinstance(node, ast.Constant) else None
            is_match = isinstance(text, str) and text.endswith(endings)
            if is_match or not around.isdisjoint(ast.iter_child_nodes(node)):
                around.add(node)
                if isinstance(node, ast.Call | ast.BinOp | ast.JoinedStr):
                    yield node

    def imported_name(self, node: ast.expr) -> str:
        """The dotted name of something that is imported, such as `os.path.join`, or else ''."""
        if isinstance(node, ast.Attribute):
            return f"{base}.{node.attr}" if (base := self.imported_name(node.value)) else ""
        return self.scope_of[node].imports.get(node.id, "") if isinstance(node, ast.Name) else ""

    def name_of(self, node: ast.expr) -> str:
        """The last part of a dotted name, as it is spelled where it is defined."""
        if isinstance(node, ast.Name):
            return (self.imported_name(node) or node.id).rpartition(".")[2]
        return node.attr if isinstance(node, ast.Attribute) else ""

    def origins(self, node: ast.expr, trail: Trail = ()) -> Iterator[tuple[ast.expr, Trail]]:
        """The expressions that may have made this one's value, each with the way to it."""
        self._steps = self._steps + 1 if trail else 0
        if node in trail or len(trail) > _LONGEST_TRAIL or self._steps > _MOST_STEPS:
            return
        trail = (*trail, node)
        if earlier := self._passed_on(node, trail):
            for each in earlier:
                yield from self.origins(each, trail)
        else:
            yield node, trail

    def _passed_on(self, node: ast.expr, trail: Trail) -> list[ast.expr]:
        """The expressions whose value this one may pass on unchanged."""
        match node:
            case ast.Name():
                return self._variable(node, trail)
            case ast.Attribute():
                return self._attribute(node, trail)
            case ast.IfExp(body=first, orelse=second):
                return [first, second]
            case ast.BoolOp(values=items) | ast.List(elts=items) | ast.Tuple(elts=items):
                return items  # A loop variable is bound to the whole list.
            case ast.Subscript(value=table, slice=key):
                found = (origin for origin, _ in self.origins(table, trail))
                return [value for origin in found for value in _looked_up(origin, key)]
            case ast.Call(func=ast.Attribute(attr=name, value=subject)) if (
                name in _SAME_AS_OBJECT and not self._is_foreign(subject)
            ):
                return [subject]
            case ast.Call(func=function, args=arguments):
                if self.name_of(function) in _SAME_AS_ARGUMENT:
                    return arguments[:1]
                return self._passed_on(function, trail)
        return []

    def _variable(self, node: ast.Name, trail: Trail) -> list[ast.expr]:
        innermost = self.scope_of[node]
        for scope in (innermost, *innermost.outer):
            if scope is not innermost and isinstance(scope.node, ast.ClassDef):
                continue  # A method does not see the names of its class.
            if found := [*scope.values.get(node.id, ()), *self._arguments(scope, node.id, trail)]:
                return found
        return self._shared_as(node) if self.imported_name(node) else []

    def _attribute(self, node: ast.Attribute, trail: Trail) -> list[ast.expr]:
        owner = self.scope_of[node].owner
        if owner and _is_self(node.value) and node.attr in owner.values:
            return owner.values[node.attr]
        if node.attr in _LIBRARY_ATTRIBUTES:
            return []
        subjects = {origin for origin, _ in self.origins(node.value, trail)}
        if node.attr in ("argv", "parse_args", "parse_known_args") or subjects == {GIVEN}:
            return [GIVEN]
        return self._shared_as(node)

    def _shared_as(self, node: ast.expr) -> list[ast.expr]:
        """The values of this name in any module or class of the package."""
        if self._is_foreign(node):
            return []
        self._parse_modules_with(self.name_of(node))
        return list(self._shared[self.name_of(node)])

    def _arguments(self, scope: Scope, name: str, trail: Trail) -> list[ast.expr]:
        """What the package's calls pass for a parameter, if `name` is one."""
        function = scope.node
        if not isinstance(function, _Function) or name in ("self", "cls"):
            return []
        signature = function.args
        ordered = [each.arg for each in (*signature.posonlyargs, *signature.args)]
        by_keyword = [each.arg for each in signature.kwonlyargs]
        if name not in (*ordered, *by_keyword):
            return []
        defaults: dict[str, ast.expr | None] = {
            **dict(zip(reversed(ordered), reversed(signature.defaults), strict=False)),
            **dict(zip(by_keyword, signature.kw_defaults, strict=True)),
        }
        ordered = [each for each in ordered if each not in ("self", "cls")]
        called = scope.outer[0].node if function.name == "__init__" else function
        calls = self.calls_of(getattr(called, "name", function.name))
        calls = [call for call in calls if not self._is_foreign(call.func)]
        # On the way back from a function's result, only the call that asked for it counts.
        calls = [call for call in calls if call in trail] or calls
        found = [] if calls else [GIVEN, defaults.get(name)]
        for call in calls:
            keywords = {each.arg: each.value for each in call.keywords if each.arg}
            passed = {**defaults, **dict(zip(ordered, call.args, strict=False)), **keywords}
            found.append(passed.get(name))
        return list(filter(None, found))

    def _is_foreign(self, node: ast.expr) -> bool:
        """Whether a name is imported from outside the wheel."""
        return self.imported_name(node).partition(".")[0] not in self._own

    def _parse_modules_with(self, word: str) -> None:
        if word in self._searched:
            return
        self._searched.add(word)
        for member in [m for m, text in self._unparsed.items() if word.encode() in text]:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # Such as those about escape sequences.
                    tree = ast.parse(self._unparsed.pop(member))
            except (SyntaxError, ValueError, RecursionError, MemoryError):
                continue  # It may be a template, or be written for a later Python.
            self._index(member, tree)

    def _index(self, member: str, tree: ast.Module) -> None:
        nodes: list[tuple[ast.AST, Scope]] = [(tree, Scope(member, tree, {}))]
        for node, scope in nodes:  # It grows, since recursion would fail on deep expressions.
            self.scope_of[node] = scope
            self._note(node, scope)
            if isinstance(node, _Function | ast.ClassDef):
                scope = Scope(member, node, scope.imports, (scope, *scope.outer))
            nodes += [(child, scope) for child in ast.iter_child_nodes(node)]
        for node, _ in nodes:
            if isinstance(node, ast.Call):
                self._calls[self.name_of(node.func)].append(node)

    def _note(self, node: ast.AST, scope: Scope) -> None:
        match node:
            case ast.Import(names=names):
                for each in names:
                    top = each.name.partition(".")[0]
                    scope.imports[each.asname or top] = each.name if each.asname else top
            case ast.ImportFrom(module=module, names=names, level=level):
                source = "." * level + (module or "")
                scope.imports.update((n.asname or n.name, f"{source}.{n.name}") for n in names)
            case (
                ast.Assign(
                    targets=[ast.Tuple(elts=[target, _])],
                    value=ast.Call(func=ast.Attribute(attr="parse_known_args")) as value,
                )
                | ast.Assign(targets=[target, *_], value=value)
                | ast.AnnAssign(target=target, value=ast.expr() as value)
                | ast.NamedExpr(target=target, value=value)
                | ast.For(target=target, iter=value)
                | ast.comprehension(target=target, iter=value)
                | ast.withitem(optional_vars=ast.expr() as target, context_expr=value)
            ):
                if isinstance(target, ast.Name):
                    self._bind(scope, target.id, value)
                elif isinstance(target, ast.Attribute) and _is_self(target.value) and scope.owner:
                    self._bind(scope.owner, target.attr, value)
            case ast.Return(value=ast.expr() as value) if isinstance(scope.node, _Function):
                self._bind(scope.outer[0], scope.node.name, value)

    def _bind(self, scope: Scope, name: str, value: ast.expr) -> None:
        scope.values[name].append(value)
        if not isinstance(scope.node, _Function):
            self._shared[name].append(value)


def _is_self(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def _looked_up(table: ast.expr, key: ast.expr) -> list[ast.expr]:
    """The values of a dictionary that a key may select."""
    if not isinstance(table, ast.Dict):
        return [GIVEN] if table is GIVEN else []
    pairs = zip(table.keys, table.values, strict=True)
    if isinstance(key, ast.Constant):
        return [value for each, value in pairs if getattr(each, "value", None) == key.value]
    return table.values

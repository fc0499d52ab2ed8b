"""Which part of the code may import which."""

import ast
import sys
from importlib.util import resolve_name

from tests.support.apps import REPOSITORY, python

LOADER = "hatch_weights.runtime"


def imports():
    """Each module with each name that it imports, at its top or in a function."""
    for path in (REPOSITORY / "hatch_weights").rglob("*.py"):
        parts = path.relative_to(REPOSITORY).with_suffix("").parts
        for statement in ast.walk(ast.parse(path.read_bytes())):
            prefix = ""
            if isinstance(statement, ast.ImportFrom):
                relative = "." * statement.level + (statement.module or "")
                prefix = resolve_name(relative, ".".join(parts[:-1])) + "."
            if isinstance(statement, ast.Import | ast.ImportFrom):
                yield from ((".".join(parts), prefix + each.name) for each in statement.names)


def test_the_build_imports_only_the_loaders_shared_layer():
    used = {
        name
        for module, name in imports()
        # The package's own `__init__` offers `share`, `open_model` and `status` to scripts.
        if name.startswith(LOADER) and not module.startswith((LOADER, "hatch_weights.__init__"))
    }
    assert used
    assert {name for name in used if not name.startswith(f"{LOADER}._shared")} == set()


def test_the_loader_imports_nothing_that_an_app_lacks():
    for module, name in imports():
        if module.startswith(LOADER) and name.split(".")[0] not in sys.stdlib_module_names:
            if module.startswith(f"{LOADER}._shared"):
                assert name.startswith(f"{LOADER}._shared"), (module, name)
            elif name.split(".")[0] not in ("numpy", "onnxruntime", "ml_dtypes"):
                assert name.startswith(LOADER), (module, name)


def test_only_the_adapter_imports_hatchling():
    users = {module.split(".")[1] for module, name in imports() if name.startswith("hatchling")}
    assert users == {"hooks", "_hatch"}
    code = "import sys, hatch_weights._release.repair; print('hatchling' in sys.modules)"
    assert python(code).stdout == "False\n"


def test_a_build_loads_no_other_layer(app):
    code = """
        import sys, hatchling.build as backend
        backend.build_sdist("dist"), backend.build_wheel("dist")
        print({name.split(".")[2] for name in sys.modules if ".runtime." in name})
    """
    assert python(code, cwd=app.root).stdout == "{'_shared'}\n"

"""If Hatchling changes what the hook relies on, the build fails loudly or still comes out right."""

import tarfile

import pytest

from tests.support import models
from tests.support.apps import members, python

DRIFTS = {
    "replace_file is gone": """
        rewrite("replace_file(", "__import__('shutil').move(")
        del wheel.replace_file, sdist.replace_file
    """,
    "replace_file is never called": """
        rewrite("replace_file(", "__import__('shutil').move(")
    """,
    "files are listed another way": """
        interface.BuilderInterface.files = interface.BuilderInterface.recurse_included_files
        rewrite("self.recurse_included_files(", "self.files(")
    """,
    "set_build_data is never called": """
        source = inspect.getsource(interface.BuilderInterface).replace("class Builder", "class New")
        source = source.replace("self.config.set_build_data(build_data)", "memoryview(b'')")
        exec("from __future__ import annotations\\n" + source, vars(interface))
        interface.BuilderInterface.build = interface.NewInterface.build
    """,
}


def build(app, drift, target, **more):
    code = f"""
        import inspect, hatchling.build as backend
        from hatchling.builders import sdist, wheel
        from hatchling.builders.plugin import interface
        def rewrite(old, new):
            for module in (wheel, sdist):
                assert old in inspect.getsource(module)
                exec(inspect.getsource(module).replace(old, new), vars(module))
        {DRIFTS[drift]}
        backend.build_{target}("dist")
    """
    return python(code, cwd=app.root, **more)


@pytest.mark.parametrize("drift", DRIFTS)
def test_the_artifacts_are_still_right(drift, app):
    (app.root / "models/big.onnx").rename(app.root / "my_app/big.onnx")
    app.edit("models.yaml", "models/big.onnx", "my_app/big.onnx")
    wanted = members(app.wheel())
    app.artifact("*.whl").unlink()
    build(app, drift, "wheel")
    assert members(app.artifact("*")) == wanted
    build(app, drift, "sdist")
    with tarfile.open(app.artifact("*.tar.gz")) as sdist:
        assert sdist.getnames().count("my_app-1.0/my_app/big.onnx") == 1


@pytest.mark.parametrize("drift", DRIFTS)
def test_the_policy_still_holds(drift, app):
    models.save(models.mlp(200, 200), app.root / "my_app/stray.onnx")
    assert "without being listed" in build(app, drift, "wheel", ok=False).output
    assert list(app.root.glob("dist/*")) == []

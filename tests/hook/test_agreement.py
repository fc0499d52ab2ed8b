"""`plan`, the build and `check` reach one verdict on any project."""

import random
import zipfile

import pytest

from hatch_weights._checks import rules
from tests.support import models
from tests.support.apps import App


def generate(root, seed):
    chance = random.Random(seed)
    app = App.bare(root)

    def place(path):
        proto = models.mlp(
            *chance.choice([(20, 20), (20, 20), (200, 200)]), seed=chance.randrange(3)
        )
        if chance.random() < 0.4:
            return models.save_external(proto, root / path, f"{path.split('/')[-1]}.bin")
        return models.save(proto, root / path)

    lines = ["policy:", "  threshold: 100kB"]
    lines += [f"  min-tensor-size: {chance.choice(['1KiB', '1KiB', 0, '1MB'])}", "models:"]
    for name in "ab"[: chance.randint(1, 2)]:
        kind = chance.choice(["file", "folder", "kept", "wheel"])
        source = {"folder": f"models/{name}", "kept": f"my_app/{name}.onnx"}.get(
            kind, f"{name}.onnx"
        )
        for path in [f"{source}/x.onnx", f"{source}/sub/y.onnx"] if kind == "folder" else [source]:
            place(path)
        keys = [
            f"source: {source}",
            f"externalize: {chance.choice(['auto', 'auto', 'always', 'never'])}",
        ]
        keys += {"kept": ["keep-path: true"], "wheel": [f"wheel: my-app-{name}"]}.get(kind, [])
        keys += chance.choice(
            [[], ["reason: a vendor's tool"], ["reason: a test"], ["reason: false"]]
        )
        if chance.random() < 0.2:
            keys.append(f"files: [{place(f'extra/{name}.pb').relative_to(root).as_posix()}]")
        lines += [f"  {name}:", *(f"    {key}" for key in keys)]
    app.write("models.yaml", "\n".join(lines))
    if chance.random() < 0.5:
        name = chance.choice(["x.onnx", "x.onnx.bak", "blob"])
        table = chance.choice([None, "force-include", "shared-data"])
        place(f"{'other' if table else 'my_app'}/{name}")
        if table:
            app.append(
                "pyproject.toml", f'[tool.hatch.build.targets.wheel.{table}]\nother = "my_app/o"'
            )
    models.save(chance.randbytes(150_000), root / "my_app/noise.bin")
    return app


@pytest.mark.parametrize("seed", range(40))
def test_generated_projects(seed, tmp_path, cli, monkeypatch):
    from hatchling.build import build_wheel

    app = generate(tmp_path / "app", seed)
    monkeypatch.chdir(app.root)
    try:
        build_wheel("dist")
        status = 0
    except SystemExit:
        status = 1
        # To see what `check` says of it, make the wheel that the build refused to.
        with monkeypatch.context() as patch:
            patch.setattr(rules, "layout_problems", lambda *_: ())
            patch.setattr(rules, "unlisted_files", lambda *_, **__: rules.Findings())
            build_wheel("dist")
    cli("plan", app.root, status=status)
    cli("check", "dist/*.whl", cwd=app.root, status=status)
    assert all(zipfile.ZipFile(wheel).testzip() is None for wheel in app.root.glob("dist/*"))


def test_plan_fails_on_a_stale_pin_as_the_build_does(app, cli):
    app.write("models.yaml", "models: {m: {source: models/small.onnx, wheel: my-app-m}}")
    cli("pin", app.root), cli("plan", app.root)
    models.save(models.mlp(4, 4), app.root / "models/small.onnx")
    assert "stale pin" in app.failure()
    assert "stale pin" in cli("plan", app.root, status=1)

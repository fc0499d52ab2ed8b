"""On generated layouts, the hook, the sdist and `repair` keep a package whole, or they refuse."""

import json
import os
import posixpath
import random
from email import message_from_bytes

import pytest

from tests.support import models, needs
from tests.support.apps import App, unpack
from tests.support.builds import Refusal, build, files_of, wheel_from_sdist

SEEDS = int(os.environ.get("LAYOUT_SEEDS", "48"))
BATCH = 12
INFO = "my_app-1.0.dist-info"


class Layout:
    """A random project. `listed` has the files that its models.yaml gives leave to change."""

    def __init__(self, root, seed):
        self.root, self.chance = root, random.Random(seed)
        self.app = App.bare(root)
        self.sources, self.listed, self.in_wheels = {}, set(), []
        self.licences, self.tables = [], {"force-include": [], "shared-data": []}
        self.text("my_app/utils.py"), self.text("my_app/d/notes.txt")
        names = "ab"[: self.chance.randint(1, 2)]
        entries = {name: self.model(name) for name in names}
        config = {"policy": {"threshold": "10kB"}, "models": entries}
        self.app.write("models.yaml", json.dumps(config))
        self.app.edit("pyproject.toml", "readme", f"license-files = {self.licences}\nreadme")
        self.app.edit("pyproject.toml", '"numpy"', '"numpy", "tqdm>=4"')
        for table, lines in self.tables.items():
            self.app.append("pyproject.toml", f"[tool.hatch.build.targets.wheel.{table}]\n")
            self.app.append("pyproject.toml", "".join(lines))

    def maybe(self, probability):
        return self.chance.random() < probability

    def text(self, name):
        path = self.app.write(name, f"# {name}\n")
        path.chmod(0o755 if self.maybe(0.3) else 0o644)
        return path

    def link(self, name, target):
        path = self.root / name
        if needs.HAS_SYMLINKS and self.maybe(0.6):
            path.symlink_to(os.path.relpath(target, path.parent))
        else:
            os.link(target, path)
        return path

    def model(self, name):
        kind = self.chance.choice(["kept", "kept", "moved", "wheel"])
        home = self.chance.choice(["my_app/d", f"my_app/{name}"] + [name] * (kind != "kept"))
        proto = models.mlp(*self.chance.choice([(20, 20), (60, 60)]), seed=ord(name))
        graph = self.root / home / f"{name}.onnx"
        location = self.chance.choice([None, None, f"{name}.onnx.data", f"{name}.bin"])
        models.save_external(proto, graph, location) if location else models.save(proto, graph)
        weights = [graph, *([graph.with_name(location)] if location else [])]
        self.sources[name] = graph
        entry = {"source": f"{home}/{name}.onnx", "keep-path": kind == "kept", "files": []}
        if kind == "wheel":
            entry["wheel"] = "tqdm" if self.maybe(0.1) else f"my-app-{name}"
        self.add_neighbours(name, home, weights)
        companions = self.add_companions(name, home)
        if home != "my_app/d" and self.maybe(0.5):
            entry["source"], entry["files"] = home, [c for c in companions if "export" in c]
            if self.maybe(0.3):
                entry["include"] = [f"{name}.onnx"]
            else:
                weights = [*weights, *graph.parent.glob("*.onnx")]
                self.listed.update(graph.parent.iterdir())
        else:
            entry["files"] = companions
        self.listed.update([*weights, *(self.root / file for file in entry["files"])])
        self.in_wheels += weights if kind == "wheel" else []
        return entry

    def add_neighbours(self, name, home, weights):
        """Files that a conversion could break or overwrite."""
        if len(weights) > 1 and self.maybe(0.25):  # A second graph on the same data.
            models.save(weights[0].read_bytes(), self.root / home / f"{name}2.onnx")
        elif len(weights) == 1 and self.maybe(0.15):  # One whose data has the converted name.
            other = self.root / home / f"{name}3.onnx"
            models.save_external(models.mlp(20, 21), other, f"{name}.onnx.data")
        elif len(weights) == 1 and self.maybe(0.1):
            self.text(f"{home}/{name.upper()}.onnx.data")
        if len(weights) == 1 and self.maybe(0.2):
            self.link(f"my_app/latest_{name}.onnx", weights[0])

    def add_companions(self, name, home):
        options = [f"{home}/{name}.json", f"{home}/LICENSE.{name}", f"{home}/tool_{name}.py"]
        options += [f"export/{name}/{file}" for file in ("utils.py", "notes.txt", "vocab.txt")]
        chosen = [file for file in options if self.maybe(0.25 if "export" in file else 0.6)]
        for number, file in enumerate(chosen):
            path = self.text(file)
            if "LICENSE" in file and self.maybe(0.7):
                self.licences.append(file)
            if self.maybe(0.15):
                self.link(f"my_app/link_{name}{number}.txt", path)
            if self.maybe(0.15):
                self.tables["shared-data"].append(f'"{file}" = "share/{name}{number}"\n')
            if not file.startswith("my_app") and self.maybe(0.15):
                self.tables["force-include"].append(f'"{file}" = "my_app/forced/{file}"\n')
        return chosen

    def may_change(self, member):
        """Whether a member of the backend's wheel is a listed file."""
        path = self.root / member.removeprefix("my_app/forced/")
        return path.suffix != ".py" and path in self.listed


def assert_whole(base, result, may_change, folder):
    before, after = files_of(base), files_of(result)
    old_site, new_site = unpack(base, folder / "old"), unpack(result, folder / "new")
    shipped = {
        posixpath.normpath(f"my_app/_weights/{path}")
        for entry in manifest_of(new_site).values()
        for path in entry["paths"].values()
    }
    for member in before.keys() - {f"{INFO}/RECORD", f"{INFO}/METADATA"}:
        is_weights = ".onnx" in member or member.endswith(".bin")
        if not may_change(member) or (member in after and not is_weights):
            assert after.get(member) == before[member], member
        if member.endswith(".onnx") and member in after:
            assert models.meaning(new_site / member) == models.meaning(old_site / member), member
    for member in after.keys() - before.keys() - shipped:
        assert member.startswith(("my_app/_weights/", f"{INFO}/sboms/")), member
    taken = {member.casefold() for member in before.keys() & after.keys()}
    assert not taken & {member.casefold() for member in after.keys() - before.keys()}
    old, new = (message_from_bytes(files[f"{INFO}/METADATA"][0]) for files in (before, after))
    assert set(old.items()) <= set(new.items())
    return new_site


def manifest_of(site):
    path = site / "my_app/_weights/manifest.json"
    return json.loads(path.read_bytes())["models"] if path.exists() else {}


def try_repair(cli, base, output, *arguments, cwd):
    """The repaired wheel, or None after a refusal, which must have written nothing."""
    from hatch_weights._cli import main

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(cwd)
        if main(["repair", str(base), "-w", str(output), *arguments]):
            assert not list(output.glob("*"))
            return None
    cli("check", *output.iterdir(), *arguments, cwd=cwd)
    return output / base.name


def check_layout(seed, folder, cli):
    """Returns whether the hook built the wheel."""
    layout = Layout(folder / "project", seed)
    root = layout.root
    base, _ = build(root, hooks=False, folder=folder / "base")

    if repaired := try_repair(cli, base, folder / "alone", "--threshold", "10kB", cwd=folder):
        entries = manifest_of(unpack(repaired, folder / "peek")).values()
        large = [root / entry["origin"]["source"] for entry in entries]
        assert_whole(
            base,
            repaired,
            lambda member: any(
                (root / member).parent == graph.parent
                and member.endswith((".onnx", ".data", ".bin"))
                for graph in large
            ),
            folder / "alone-sites",
        )
    if repaired := try_repair(cli, base, folder / "listed", cwd=root):
        assert_whole(base, repaired, layout.may_change, folder / "listed-sites")
    try:
        wheel, _ = build(root)
    except Refusal:
        return False
    # `repair` cannot see where `force-include` put a companion, so it would place that file beside
    # the graph. There the package has a file of its own with this name.
    hides_a_clash = any("notes.txt" in line for line in layout.tables["force-include"])
    assert repaired or hides_a_clash, "`repair` refuses what the hook builds"
    site = assert_whole(base, wheel, layout.may_change, folder / "hook-sites")
    for name, entry in manifest_of(site).items():
        if not entry["wheel"]:
            path = (
                site / "my_app/_weights" / entry["paths"].get(f"{name}.onnx", f"{name}/{name}.onnx")
            )
            assert models.meaning(path) == models.meaning(layout.sources[name])
    try:
        assert files_of(wheel_from_sdist(root, folder / "sdist")) == files_of(wheel)
    except Refusal:  # The wheel or a graph needs weights that the sdist must not have.
        assert layout.in_wheels
        assert not list(root.glob("dist/*.tar.gz")), "the sdist cannot build its wheel"
    else:
        sdist = [path.read_bytes() for path in (folder / "sdist").rglob("*") if path.is_file()]
        assert not {
            path.read_bytes() for path in layout.in_wheels if path.stat().st_size > 999
        }.intersection(sdist)
    return True


@pytest.mark.parametrize("first", range(0, SEEDS, BATCH))
def test_generated_layouts(first, tmp_path, cli):
    built = [check_layout(seed, tmp_path / str(seed), cli) for seed in range(first, first + BATCH)]
    assert any(built), "refusing everything would pass too"

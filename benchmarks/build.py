"""Build time and memory on Kokoro, against a hand-written hook and a plain copy."""

from __future__ import annotations

import statistics
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from hatch_weights import write_model
from hatch_weights._archive.wheel import record_hash
from hatch_weights._sources.downloads import digest_of

from . import models
from .apps import artifact, build, make_app
from .processes import MIB, Cost, run, table, target

_HAND_WRITTEN_HOOK = """
import tempfile
import zipfile
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

class Hook(BuildHookInterface):
    def initialize(self, version, build_data):
        if self.target_name == "wheel":
            import onnx_ir as ir
            self.folder = tempfile.TemporaryDirectory()
            ir.save(ir.load("kokoro.onnx"), f"{self.folder.name}/kokoro.onnx",
                    external_data="kokoro.onnx.data", alignment=4096, align_threshold=0)
            build_data["force_include"][self.folder.name] = "app/models"
"""
_COPY_AND_HASH = """
import hashlib, os, sys
hasher = hashlib.sha256()
with open(sys.argv[1], "rb") as source, open(sys.argv[2], "wb") as copy:
    while block := source.read(1 << 20):
        hasher.update(block)
        copy.write(block)
"""


def _median(measure: Callable[[], Cost], runs: int) -> Cost:
    measure()  # Compiles the bytecode. No build keeps any other cache.
    costs = [measure() for _ in range(runs)]
    return Cost(statistics.median(c.seconds for c in costs), max(c.peak_mib for c in costs))


def _repair(scratch: Path) -> Cost:
    """Repair a wheel of 1 GB that was built without the hook."""
    root = make_app(scratch / "foreign", {})
    models.inline(root / "app/large.onnx", 63, 16_000_000)
    wheel = scratch / "app-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive:
        (root / "METADATA").write_text("Metadata-Version: 2.1\nName: app\nVersion: 1\n")
        files = {f"app/{path.name}": path for path in (root / "app").iterdir()}
        rows = []
        for name, path in {**files, "app-1.dist-info/METADATA": root / "METADATA"}.items():
            archive.write(path, name)
            rows.append(f"{name},sha256={record_hash(bytes.fromhex(digest_of(path)))},\n")
        archive.writestr("app-1.dist-info/RECORD", "".join(rows))
    code = "from hatch_weights._cli import main; assert not main()"
    return run(code, "repair", wheel, scratch=scratch, cwd=scratch)


def main() -> None:
    kokoro = {"kokoro": models.real("kokoro")}
    costs: dict[tuple[str, str], Cost] = {}
    sizes: dict[tuple[str, str], int] = {}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        apps = {
            "hand-written hook": make_app(scratch / "hand", kokoro, hook="custom"),
            "auto": make_app(scratch / "auto", kokoro),
            "deflate": make_app(scratch / "deflate", kokoro, "compression: deflate"),
            "no models": make_app(scratch / "none", {}),
        }
        (apps["hand-written hook"] / "hatch_build.py").write_text(_HAND_WRITTEN_HOOK)
        for name, root in apps.items():
            for kind in ("wheel", "sdist"):
                runs = 1 if "hand" in name else 5
                costs[name, kind] = _median(partial(build, root, kind, scratch), runs)
                sizes[name, kind] = artifact(root).stat().st_size

        def copy() -> Cost:
            (scratch / "copy").unlink(missing_ok=True)
            return run(_COPY_AND_HASH, kokoro["kokoro"], scratch / "copy", scratch=scratch)

        floor = _median(copy, 5)
        # In alternation, since the speed of writing drifts from one minute to the next.
        ratios = [build(apps["auto"], "wheel", scratch).seconds / copy().seconds for _ in range(9)]
        repaired = _repair(scratch)
        large = make_app(scratch / "large", {})
        write_model(models.empty(), models.arrays(194, 16 * MIB), large / "large.onnx")
        tenfold = []
        for compression in ("auto", "deflate"):
            config = f"policy: {{compression: {compression}}}\nmodels: {{large: large.onnx}}"
            (large / "models.yaml").write_text(config)
            tenfold += [build(large, kind, scratch).peak_mib for kind in ("wheel", "sdist")]

    def seconds(name: str, *kinds: str) -> float:
        return sum(costs[name, kind].seconds for kind in kinds)

    rows = [
        [
            name,
            f"{seconds(name, 'wheel'):.2f} s",
            f"{seconds(name, 'wheel', 'sdist'):.2f} s",
            f"{max(costs[name, kind].peak_mib for kind in ('wheel', 'sdist')):.0f} MiB",
            f"{sizes[name, 'wheel'] / 1e6:.1f} MB",
        ]
        for name in apps
    ]
    rows.append(["copy and hash", f"{floor.seconds:.2f} s", "", f"{floor.peak_mib:.0f} MiB", ""])
    table(["build", "wheel", "sdist + wheel", "peak RSS", "wheel size"], rows)
    target("a wheel's time over copying and hashing", statistics.median(ratios), at_most=2)
    for name, least in (("auto", 10), ("deflate", 5)):
        for kinds in (("wheel",), ("sdist", "wheel")):
            speedup = seconds("hand-written hook", *kinds) / seconds(name, *kinds)
            target(f"times faster, {name}, {' + '.join(kinds)}", speedup, at_least=least)
    growth = sizes["deflate", "wheel"] / sizes["hand-written hook", "wheel"] - 1
    target("% larger with deflate", 100 * growth, at_most=2, at_least=-100)
    ours = [cost.peak_mib for (name, _), cost in costs.items() if name in ("auto", "deflate")]
    target(
        f"peak MiB of repairing 1 GB in {repaired.seconds:.1f} s", repaired.peak_mib, at_most=128
    )
    target("peak MiB", max(ours), at_most=128)
    target("peak MiB at ten times the size", max(tenfold), at_most=128)


if __name__ == "__main__":
    main()

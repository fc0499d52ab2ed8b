"""Peak memory and time of conversion, beside onnx.save_model and onnx-ir."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from . import models
from .processes import MIB, Cost, run, table, target

_CONVERTERS = {
    "hatch-weights": "import hatch_weights; hatch_weights.externalize(source, output)",
    "onnx.save_model": (
        "import onnx; "
        "onnx.save_model(onnx.load(source), output, save_as_external_data=True, location='data')"
    ),
    "onnx-ir": (
        "import onnx_ir as ir; "
        "ir.save(ir.load(source), output, external_data='data', alignment=4096, align_threshold=0)"
    ),
}
_SOURCES: dict[str, Callable[[Path], Path]] = {
    "160 MB": lambda path: models.inline(path, 10, 16_000_000),
    "1.6 GB": lambda path: models.inline(path, 100, 16_000_000),
    "160 MB in float_data": lambda path: models.inline(path, 10, 16_000_000, typed=True),
    "1.6 GB in float_data": lambda path: models.inline(path, 100, 16_000_000, typed=True),
    "one external tensor of 2.4 GB": lambda path: models.one_huge_tensor(path, 150, 16_000_000),
    "10,000 tensors of 2 KiB": lambda path: models.inline(path, 10_000, 2048),
    "100,000 tensors of 2 KiB": lambda path: models.inline(path, 100_000, 2048),
}
_GENERATE = """
import sys, hatch_weights
from benchmarks import models
hatch_weights.write_model(models.empty(), models.arrays(275, 16 << 20), sys.argv[1])
"""


def _convert(code: str, source: Path, scratch: Path) -> Cost:
    output = scratch / "output"
    output.mkdir()
    try:
        code = f"import sys; source, output = sys.argv[1:]\n{code}"
        return run(code, source, output / "model.onnx", scratch=scratch)
    finally:
        shutil.rmtree(output)


def main() -> None:
    ours, rows = {}, []
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        source = models.inline(scratch / "source.onnx", 2, MIB)
        for code in _CONVERTERS.values():
            _convert(code, source, scratch)  # Compiles the bytecode.
        for name, make in _SOURCES.items():
            make(source)
            costs = [_convert(code, source, scratch) for code in _CONVERTERS.values()]
            ours[name] = costs[0]
            rows.append([name, *(f"{c.peak_mib:,.0f} MiB, {c.seconds:.2f} s" for c in costs)])
        generated = run(_GENERATE, scratch / "generated.onnx", scratch=scratch)
    table(["source", *_CONVERTERS], rows)
    for name, cost in ours.items():
        if "tensors" not in name:
            target(f"peak MiB, {name}", cost.peak_mib, at_most=100)
    for kind in ("", " in float_data"):
        growth = ours[f"1.6 GB{kind}"].peak_mib - ours[f"160 MB{kind}"].peak_mib
        target(f"MiB more at ten times the size{kind}", abs(growth), at_most=16)
    for small, large in (
        ("160 MB", "1.6 GB"),
        ("10,000 tensors of 2 KiB", "100,000 tensors of 2 KiB"),
    ):
        target(f"time of {large} / {small}", ours[large].seconds / ours[small].seconds, at_most=12)
    target("peak MiB, write_model of 4.6 GB", generated.peak_mib, at_most=148)


if __name__ == "__main__":
    main()

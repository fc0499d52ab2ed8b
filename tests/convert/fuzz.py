"""Fuzz the converter with atheris (`make fuzz`). test_bad_models.py has a quick seeded version."""

import sys
import tempfile
from pathlib import Path


def seeds():
    import copy

    from onnx import helper

    from tests.support import cases, models

    protos = [
        make()[0]
        for name, make in cases.RUNNABLE.items()
        if "long" not in name and "tree" not in name
    ]
    typed = [
        helper.make_tensor(f"t{kind}", kind, [2, 2], [1, 0, 1, 1]) for kind in (1, 3, 7, 11, 22, 27)
    ]
    protos += [
        models.model(initializers=typed),
        cases.tree_ensemble(4)[0],
        copy.deepcopy(protos[1]),
    ]
    for weight in models.all_tensors(protos[-1]):
        models.point(weight, location="data", offset=8, length=32)
    return [proto.SerializeToString() for proto in protos]


def exercise(data):
    """Convert some bytes in memory. Returns the new graph, or None if they were refused."""
    from hatch_weights import WeightsError
    from hatch_weights._archive.content import MemoryBlob
    from hatch_weights._config.alignment import LayoutSettings
    from hatch_weights._convert.conversion import plan_conversion
    from hatch_weights._convert.placement import byte_breakdown
    from hatch_weights._convert.scan import scan

    try:
        model = scan(
            MemoryBlob("fuzz.onnx", data), lambda name: MemoryBlob(name, bytes(range(256)))
        )
        conversion = plan_conversion(
            {"out.onnx": model}, "out.onnx", LayoutSettings(len(data) % 2 * 40, 64)
        )
    except WeightsError:
        return None
    byte_breakdown(model, 0)
    written = {name: b"".join(content.blocks()) for name, content in conversion.files.items()}
    assert [len(file) for file in written.values()] == [c.size for c in conversion.files.values()]
    scan(MemoryBlob("out.onnx", written["out.onnx"]), lambda name: MemoryBlob(name, written[name]))
    return written["out.onnx"]


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["hatch_weights"]):
        exercise(b"")
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, corpus], exercise)
        atheris.Fuzz()

"""A conversion in place warns of the code and the hashes that it breaks, and of nothing else."""

import hashlib
import re
import textwrap

import pytest

from tests.support import models
from tests.support.apps import App, members
from tests.support.builds import build
from tests.support.zips import write_wheel

pytestmark = pytest.mark.fast

NAME = "my_app-1.0-py3-none-any.whl"
MODEL = models.mlp(60, 60).SerializeToString()
PATHS = "from pathlib import Path\nHERE = Path(__file__).parent\nMODEL = HERE / 'm.onnx'\n"
BROKEN = {
    "bytes": "ort.InferenceSession(MODEL.read_bytes())  # !",
    "a name made at run time": """
        def start(name):
            return rt.InferenceSession(  # !
                files("my_app").joinpath(f"{name}.onnx").read_bytes()
            )
    """,
    "a name with a placeholder": "InferenceSession((HERE / ('m%s.onnx' % v)).read_bytes())  # !",
    "a name that is added up": "InferenceSession((HERE / (name + '.onnx')).read_bytes())  # !",
    "bytes in a buffer": """
        buffer = io.BytesIO((HERE / name).read_bytes())
        InferenceSession(buffer.getvalue())  # !
    """,
    "bytes through an attribute": """
        class Voice:
            def __init__(self, name):
                with open(HERE / name, "rb") as file:
                    self.data = file.read()
            def start(self):
                return InferenceSession(path_or_bytes=self.data)  # !
    """,
    "bytes for another function": "start(pkgutil.get_data('my_app', 'm.onnx'))  # !",
    "onnx.load": "import onnx\nonnx.load(MODEL)  # !",
    "onnx.load under another name": "from onnx import load as read\nread(str(MODEL))  # !",
    "onnx.load of a parameter": """
        import onnx
        def describe(path):
            return onnx.load(path)  # !
        describe(MODEL)
    """,
}
SOUND = {
    "a path": "ort.InferenceSession(str(MODEL))",
    "other bytes": "image = Path(name).read_bytes()\nInferenceSession(MODEL)",
    "a companion": "(HERE / 'm.onnx.json').read_bytes()",
    "another model": "InferenceSession((HERE / 'tiny.onnx').read_bytes())",
    "other models": "InferenceSession((HERE / f'resample_{rate}.onnx').read_bytes())",
    "other models by format": "InferenceSession((HERE / 'r{}.onnx'.format(n)).read_bytes())",
    "comments": '"""onnx.load(MODEL)"""\n# InferenceSession(MODEL.read_bytes())',
    "only the graph": "import onnx\nonnx.load(MODEL, load_external_data=False)",
    "another load": "import json as onnx\nonnx.load(MODEL)",
    "a tool for the user's models": """
        import onnx
        def patch(path):
            return onnx.load(path)
        onnx.load(parser.parse_args().model)
    """,
    "no Python": "InferenceSession({{ template }}",
}


def warnings(cli, folder, files):
    files = {"__init__.py": b"", "paths.py": PATHS.encode(), "m.onnx": MODEL, **files}
    wheel = write_wheel(folder / NAME, {f"my_app/{name}": data for name, data in files.items()})
    found = cli("repair", wheel, "--threshold", "10kB", "--json").warnings
    return [warning for warning in found if warning.startswith("my_app/")]


@pytest.mark.parametrize("case", [*BROKEN, *SOUND])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_each_broken_use_is_named_with_its_line(case, encoding, newline, cli, tmp_path):
    code = textwrap.dedent({**BROKEN, **SOUND}[case])
    code = "".join(f"from .paths import {n}\n" for n in ("HERE", "MODEL") if n in code) + code
    found = warnings(cli, tmp_path, {"use.py": code.replace("\n", newline).encode(encoding)})
    marked = [n for n, line in enumerate(code.splitlines(), 1) if line.endswith("# !")]
    assert [text.split(": ")[0] for text in found] == [f"my_app/use.py:{n}" for n in marked]
    assert all("my_app/m.onnx" in text and "externalize: never" in text for text in found)


@pytest.mark.parametrize("algorithm", ["sha256", "sha512", "sha1", "md5"])
def test_a_stored_hash_is_named_with_its_replacement(algorithm, cli, tmp_path):
    old = hashlib.new(algorithm, MODEL).hexdigest().upper()
    (warning,) = warnings(cli, tmp_path, {"pins.yaml": f"a: {'0' * len(old)}\r\nm: {old}".encode()})
    converted = members(tmp_path / "wheelhouse" / NAME)["my_app/m.onnx"]
    assert warning.startswith(f"my_app/pins.yaml:2: this is the {algorithm} hash")
    assert f"Change it to {hashlib.new(algorithm, converted).hexdigest()}" in warning


@pytest.mark.parametrize(("threshold", "wanted"), [("10kB", ["__init__.py:4"]), ("1MB", [])])
def test_keep_path_warns_only_when_it_converts(threshold, wanted, tmp_path):
    app = App.bare(tmp_path)
    models.save(MODEL, app.root / "my_app/m.onnx")
    app.write("my_app/__init__.py", PATHS + BROKEN["bytes"])
    app.append("pyproject.toml", 'config = "my_app/models.yaml"')
    keys = f"source: m.onnx, keep-path: true, sha256: {hashlib.sha256(MODEL).hexdigest()}"
    app.write(
        "my_app/models.yaml", f"policy: {{threshold: {threshold}}}\nmodels: {{m: {{{keys}}}}}"
    )
    assert re.findall(r"warning: my_app/(\S+:\d+):", build(app.root)[1]) == wanted


def test_the_hash_of_a_data_file_that_goes_is_named_too(cli, tmp_path):
    graph = models.save_external(models.mlp(60, 60), tmp_path / "m.onnx").read_bytes()
    data = (tmp_path / "weights.bin").read_bytes()
    files = {"m.onnx": graph, "weights.bin": data, "pin": hashlib.sha256(data).hexdigest().encode()}
    (warning,) = warnings(cli, tmp_path, files)
    assert warning.startswith("my_app/pin:1: this is the sha256 hash that my_app/weights.bin had")

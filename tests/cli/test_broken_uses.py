"""A conversion in place fails on the code and the hashes that it breaks, and on nothing else."""

import hashlib
import re
import textwrap

import pytest

from tests.support import models
from tests.support.apps import App, members
from tests.support.builds import Refusal, build
from tests.support.zips import write_wheel

pytestmark = pytest.mark.fast

NAME = "my_app-1.0-py3-none-any.whl"
MODEL = models.mlp(60, 60).SerializeToString()
PATHS = "from pathlib import Path\nHERE = Path(__file__).parent\nMODEL = HERE / 'm.onnx'\n"
BROKEN = {
    "bytes": "ort.InferenceSession(MODEL.read_bytes())  # !",
    "a name made at run time": """
        def start(name):
            return rt.InferenceSession(
                files(__package__).joinpath(f"{name}.onnx").read_bytes()  # !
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
    "bytes from a helper": """
        def resource(name):
            return os.path.join(os.path.dirname(__file__), name)
        def read(name):
            with open(resource(name), "rb") as file:
                return file.read()  # !
        start(read("m.onnx"))
    """,
    "bytes by a table": """
        FILES = {"model": "m.onnx", "words": "words.txt"}
        start((HERE / FILES["model"]).read_bytes())  # !
    """,
    "bytes by a default": """
        class Voice:
            def __init__(self, *, path=MODEL):
                self.path = Path(path)
            def start(self):
                return library.start(self.path.open("rb").read())  # !
    """,
    "bytes by settings": "InferenceSession(Path(settings().model).read_bytes())  # !",
    "bytes of every model": "[start(path.read_bytes()) for path in HERE.glob('*.onnx')]  # !",
    "bytes by suffix": "start((HERE / 'm').with_suffix('.onnx').read_bytes())  # !",
    "a hash that is stored elsewhere": "import hashlib\nhashlib.md5(MODEL.read_bytes())  # !",
    "onnx.load in the package's folder": "import onnx\nonnx.load(HERE / choose())  # !",
    "a hash in blocks": """
        import hashlib
        with open(MODEL, "rb") as file:
            for block in iter(lambda: file.read(4096), b""):  # !
                hasher.update(block)
    """,
    "file_digest": "import hashlib\nhashlib.file_digest(MODEL.open('rb'), 'sha256')  # !",
    "a mapping": "file = open(MODEL, 'rb')\nstart(mmap.mmap(file.fileno(), 0))  # !",
    "an array": "InferenceSession(np.fromfile(MODEL, 'u1').tobytes())  # !",
    "a stream": "shutil.copyfileobj(open(MODEL, 'rb'), buffer)  # !",
    "a read to the end": "InferenceSession(open(MODEL, 'rb').read(-1))  # !",
    "a copy": "import shutil\nshutil.copy(MODEL, cache)  # !",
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
        arguments, rest = parser.parse_known_args()
        for folder in arguments.folders:
            onnx.load(Path(folder) / f"{choose()}.onnx")
    """,
    "files beside the model": """
        (MODEL.parent / "words.txt").read_bytes()
        MODEL.with_suffix(".json").read_bytes()
        open(f"{MODEL}.json", "rb").read()
        open(os.path.join(os.path.dirname(MODEL), name), "rb").read()
    """,
    "a helper that also finds the model": """
        def resource(name):
            return HERE / name
        InferenceSession(resource("m.onnx"))
        resource("words.txt").read_bytes()
    """,
    "a table that also has the model": """
        FILES = {"model": "m.onnx", "words": "words.txt"}
        (HERE / FILES["words"]).read_bytes()
    """,
    "two classes with one attribute": """
        class Voice:
            def __init__(self):
                self.path = MODEL
        class Words:
            def __init__(self, name):
                self.path = HERE / name
            def load(self):
                return self.path.read_bytes()
    """,
    "a small model of the same name": "InferenceSession((HERE / 'small/m.onnx').read_bytes())",
    "an exported model": "import onnx\nonnx.load(export(network))",
    "a download": "open(cache, 'rb')\nurlopen('https://example.org/m.onnx').read()",
    "the first bytes": "is_pointer = open(MODEL, 'rb').read(7) == b'version'",
    "a limit on the size": "assert 1000 < MODEL.stat().st_size < 1_000_000",
    "an array beside it": "np.fromfile(HERE / 'voices.bin')",
    "a copy of another file": "import shutil\nshutil.copy(source, MODEL)",
    "names that refer to each other": "a = b = a / b\nb = a + a\nstart(a.read_bytes())",
    "a very long expression": f"start(({' / '.join(['HERE'] * 500)}).read_bytes())",
    "no Python": "InferenceSession({{ template }}",
}


def plain_wheel(folder, files):
    small = models.mlp(4, 4).SerializeToString()
    files = {"__init__.py": b"", "paths.py": PATHS.encode(), "m.onnx": MODEL, **files}
    files = {f"my_app/{name}": data for name, data in {**files, "small/m.onnx": small}.items()}
    return write_wheel(folder / NAME, files)


def refusal(cli, folder, files):
    """The places that `repair` names in failing, and its whole message."""
    error = cli("repair", plain_wheel(folder, files), "--threshold", "10kB", status=1)
    assert "ignore-uses" in error
    assert "externalize: never" in error
    assert not list(folder.glob("wheelhouse/*"))
    return re.findall(r"my_app/(\S+:\d+):", error), error


def module(code, encoding="utf-8", newline="\n"):
    code = textwrap.dedent(code)
    code = "".join(f"from .paths import {n}\n" for n in ("HERE", "MODEL") if n in code) + code
    return code.replace("\n", newline).encode(encoding)


@pytest.mark.parametrize("case", BROKEN)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_each_broken_use_is_named_with_its_line(case, encoding, newline, cli, tmp_path):
    code = module(BROKEN[case], encoding, newline)
    places, error = refusal(cli, tmp_path, {"use.py": code})
    lines = enumerate(code.splitlines(), 1)
    assert places == [f"use.py:{n}" for n, line in lines if line.endswith(b"# !")]
    assert "my_app/m.onnx" in error


@pytest.mark.parametrize("case", SOUND)
def test_code_that_goes_on_working_is_no_obstacle(case, cli, tmp_path):
    cli("repair", plain_wheel(tmp_path, {"use.py": module(SOUND[case])}), "--threshold", "10kB")
    assert "my_app/m.onnx.data" in members(tmp_path / "wheelhouse" / NAME)


def test_a_path_is_followed_into_a_module_that_never_names_the_model(cli, tmp_path):
    files = {
        "engine.py": b"class Engine:\n def __init__(self, file):\n  self.data = file.read_bytes()",
        "use.py": b"from my_app import engine, paths\nengine.Engine(paths.MODEL)",
    }
    assert refusal(cli, tmp_path, files)[0] == ["engine.py:3"]


def test_a_model_that_no_code_names_may_be_any_path(cli, tmp_path):
    files = {"paths.py": b"def start(path):\n InferenceSession(path.read_bytes())"}
    assert refusal(cli, tmp_path, files)[0] == ["paths.py:2"]


@pytest.mark.parametrize("algorithm", ["sha256", "sha512", "sha1", "md5", "blake2b"])
def test_a_stored_hash_is_named_with_a_replacement_that_works(algorithm, cli, tmp_path):
    old = hashlib.new(algorithm, MODEL).hexdigest().upper()
    files = {
        "pins.yaml": f"# Exported as {old}\r\nm: {old}".encode(),
        "README.md": old.encode(),
        "use.py": module(f"import hashlib\ncheck(hashlib.{algorithm}(MODEL.read_bytes()))"),
    }
    places, error = refusal(cli, tmp_path, files)
    assert places == ["pins.yaml:2"]
    (new,) = re.findall(r"Change it to (\w+)", error)
    files["pins.yaml"] = f"m: {new}".encode()
    cli("repair", plain_wheel(tmp_path, files), "--threshold", "10kB")
    converted = members(tmp_path / "wheelhouse" / NAME)["my_app/m.onnx"]
    assert hashlib.new(algorithm, converted).hexdigest() == new

    files["use.py"] += b"\ndata = MODEL.read_bytes()\nInferenceSession(data)"
    wheel = plain_wheel(tmp_path, files)
    assert "use.py:4: this reads" in cli("repair", wheel, "--threshold", "10kB", status=1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_hash_is_found_however_its_file_was_saved(encoding, cli, tmp_path):
    text = f"modèle\r\n{hashlib.sha256(MODEL).hexdigest()}\r\n"
    assert refusal(cli, tmp_path, {"sums.txt": text.encode(encoding)})[0] == ["sums.txt:2"]


def test_the_hash_of_a_data_file_that_goes_is_named_too(cli, tmp_path):
    graph = models.save_external(models.mlp(60, 60), tmp_path / "m.onnx").read_bytes()
    data = (tmp_path / "weights.bin").read_bytes()
    files = {"m.onnx": graph, "weights.bin": data, "pin": hashlib.sha256(data).hexdigest().encode()}
    error = refusal(cli, tmp_path, files)[1]
    assert "my_app/pin:1: this is the sha256 hash that my_app/weights.bin had" in error


@pytest.mark.parametrize(
    "code",
    [
        f"verify(MODEL, '{hashlib.sha256(MODEL).hexdigest()[:16]}')",
        f"assert MODEL.stat().st_size == {len(MODEL):_}",
    ],
)
def test_a_shortened_hash_or_the_old_size_is_named(code, cli, tmp_path):
    assert "had before it was converted" in refusal(cli, tmp_path, {"use.py": module(code)})[1]


def test_repair_can_ignore_uses(cli, tmp_path):
    wheel = plain_wheel(tmp_path, {"use.py": module(BROKEN["bytes"])})
    cli("repair", wheel, "--threshold", "10kB", "--ignore-uses")
    assert "my_app/m.onnx.data" in members(tmp_path / "wheelhouse" / NAME)


def test_a_build_fails_only_when_it_converts_and_the_use_is_not_ignored(cli, tmp_path):
    app = App.bare(tmp_path)
    models.save(MODEL, app.root / "my_app/m.onnx")
    app.write("my_app/__init__.py", PATHS + BROKEN["bytes"])
    app.append("pyproject.toml", 'config = "my_app/models.yaml"')
    keys = f"source: m.onnx, keep-path: true, sha256: {hashlib.sha256(MODEL).hexdigest()}"
    app.write("my_app/models.yaml", f"policy: {{threshold: 1MB}}\nmodels: {{m: {{{keys}}}}}")
    build(app.root)

    app.edit("my_app/models.yaml", "1MB", "10kB")
    with pytest.raises(Refusal) as refused:
        build(app.root)
    assert re.findall(r"my_app/(\S+:\d+): this", str(refused.value)) == ["__init__.py:4"]
    bare, _ = build(app.root, hooks=False, folder="bare")
    cli("repair", bare, status=1)
    cli("repair", bare, "--ignore-uses")

    app.edit("my_app/models.yaml", "keep-path", "ignore-uses: true, keep-path")
    assert "my_app/m.onnx.data" in members(build(app.root)[0])

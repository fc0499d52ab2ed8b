"""No credential reaches an archive, and an sdist still says which files it means."""

import hashlib
import tarfile

import pytest

from hatch_weights._config import urls
from tests.support import models
from tests.support.apps import members

MODEL = models.mlp(8, 8).SerializeToString()


@pytest.mark.fast
@pytest.mark.parametrize(
    ("given", "public"),
    [
        ("m.onnx;jsessionid=SECRET", "m.onnx"),
        ("a;SECRET/b;1.onnx", "a/b;1.onnx"),
        ("bcdn_token=SECRET&expires=1/lang=en/m.onnx", "lang=en/m.onnx"),
        ("repo?Revision=master&k=SECRET&FilePath=m.onnx", "repo?Revision=master&FilePath=m.onnx"),
        ("get?file_id=7;sid=SECRET&versionId=2#SECRET", "get?file_id=7&versionId=2"),
        ("get?key=models%2Fm.onnx&api_key=SECRET", "get?key=models%2Fm.onnx"),
        ("get?file=https://me:SECRET@other/m.onnx", "get?file=https://other/m.onnx"),
        ("get?path=https%3A%2F%2Fother%2Fm%3Ft%3DSECRET", "get"),
    ],
)
def test_a_url_keeps_only_what_names_its_file(given, public):
    assert urls.public(f"https://host/{given}") == f"https://host/{public}"


def listing(app, server, path, more=""):
    server.files[path.partition("?")[0]] = server.files[path] = MODEL
    source = f"source: '{server.url}{path}', sha256: {hashlib.sha256(MODEL).hexdigest()}"
    app.write("models.yaml", f"models:\n  m: {{{source}}}\n{more}")


def test_no_part_of_models_yaml_publishes_a_credential(app, server):
    link = "https://me:SECRET@example.org/terms?lang=en&token=SECRET#use"
    more = (
        f"  n:\n    source: models/small.onnx\n    license: >-\n      See\n      {link} too.\n"
        "x-old: {'https://a/?k=SECRET': 1, a: 'https://b/;s=SECRET', a: 'https://SECRET@c/'}\n"
        "# https://d/m.onnx?k=SECRET\n"
    )
    listing(app, server, "/m.onnx;jsessionid=SECRET?k=SECRET", more)
    assert "SECRET" not in app.build().output
    with tarfile.open(app.artifact("*.tar.gz")) as sdist:
        shipped = {member.name: sdist.extractfile(member).read() for member in sdist}
    assert b"https://example.org/terms?lang=en#use too." in shipped["my_app-1.0/models.yaml"]
    shipped |= members(app.artifact("*.whl"))
    assert [name for name, data in shipped.items() if b"SECRET" in name.encode() + data] == []


def test_an_sdist_keeps_the_parameters_that_name_the_file(app, server, tmp_path):
    listing(app, server, "/repo?Revision=master&FilePath=m.onnx")
    app.sdist()
    unpacked = app.from_sdist(tmp_path / "sdist")
    assert (unpacked.root / "models.yaml").read_bytes() == (app.root / "models.yaml").read_bytes()


def test_an_sdist_that_might_not_find_its_file_is_refused(app, server):
    listing(app, server, "/get.php?q=SECRET")
    output = app.failure("-t", "sdist")
    assert "build only the wheel" in output
    assert "SECRET" not in output
    app.wheel()

"""Licences and origin: the SBOM, a model wheel's metadata, `policy.licenses` and `inspect`."""

import hashlib
import json
import sys
from importlib import metadata, resources

import packaging.licenses
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from packaging.metadata import Metadata

from hatch_weights._checks.licenses import listed_problem, spdx_expression
from hatch_weights._release import model_metadata, sbom
from tests.support import models
from tests.support.apps import call, members
from tests.support.zips import write_wheel

OWN, MODEL = "my_app-*.whl", "my_app_big-*.whl"
MODEL_TYPE = "machine-learning-model"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def member(wheel, ending):
    (data,) = (data for name, data in members(wheel).items() if name.endswith(ending))
    return data


def components_of(wheel):
    """The components of a wheel's SBOM by name, once the official schema has accepted it."""
    pytest.importorskip("cyclonedx")
    from jsonschema import Draft7Validator
    from referencing import Registry, Resource

    document = json.loads(member(wheel, ".dist-info/sboms/hatch-weights.cdx.json"))
    schemas = {
        path.name: json.loads(path.read_bytes())
        for path in resources.files("cyclonedx.schema._res").iterdir()
        if path.name.startswith(("bom-1.6.", "spdx.", "jsf-")) and path.name.endswith(".json")
    }
    registry = Registry().with_resources(
        (f"http://cyclonedx.org/schema/{name}", Resource.from_contents(schema))
        for name, schema in schemas.items()
    )
    Draft7Validator(schemas["bom-1.6.SNAPSHOT.schema.json"], registry=registry).validate(document)
    assert document["specVersion"] == "1.6"
    assert document["serialNumber"].startswith("urn:uuid:")
    (tool,) = document["metadata"]["tools"]["components"]
    assert tool["name"] == "hatch-weights"
    assert ("version" in tool) == (not wheel.match(MODEL)), "an upgrade changes no model wheel"
    return {component["name"]: component for component in document["components"]}


def hashes_of(files):
    return {file["name"]: file["hashes"][0]["content"] for file in files}


def origin_of(component):
    return component["properties"][0]["value"]


def test_the_sbom_has_each_models_licence_origin_and_hashes(app, tmp_path, cli):
    outside = models.save_external(models.mlp(64, 64), tmp_path / "private/outside.onnx")
    models.save(models.mlp(8, 8), app.root / "my_app/stray.onnx")
    app.edit("models.yaml", "    files:", "    license: cc-by-nc-4.0\n    files:")
    app.add_line(f"  outside: {{source: '{outside.as_posix()}', license: Ask us first}}")
    app.build()
    wheel = app.artifact(OWN)
    found, shipped = components_of(wheel), members(wheel)
    names = [name for name, component in found.items() if component["type"] == MODEL_TYPE]
    assert names == ["big", "small", "outside", "my_app/stray.onnx"]
    assert found["big"]["licenses"] == [{"expression": "CC-BY-NC-4.0"}]
    assert found["outside"]["licenses"] == [{"license": {"name": "Ask us first"}}]
    assert "licenses" not in found["small"]
    assert [origin_of(found[n]) for n in ("big", "outside")] == ["models/big.onnx", "outside.onnx"]
    assert tmp_path.name not in json.dumps(found)
    for name in ("big", "small", "outside"):
        wanted = {m: sha256(data) for m, data in shipped.items() if f"/_weights/{name}/" in m}
        assert hashes_of(found[name]["components"]) == wanted
    for name in ("big", "small"):
        source = sha256((app.root / f"models/{name}.onnx").read_bytes())
        assert hashes_of(found[name]["pedigree"]["ancestors"]) == {f"{name}.onnx": source}
    sources = {path.name: sha256(path.read_bytes()) for path in outside.parent.iterdir()}
    assert hashes_of(found["outside"]["pedigree"]["ancestors"]) == sources
    assert found["hatch-weights"]["version"] == metadata.version("hatch-weights")
    assert app.from_sdist(tmp_path / "again").wheel().read_bytes() == wheel.read_bytes()
    cli("check", wheel)


def test_a_remote_origin_is_recorded_without_its_credentials(app, server, cli):
    data = (app.root / "models/big.onnx").read_bytes()
    server.files["/big.onnx"] = data
    public = f"{server.url}/big.onnx"
    secret = public.replace("://", "://me:secret@") + "?token=secret"
    source = f"source: {secret}\n    sha256: {sha256(data)}\n    wheel: my-app-big"
    app.edit("models.yaml", "source: models/big.onnx", source)
    app.build("-t", "wheel")
    big = components_of(app.artifact(MODEL))["big"]
    assert origin_of(big) == big["externalReferences"][0]["url"] == public
    assert hashes_of(big["pedigree"]["ancestors"]) == {"big.onnx": sha256(data)}
    assert origin_of(components_of(app.artifact(OWN))["my-app-big"]["components"][0]) == public
    for wheel in (app.artifact(MODEL), app.artifact(OWN)):
        assert b"secret" not in member(wheel, ".cdx.json")
        assert public in cli("inspect", wheel)


def test_a_large_sources_hash_is_that_of_the_file_as_it_is_now(app):
    app.write("models.yaml", "policy: {threshold: 1MB}\nmodels: {a: a.onnx, b: b}")
    for seed in (1, 2):
        sources = {
            name: models.save(models.mlp(1500, size, seed=seed), app.root / path)
            for name, path, size in (("a", "a.onnx", 1500), ("b", "b/b.onnx", 1501))
        }
        found = components_of(app.wheel())
        for name, path in sources.items():
            wanted = {path.name: sha256(path.read_bytes())}
            assert hashes_of(found[name]["pedigree"]["ancestors"]) == wanted


def test_each_sbom_has_a_serial_number_of_its_own(app):
    def serial_number():
        return json.loads(member(app.wheel(), ".cdx.json"))["serialNumber"]

    first = serial_number()
    assert serial_number() == first
    models.save(models.mlp(16, 32, seed=1), app.root / "models/small.onnx")
    assert serial_number() != first


@pytest.mark.parametrize(
    ("origin", "url", "purl"),
    [
        ("hf://o/r@abc/a b/m.onnx", "o/r/resolve/abc/a%20b/m.onnx", "o/r@abc#a%20b/m.onnx"),
        ("hf://o/r@abc/", "o/r/tree/abc/", "o/r@abc"),
        ("hf://datasets/o/r@abc/m.onnx", "datasets/o/r/resolve/abc/m.onnx", None),
        (
            "http://[::1]/v[1]/5%/a%20é?id=[2]",
            "http://[::1]/v%5B1%5D/5%25/a%20%C3%A9?id=%5B2%5D",
            None,
        ),
    ],
)
@pytest.mark.fast
def test_a_remote_model_is_identified_by_a_valid_address(origin, url, purl):
    component = sbom._model("m", {"license": None, "origin": {"source": origin}})
    assert component["externalReferences"][0]["url"].removeprefix("https://huggingface.co/") == url
    assert component.get("purl") == (purl and f"pkg:huggingface/{purl}")


def test_repair_adds_an_sbom(cli, tmp_path):
    large, small = (models.mlp(size, size).SerializeToString() for size in (200, 8))
    files = {"my_app/__init__.py": b"", "my_app/large.onnx": large, "my_app/small.onnx": small}
    plain = write_wheel(tmp_path / "my_app-1.0-py3-none-any.whl", files)
    assert [each["size"] for each in cli("inspect", plain, "--json").models] == [
        len(large),
        len(small),
    ]
    cli("repair", plain, "--threshold", "100kB")
    found = components_of(tmp_path / "wheelhouse" / plain.name)
    assert hashes_of(found["large"]["pedigree"]["ancestors"]) == {"large.onnx": sha256(large)}
    assert found["my_app/small.onnx"]["hashes"][0]["content"] == sha256(small)


def test_a_model_wheel_declares_its_licences_and_their_files(app, cli):
    for name in ("LICENSE", "license_plates.txt", "docs/NOTICE..md"):
        app.write(f"models/{name}", f"The text of {name}")
    config = "models: {big: {source: models, wheel: my-app-big, license: apache-2.0},\n"
    config += "  b: {source: models/small.onnx, wheel: my-app-big, license: MIT or 0BSD}}"
    app.write("models.yaml", config)
    cli("wheels", app.root)
    wheel = app.artifact(MODEL)
    fields = Metadata.from_email(member(wheel, "/METADATA"))
    assert fields.license_expression == "Apache-2.0 AND (MIT OR 0BSD)"
    assert fields.license is None
    texts = {member(wheel, f".dist-info/licenses/{path}") for path in fields.license_files}
    assert texts == {b"The text of LICENSE", b"The text of docs/NOTICE..md"}
    assert list(components_of(wheel)) == ["b", "big"]
    pytest.importorskip("twine")
    call(sys.executable, "-m", "twine", "check", "--strict", wheel)


@pytest.mark.parametrize(
    ("licenses", "expression", "text"),
    [
        (["MIT", "mit"], "MIT", None),
        (["MIT", None], None, None),
        (["public domain", "public  domain"], None, "public domain"),
        (["MIT", "Ask us"], None, "m0: MIT; m1: Ask us"),
        (["Ours\r\nRequires-Dist: other\0\u2028é"], None, "Ours Requires-Dist: other é"),
        (["(" * 300 + "x"], None, "(" * 300 + "x"),
        (["MIT"] * 500, "MIT", None),
    ],
    ids=range(7),
)
@pytest.mark.fast
def test_its_metadata_is_valid_and_claims_only_what_every_model_has(licenses, expression, text):
    by_name = {f"m{number}": license for number, license in enumerate(licenses)}
    fields = Metadata.from_email(model_metadata.compose("app-m", "1", by_name, []))
    assert (fields.license_expression, fields.license) == (expression, text)
    assert not fields.requires_dist
    assert len(fields.summary) <= 512


@pytest.mark.parametrize(
    ("license", "is_allowed"),
    [
        ("mit", True),
        ("Public  Domain", True),
        ("MIT AND Apache-2.0", True),
        ("GPL-3.0-only OR MIT", True),
        ("(GPL-3.0-only OR MIT) AND Apache-2.0", True),
        ("MIT OR GPL-3.0-only AND CC-BY-NC-4.0", True),
        ("GPL-2.0-only WITH Classpath-exception-2.0 AND MIT", True),
        ("(MIT OR GPL-3.0-only) AND CC-BY-NC-4.0", False),
        ("MIT AND CC-BY-NC-4.0", False),
        ("GPL-2.0-only", False),
        ("OpenRAIL++", True),
        ("openrail", False),
        ("Apache-2.0 AND llama2", True),
        ("llama3 or MIT", True),
        ("Apache-2.0 AND llama3", False),
        ("MIT AND public domain", True),
        ("MIT AND public domain AND ask us", False),
        ("Not for use with GPL or MIT", False),
        ("MIT) OR (llama3", False),
        ("LGPL-3.0", True),
        ("LGPL-3.0+", False),
        ("AGPL-3.0-only", True),
        ("AGPL-3.0-or-later", False),
        ("MIT-0", False),
        ("MIT, for research only", False),
        (None, False),
    ],
)
@pytest.mark.fast
def test_the_policy_reads_expressions_and_free_text(license, is_allowed):
    allowed = ["MIT", "apache-2.0", "public domain", "GPL-2.0-only WITH Classpath-exception-2.0"]
    allowed += ["openrail++", "llama2", "LGPL-3.0-only", "AGPL-3.0"]
    assert (listed_problem(license, allowed) is None) == is_allowed
    assert listed_problem(license, None) is None
    assert listed_problem(license, []) is not None


TOKENS = [
    "mit",
    "(",
    ")",
    "and",
    "OR",
    "with",
    "Apache-2.0+",
    "llvm-exception",
    "licenseref-Ours",
    "llama2",
]


@given(st.lists(st.sampled_from(TOKENS), max_size=7))
@example(["(", "mit", "OR", "Apache-2.0+", "with", "llvm-exception", ")", "and", "licenseref-Ours"])
@pytest.mark.fast
def test_whatever_is_written_as_an_expression_is_one_that_pypi_takes(tokens):
    expression = spdx_expression(" ".join(tokens))
    if len(tokens) > 7 or expression:
        assert packaging.licenses.canonicalize_license_expression(" ".join(tokens)) == expression


@pytest.mark.fast
def test_a_model_wheels_version_does_not_follow_packagings_licence_list(app, cli, monkeypatch):
    settings = "    license: cc-pdm-1.0\n    wheel: my-app-big\n    files:"
    app.edit("models.yaml", "    files:", settings)
    wheels = cli("wheels", app.root, "--json").wheels
    monkeypatch.setattr(packaging.licenses, "LICENSES", {}, raising=False)
    assert cli("wheels", app.root, "--json").wheels == wheels
    assert b"License-Expression: CC-PDM-1.0" in member(app.artifact(MODEL), "/METADATA")


@pytest.mark.fast
def test_the_policy_fails_every_kind_of_build(app, cli):
    app.policy("licenses: [MIT]")
    settings = "    license: CC-BY-NC-4.0\n    wheel: my-app-big\n    files:"
    app.edit("models.yaml", "    files:", settings)
    for output in (app.failure(), app.failure("-t", "sdist"), cli("plan", app.root, status=1)):
        assert "models.big: its licence is 'CC-BY-NC-4.0', and policy.licenses allows" in output
        assert "models.small: it has no `license`" in output
    assert "CC-BY-NC-4.0" in cli("wheels", app.root, status=1)
    app.edit("models.yaml", "CC-BY-NC-4.0", "MIT")
    app.add_line("    license: MIT")
    models.save(models.mlp(8, 8), app.root / "my_app/stray.onnx")
    assert "my_app/stray.onnx is a model with no licence on record" in app.failure()


@pytest.mark.fast
def test_check_applies_the_projects_policy_or_else_the_wheels_own(app, cli, tmp_path):
    app.edit("models.yaml", "    files:", "    license: MIT\n    files:")
    app.edit("models.yaml", "big.json]", "big.json, models/small.onnx]")
    app.add_line("    license: Apache-2.0")
    app.policy("licenses: [MIT, Apache-2.0]")
    wheel = app.wheel()
    cli("check", wheel)
    cli("check", wheel, cwd=app.root)
    app.edit("models.yaml", "[MIT, Apache-2.0]", "[MIT]")
    assert "'small': its licence is 'Apache-2.0'" in cli("check", wheel, cwd=app.root, status=1)

    files = {n: data for n, data in members(wheel).items() if not n.endswith("/RECORD")}
    files["my_app/added.onnx"] = models.mlp(8, 8).SerializeToString()
    changed = write_wheel(tmp_path / wheel.name, files)
    assert "added.onnx is a model with no licence on record" in cli("check", changed, status=1)
    files["my_app-1.0.dist-info/sboms/hatch-weights.cdx.json"] = b"[]"
    assert "cdx.json is damaged" in cli("check", write_wheel(changed, files), status=1)


def test_inspect_lists_a_wheels_models(app, cli, tmp_path):
    app.edit("models.yaml", "    files:", "    license: MIT\n    wheel: my-app-big\n    files:")
    app.build("-t", "wheel")
    big, small = cli("inspect", app.artifact(OWN), "--json").models
    assert (big["license"], big["origin"], big["size"]) == ("MIT", "models/big.onnx", None)
    assert big["wheel"] == f"my-app-big=={app.artifact(MODEL).name.split('-')[1]}"
    assert (small["license"], small["origin"]) == (None, "models/small.onnx")
    assert small["size"] == (app.root / "models/small.onnx").stat().st_size
    row = cli("inspect", app.artifact(MODEL)).splitlines()[-1]
    assert row.split(maxsplit=4)[::3] == ["big", "MIT"]
    assert " kB " in row
    (tmp_path / "bad.whl").write_bytes(b"not a zip")
    assert "is damaged or is not a wheel" in cli("inspect", "bad.whl", status=1)

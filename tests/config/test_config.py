import json
from importlib.resources import files

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hatch_weights import WeightsError
from hatch_weights._config.compose import Proposal, models_section
from hatch_weights._config.load import json_schema, parse_config
from hatch_weights._config.model import Policy
from tests.support.apps import MODELS, REPOSITORY

pytestmark = pytest.mark.fast


def parse(text):
    return parse_config(text.encode())


def problems(text):
    with pytest.raises(WeightsError) as caught:
        parse_config(text if isinstance(text, bytes) else text.encode())
    return str(caught.value)


def test_the_defaults():
    assert parse("models: {}").policy == Policy(100_000_000, 4096, 1024, None, "auto", None)
    assert parse("policy:\n  shard-size: null\n  threshold:\nmodels: {}").policy == Policy()


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_encodings_and_line_ends_do_not_matter(encoding, newline):
    text = MODELS.replace("small", "小さい")
    config = parse_config(text.replace("\n", newline).encode(encoding))
    assert (config.models, config.policy) == (parse(text).models, parse(text).policy)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("100 MB", 10**8),
        ("100M", 10**8),
        ("100\u00a0mb", 10**8),
        ("1.5 mib", 3 << 19),
        ("2Gi", 2 << 30),
        (".5kB", 500),
        ("100_000_000", 10**8),
        ("100,000,000", 10**8),
        ("1e8", 10**8),
        ("010", 10),
        ("512 bytes", 512),
    ],
)
def test_sizes(text, size):
    assert parse(f"policy:\n  threshold: {text}\nmodels: {{}}").policy.threshold == size


@pytest.mark.parametrize(
    "text", ["1,5 MB", "1,500 MB", "-1", "1.5", "big", "yes", "MB", "[1]", "1:30"]
)
def test_what_is_not_clearly_a_size_is_refused(text):
    assert problems(f"policy:\n  threshold: {text}\nmodels: {{}}").startswith(
        "models.yaml:2: policy.threshold:"
    )


def test_4k_alignment_means_a_page():
    assert parse("policy: {alignment: 4K}\nmodels: {}").policy.alignment == 4096


@pytest.mark.parametrize("digest", ["AB" * 32, "0" * 63 + "7", "1234567890" * 6 + "1e23"])
def test_hashes_stay_text(digest):
    config = parse(f"models:\n  m:\n    source: m.onnx\n    sha256: {digest}")
    assert config.models[0].source.sha256 == digest.lower()


@pytest.mark.parametrize(
    "name", ["no", "1.0", "1.10", "007", "null", "2024-01-01", "it's", "{0}%s"]
)
def test_names_stay_text(name):
    key = json.dumps(name) if "{" in name else name
    assert parse(f"models:\n  {key}: m.onnx").models[0].name == name


@pytest.mark.parametrize("word", ["true", "False", "no", "ON", "n"])
@pytest.mark.parametrize(
    "text",
    [
        "models: {m: {source: m.onnx, wheel: WORD}}",
        "models: {m: {source: m.onnx, wheel: app-m, extra: WORD}}",
        "models: {m: {source: m.onnx, license: WORD}}",
        "models: {m: {source: m.onnx, files: [{source: a, name: WORD}]}}",
        "{models: {}, policy: {licenses: WORD}}",
        "{models: {}, package: WORD}",
    ],
)
def test_a_boolean_is_no_name(text, word):
    assert f"`{word}` is a YAML boolean" in problems(text.replace("WORD", word))
    assert "'no'" in repr(parse(text.replace("WORD", "'no'")))


def test_the_allowed_licences_are_any_text_that_license_takes():
    def allowed(text):
        return parse(f"policy:\n  licenses: {text}\nmodels: {{}}").policy.licenses

    assert allowed("[Apache-2.0, LicenseRef-own]") == ("Apache-2.0", "LicenseRef-own")
    assert (allowed("MIT"), allowed("[]"), allowed("")) == (("MIT",), (), None)
    assert allowed("[openrail++, public domain]") == ("openrail++", "public domain")


@pytest.mark.parametrize(
    ("written", "path"),
    [
        (r"models\voice.onnx", "models/voice.onnx"),
        (r"'models\new.onnx'", "models/new.onnx"),
        (r'"models\voice.onnx"', "models/voice.onnx"),
        (r'"models\\voice.onnx"', "models/voice.onnx"),
        (r'"models\xlm\model.onnx"', "models/xlm/model.onnx"),
        (r'"C:\Users\a.onnx"', "C:/Users/a.onnx"),
        (r'"\u58f0.onnx"', "声.onnx"),
    ],
)
def test_backslashes_in_paths(written, path):
    assert parse(f"models:\n  m:\n    source: {written}").models[0].source.address == path


def test_anchors_and_merges():
    config = parse(
        "defaults: &d {license: MIT, externalize: always, files: &shared [a.txt]}\n"
        "models:\n"
        "  a: {<<: *d, source: a.onnx}\n"
        "  b: {externalize: never, <<: [*d], source: b.onnx, files: [*shared, b.txt]}\n"
    )
    found = [(m.license, m.externalize, [f.address for f in m.files]) for m in config.models]
    assert found == [("MIT", "always", ["a.txt"]), ("MIT", "never", ["a.txt", "b.txt"])]


def test_all_errors_come_at_once_with_line_key_and_suggestion():
    lines = problems(
        "policy:\n"
        "  treshold: 1MB\n"
        "  compression: stroe\n"
        "  alignment: 1000\n"
        "models:\n"
        "  a:\n"
        "    source: http://example.org/a.onnx\n"
        "    sha256: abc\n"
        "    sha256: abc\n"
        "  A:\n"
        "    externalize: no\n"
        "    files:\n"
        "      - ftp://example.org/x\n"
        "      - source: hf://only\n"
    ).splitlines()
    wanted = [
        ("2: policy.treshold", "Did you mean 'threshold'?"),
        ("3: policy.compression", "Did you mean 'store'?"),
        ("4: policy.alignment", "power of two"),
        ("7: models.a.source", "loopback"),
        ("8: models.a.sha256", "64 hexadecimal"),
        ("9: models.a.sha256", "repeated key, first on line 8"),
        ("10: models.A", "case is ignored"),
        ("10: models.A", "`source` is missing"),
        ("11: models.A.externalize", "Did you mean 'never'?"),
        ("13: models.A.files[0]", "ftp:// is not supported"),
        ("14: models.A.files[1].source", "hf://OWNER/REPO"),
    ]
    assert len(lines) == len(wanted)
    for line, (where, what) in zip(lines, wanted, strict=True):
        assert line.startswith(f"models.yaml:{where}: ")
        assert what in line


@pytest.mark.parametrize(
    "name",
    [
        "../x",
        "a\\b",
        "a:b",
        "CON",
        "nul.v2",
        "end.",
        "",
        "a\nb",
        "_cache",
        "Manifest.json",
        "x" * 250,
    ],
)
def test_unsafe_names_are_refused(name):
    assert "unsafe as a file name" in problems(f"models:\n  {json.dumps(name)}: m.onnx")


BOMB = "a0: &a0 [x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1},' * 9}]\n" for i in range(1, 12))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "`models` is missing"),
        ("- a", "found a list"),
        ("models:\n\ta: b", "not tabs"),
        ("models: {a: 'b", "not valid YAML"),
        ("models: {}\n---\nmodels: {}", "not valid YAML"),
        ("package: a-b\nmodels: {}", "not a package name"),
        (b"models: {\xe9: a}", "Save the file as UTF-8"),
        ("models: \x07", "forbids a character"),
        ("#" * 300_000, "limit of 256 KiB"),
        (BOMB, "aliases expand past the limit"),
        ("models: &a {x: *a}", "contains itself"),
        ("[" * 100_000, "limit of 20 levels"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_file_that_cannot_be_read_is_refused(text, cause):
    message = problems(text)
    assert message.startswith("models.yaml:")
    assert cause in message


PIECES = [
    "models:",
    "\n",
    "  ",
    "a",
    ": ",
    "- ",
    "&x ",
    "*x",
    "<<",
    "[",
    "]",
    "{",
    "}",
    '"',
    "\\",
    "source",
    "!!",
    "?",
    "https://[",
]


@given(st.lists(st.sampled_from(PIECES)).map("".join) | st.text())
def test_any_text_gives_a_config_or_a_located_error(text):
    try:
        outcome = parse("models:\n" + text).file
    except WeightsError as error:
        outcome = str(error)
    assert outcome.startswith("models.yaml")


@given(
    st.lists(
        st.from_regex(r"[\w #:'\"&.-]{0,6}/[\w #:'\"*.-]{0,6}\.onnx", fullmatch=True),
        min_size=1,
        unique_by=str.strip,
    )
)
def test_composed_entries_read_back(paths):
    paths = [path.strip() for path in paths]
    section = models_section(list(map(Proposal, paths)))
    assert [model.source.address for model in parse(section).models] == paths


def test_the_shipped_schema_is_current_and_agrees_with_the_parser():
    shipped = json.loads(files("hatch_weights").joinpath("models.schema.json").read_text())
    assert shipped == json.loads(json_schema()), "run `make schema`"
    for text in (MODELS, (REPOSITORY / "example_app/models.yaml").read_text()):
        jsonschema.validate(yaml.safe_load(text), shipped)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(MODELS.replace("files", "fils")), shipped)


@pytest.mark.parametrize(
    "line",
    [
        "m: a.onnx\t",
        "m:\ta.onnx",
        "m: a.onnx\t# voice",
        "m\t: {source:\ta.onnx\t}",
        "m: a.onnx\n\t",
    ],
)
def test_a_tab_is_white_space_wherever_yaml_allows_one(line):
    (model,) = parse_config(f"models:\n  {line}\n".encode()).models
    assert (model.name, model.source.address) == ("m", "a.onnx")


def downloaded_from(address):
    return f"models:\n  m:\n    source: m.onnx\n    wheel: app-m\n    download: {address}\n"


@pytest.mark.parametrize(
    ("written", "folder"),
    [
        ("https://example.org/models", "https://example.org/models/"),
        ("HTTPS://example.org/gh/app@1.0/", "https://example.org/gh/app@1.0/"),
        ("http://models.intranet:8080", "http://models.intranet:8080/"),
    ],
)
def test_download_is_the_address_of_a_folder(written, folder):
    assert parse(downloaded_from(written)).models[0].download == folder


@pytest.mark.parametrize(
    "address",
    [
        "https://me:SECRET@example.org/m/",
        "https://SECRET@example.org/m/",
        "https://SECRET%40example.org/m/",
        "https://me:SEC/RET@example.org/m/",
        "https://example.org/m/?token=SECRET",
        "https://example.org/m/;jsessionid=SECRET",
        "https://example.org/m/#SECRET",
    ],
)
def test_a_download_address_with_credentials_is_refused(address):
    message = problems(downloaded_from(address))
    assert "would publish it" in message
    assert "SEC" not in message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (downloaded_from("dist/"), "address of a folder"),
        (downloaded_from("hf://me/m"), "address of a folder"),
        (downloaded_from("https://example.org/m-1-py3-none-any.whl"), "Give the folder"),
        ("models: {m: {source: m.onnx, download: 'https://example.org'}}", "Add `wheel`"),
        (
            downloaded_from("https://example.org") + "  n: {source: n, wheel: App_m}",
            "the same `download`",
        ),
    ],
)
def test_a_download_that_cannot_work_is_refused(text, cause):
    assert cause in problems(text)

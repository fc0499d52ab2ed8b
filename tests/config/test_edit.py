"""An edit of a user's file gives the intended data, and keeps everything else."""

import random
import re

import pytest
import yaml

from hatch_weights import WeightsError
from hatch_weights._config.edit import edit_toml, edit_yaml, parse_toml

pytestmark = pytest.mark.fast
TEXTS = ["MIT", "a b", "ours: #1", "no", "1.0", "it's", 'say "x"', "声", "[x]", "a, b", "1" * 64]


class Writer:
    """Writes files in the many layouts that people type. Each comment has a number of its own."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.comments = 0

    def pick(self, *options):
        return self.random.choice(options)

    def comment(self):
        self.comments += 1
        return self.pick("", f'  # "note", {self.comments}]')

    def entry(self, name, step):
        source = self.pick("{}", "'{}'", '"{}"').format(f"https://example.org/{name}.onnx")
        below = f"{self.comment()}\n{step * 2}"
        keys = [f"source: {source}", *self.pick([], ["license: MIT"], ["license:"])]
        keys += self.pick([], ["data-sha256: {a: b}"], [f"data-sha256:{below}{step}a: b"])
        self.random.shuffle(keys)
        forms = [f" {source}", below + source, below + f"{self.comment()}\n{step * 2}".join(keys)]
        forms.append(f" {{source: '{name}.onnx', license: MIT}}")
        return f"{step}{name}:{self.pick(*forms)}{self.comment()}\n"

    def array(self):
        items = [
            self.pick('"a"', "'b>=1'", "\"c; os_name != '#'\"") for _ in range(self.pick(0, 1, 3))
        ]
        if self.pick(True, False):
            return f"[{', '.join(items)}]"
        lines = [f"  {item}," for item in items]
        if lines and self.pick(True, False):
            lines[-1] = lines[-1].removesuffix(",")
        lines = [f"{line}\n{self.comment()}" if self.pick(True, False) else line for line in lines]
        return "[\n" + "".join(f"{line}\n" for line in lines) + f"{self.comment()}\n]"


def comments(text):
    return set(re.findall(r'# "note", \d+\]', text))


@pytest.mark.parametrize("seed", range(5))
def test_yaml_edits(seed):
    writer = Writer(seed)
    for _ in range(20):
        step, newline = writer.pick("  ", "    "), writer.pick("\n", "\r\n")
        text = "models:\n" + "".join(writer.entry(name, step) for name in "abc")
        text = writer.pick(text, text.rstrip()).replace("\n", newline)
        wanted = yaml.safe_load(text)
        for name, entry in wanted["models"].items():
            entry = entry if isinstance(entry, dict) else {"source": entry}
            key = writer.pick("sha256", "license", "data-sha256")
            value = writer.pick(*TEXTS)
            value = {"a": "c", value: "d"} if key == "data-sha256" else value
            address = writer.pick(entry["source"], "hf://me/m@abc/m.onnx")
            wanted["models"][name] = {**entry, "source": address, key: value}
        encoding = writer.pick("utf-8", "utf-8-sig", "utf-16", "utf-16-be")
        edited = edit_yaml(text.encode(encoding), wanted, "models.yaml")
        assert edited, text
        edited = edited.decode(encoding)
        assert yaml.safe_load(edited) == wanted
        assert comments(edited) == comments(text)
        assert edited.count("\n") == edited.count(newline)


def test_a_key_is_removed_from_a_yaml_mapping():
    text = b"hashes:\n  a: x\n  b: y\n# Kept.\nnext: z\n"
    edited = edit_yaml(text, {"hashes": {"b": "y1"}, "next": "z"}, "models.yaml")
    assert edited == b"hashes:\n  {b: y1}\n# Kept.\nnext: z\n"


@pytest.mark.parametrize("seed", range(5))
def test_toml_edits(seed):
    writer = Writer(seed)
    for _ in range(30):
        extras = writer.pick(
            "",
            "optional-dependencies = {}\n",
            f"optional-dependencies.x = {writer.array()}\n",
            f"[project.optional-dependencies]\nx = {writer.array()}\n",
        )
        tools = writer.pick(
            "",
            "[tool.uv]\nlimit = nan\n",
            "[tool.uv.sources]\n[tool.ruff]\n[tool.uv.pip]\n",
            "[tool]\nuv.package = true\n",
            "[tool]\nuv = {package = true}\n",
            "[[tool.uv.index]]\nurl = 'x'\n[project.urls]\n[tool.hatch.version]\n",
        )
        text = f"[project]{writer.comment()}\ndependencies = {writer.array()}\n{extras}"
        newline = writer.pick("\n", "\r\n")
        text = f"{text}{writer.comment()}\n{tools}".replace("\n", newline)
        raw = writer.pick(text, text.rstrip()).encode()
        wanted = parse_toml(raw, "pyproject.toml")
        extra = wanted["project"].setdefault("optional-dependencies", {})
        for items in (
            wanted["project"]["dependencies"],
            extra.setdefault(writer.pick("x", "y.z"), []),
        ):
            at = writer.random.randrange(len(items) + 1)
            items[at : at + 1] = writer.pick([], [writer.pick(*TEXTS)], ["d", "e"])
        wanted.setdefault("tool", {}).setdefault("uv", {})["cache-keys"] = [{"file": "a"}] * 3
        edited = edit_toml(raw, wanted, "pyproject.toml")
        assert parse_toml(edited, "pyproject.toml") == wanted
        assert comments(edited.decode()) == comments(text)
        assert edited.count(b"\n") == edited.count(newline.encode())


def test_a_toml_edit_that_would_give_other_data_is_refused():
    with pytest.raises(WeightsError, match=r"(?s)left as it is.*b = 2"):
        edit_toml(b"a = 1\n", {"b": 2}, "pyproject.toml")

"""The recipes of docs/libraries.md and the models that they need, for tests and benchmarks."""

from __future__ import annotations

import importlib
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hatch_weights._measure.worker import Job
from hatch_weights._measure.workloads import Outputs, Start
from hatch_weights.runtime._shared.lock import locked

from .apps import artifact, make_project
from .processes import CACHE

_MANUAL = (Path(__file__).parent.parent / "docs/libraries.md").read_text("utf-8")
_EXPORTS = CACHE / "exports"
_OPTIMUM = "-m optimum.commands.optimum_cli export onnx -m {} --task {}-with-past".format
_EXPORTERS = {
    "t5": _OPTIMUM("google-t5/t5-small", "text2text-generation"),
    "whisper": _OPTIMUM("openai/whisper-tiny", "automatic-speech-recognition"),
    "gpt2": _OPTIMUM("distilbert/distilgpt2", "text-generation"),
    "smol": "-m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct "
    "-p int4 -e cpu --extra_options hf_token=false -o",
}
_GPT2 = """
from optimum.onnxruntime import ORTModelForCausalLM
from transformers import AutoTokenizer

folder = load("gpt2").folder()
model = ORTModelForCausalLM.from_pretrained(folder)
tokenizer = AutoTokenizer.from_pretrained(folder)

result = model.generate(**tokenizer("The house is", return_tensors="pt"), max_new_tokens=12)
"""


@dataclass(frozen=True)
class Recipe:
    """A models.yaml with one model, and code that opens the model with a library."""

    config: str
    code: str  # Three paragraphs: imports, loading, and a run that sets `result`.

    def install(self, folder: Path) -> tuple[Path, Path]:
        """Build an app and install its wheel. Returns the source folder and the site folder."""
        root = make_project(folder / "app", self.config, package="my_app")
        address = re.findall(r"source: (\S+)", self.config)[0]
        if hub := re.fullmatch(r"hf://(.*)@(\w+)/(.*)", address):
            from huggingface_hub import snapshot_download

            chosen = [f"{hub[3]}*.json", f"{hub[3]}*high.onnx", "onnx/model.onnx"]
            source = Path(snapshot_download(hub[1], revision=hub[2], allow_patterns=chosen), hub[3])
        else:
            source = root / address
            shutil.copytree(export(source.name), source)
        _python("-m", "hatchling", "build", "-t", "wheel", cwd=root)
        site = folder / "site"
        _install(site, "--link-mode=hardlink", "--cache-dir", folder / "uv", artifact(root))
        return source, site

    def job(
        self,
        cache: Path,
        *,
        source: Path | None = None,
        site: Path | None = None,
        share: str | None = None,
    ) -> Job:
        """The recipe's code on the `source` folder, or else on the app that is in `site`.

        With `share`, the app first calls `share(memory=share)`, and the library gets plain files.
        """
        environment = {"HATCH_WEIGHTS_CACHE_DIR": str(cache), "HF_HUB_OFFLINE": "1"}
        folders = {"source": source and str(source), "site": site and str(site)}
        arguments = {"code": self.code, "share": share, **folders}
        return Job(f"{__name__}:workload", arguments, environment)


def _from_manual(heading: str, config: str = "") -> Recipe:
    section = _MANUAL.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    blocks = dict(re.findall(r"(?s)```(\w+)\n(.*?)```", section))
    return Recipe(blocks.get("yaml", config), blocks["python"])


_T5, _MINILM = _from_manual("optimum"), _from_manual("sentence-transformers")
_WHISPER = _from_manual("optimum with a speech model")
_SEPARATE = "decoder_model.onnx, decoder_with_past_model.onnx"
RECIPES = {
    "optimum, t5-small, merged": _T5,
    "optimum, t5-small, three graphs": Recipe(
        _T5.config.replace(_SEPARATE, "decoder_model_merged.onnx"),
        _T5.code.replace(
            "LM.from_pretrained(folder", "LM.from_pretrained(folder, use_merged=False"
        ),
    ),
    "optimum, whisper-tiny": _WHISPER,
    "optimum, distilgpt2": Recipe("models:\n  gpt2:\n    source: models/gpt2\n", _GPT2),
    "onnx-asr, whisper-tiny": _from_manual("onnx-asr", _WHISPER.config),
    "sentence-transformers, MiniLM": _MINILM,
    "fastembed, MiniLM": _from_manual("fastembed", _MINILM.config),
    "piper-tts, cori": _from_manual("piper-tts"),
    "onnxruntime-genai, SmolLM2 in 4 bits": _from_manual("onnxruntime-genai"),
}
IN_THE_MANUAL = [title for title in RECIPES if title != "optimum, distilgpt2"]


def export(name: str) -> Path:
    """The folder of a model that has to be exported from the hub's weights first."""
    _EXPORTS.mkdir(parents=True, exist_ok=True)
    with locked(_EXPORTS / f"{name}.lock"):  # Tests that run side by side may want the same one.
        if not (_EXPORTS / name).exists():
            draft = _EXPORTS / f"{name}.partial"
            shutil.rmtree(draft, ignore_errors=True)
            folder = _EXPORTS / f"{name}.work"
            folder.mkdir(exist_ok=True)
            if name == "smol":
                # Later builders need a later transformers than optimum allows. Python looks in
                # the current folder first, so this one is used, and only here.
                _install(folder, "onnxruntime-genai==0.11.*")
            _python(*_EXPORTERS[name].split(), draft, cwd=folder)
            draft.rename(_EXPORTS / name)
    return _EXPORTS / name


def workload(code: str, source: str | None, site: str | None, share: str | None) -> Start:
    """For a worker. See `Recipe.job`."""
    imports, loading, running = code.strip().split("\n\n")
    names: dict[str, Any] = {}
    exec(imports.replace("from my_app._weights import load", ""), names)

    def start() -> Callable[[], Outputs]:
        if site:
            sys.path.insert(0, site)
            loader = importlib.import_module("my_app._weights")
        if share:
            loader.share(memory=share)

        folders: list[Path] = []

        def load_plain(name: str) -> SimpleNamespace:
            folders.append(Path(source) if source else loader.load(name).folder("plain"))
            return SimpleNamespace(folder=lambda: folders[-1])

        names["load"] = load_plain if source or share else loader.load
        exec(loading, names)
        # A library may open small models of its own too, as onnx-asr does to resample sound.
        rows = loader.status() if share else []
        names["modes"] = [r.mode for r in rows if r.path and r.path.is_relative_to(folders[0])]
        return run

    def run() -> Outputs:
        local = dict(names)  # So that nothing of one run outlives it.
        exec(running, local)
        result = local["result"].tolist() if hasattr(local["result"], "cpu") else local["result"]
        return {"result": result, "modes": names["modes"]}

    return start


def _install(folder: Path, *arguments: object) -> None:
    command = "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable
    _python(*command, "--target", folder, *arguments)


def _python(*arguments: object, cwd: Path | None = None) -> None:
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)

"""Draw the whole app's peak memory for the README."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_COLOURS = "#9aa0a6", "#8ab4f8", "#1a63d8"


def draw(peaks: Mapping[str, float], path: Path) -> None:
    """`peaks` has the MiB of each way to run the app, stock onnxruntime first."""
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 11})
    figure = Figure(figsize=(8, 2), layout="constrained")
    title = "Peak private memory of one app with piper-tts, onnx-asr and rapidocr"
    figure.suptitle(title, weight="bold", size=11)
    panel = figure.subplots()
    bars = panel.barh(list(peaks), list(peaks.values()), color=_COLOURS)
    panel.bar_label(bars, [f"{peak:,.0f} MiB" for peak in peaks.values()], padding=4)
    panel.set(xticks=[], xlim=(0, 1.18 * max(peaks.values())))
    panel.invert_yaxis()
    panel.spines[["top", "right", "bottom"]].set_visible(False)
    panel.tick_params(length=0)
    figure.savefig(path, metadata={"Date": None})

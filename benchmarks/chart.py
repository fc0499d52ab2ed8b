"""Draw the private memory of each way to open each model."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_TITLES = {
    "minilm": "MiniLM, 90 MB",
    "cori": "Piper cori, 114 MB",
    "kokoro": "Kokoro, 326 MB",
    "transformer": "Transformer, 403 MB",
}
_WAYS = {
    "source": ("source model", "#9aa0a6"),
    "plain": ("external data", "#9aa0a6"),
    "mapped": ("mapped (slower)", "#8ab4f8"),
    "prepared": ("prepared (default)", "#1a63d8"),
}


def draw(private: Mapping[str, Mapping[str, float]], path: Path) -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10})
    figure = Figure(figsize=(10, 2.4), layout="constrained")
    figure.suptitle("Private memory that one session adds, after inference (MiB)", weight="bold")
    panels = figure.subplots(1, len(private), sharey=True, squeeze=False)[0]
    labels, colours = zip(*_WAYS.values(), strict=True)
    for panel, (name, sizes) in zip(panels, private.items(), strict=True):
        bars = panel.barh(labels, [sizes[way] for way in _WAYS], color=colours)
        panel.bar_label(bars, fmt="%.0f", padding=3)
        panel.set(xticks=[], xlim=(0, 1.25 * max(sizes.values())), ylim=(len(_WAYS) - 0.4, -0.6))
        panel.set_title(_TITLES[name], loc="left", size=10)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(length=0)
    figure.savefig(path, metadata={"Date": None})

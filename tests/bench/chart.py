"""Usage: chart.py BENCH_JSON SVG

Draws the README's chart: how long a training step takes, beside the unsynchronized one."""

import json
import sys
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

PLAIN, GLOO = "unsynchronized BatchNorm", "sums all-reduced over gloo"


def read_ratios(file):
    """By model, on the larger of its inputs, which comes last."""
    ratios = {}
    for row in json.loads(Path(file).read_text()):
        if row["work"].startswith("Step, ") and ", " in row["variant"]:
            model = row["variant"].partition(", ")[0]
            ratios.setdefault(model, {})[row["work"], row["beside"]] = row["ratio"]
    return ratios


def draw(ratios, file):
    bars = {
        "syncbn, fused": ("#0b6bcb", lambda of: of["Step, fused", PLAIN]),
        "Sums all-reduced in PyTorch": (
            "#6b7480",
            lambda of: of["Step, not fused", PLAIN] / of["Step, not fused", GLOO],
        ),
    }
    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "syncbn", "font.size": 9})
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for number, (label, (colour, ratio)) in enumerate(bars.items()):
        places = [place + 0.4 * number - 0.2 for place in range(len(ratios))]
        drawn = axes.barh(places, list(map(ratio, ratios.values())), 0.4, label=label, color=colour)
        axes.bar_label(drawn, fmt="%.2f", padding=-22, fontsize=7, color="white")
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":", zorder=0)
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.invert_yaxis()
    axes.set_xlabel("A step's time on two CPU ranks, on the larger input; unsynchronized is 1")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(file, metadata={"Date": None, "Creator": None} if file.endswith("svg") else None)


if __name__ == "__main__":
    draw(read_ratios(sys.argv[1]), sys.argv[2])

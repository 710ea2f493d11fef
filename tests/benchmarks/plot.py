#!/usr/bin/env python3
"""Draws the manual's pictures from the file that all_figures.py writes on an H100.

Needs matplotlib. Usage: plot.py FIGURES.json FOLDER
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

# Each panel's bars: the label, the field of the JSON file, and the colour.
PANELS = {
    "Lookup": (
        ("best peer", "best_peer_lookup_us", "#e69f00"),
        ("embedshard", "lookup_us", "#0072b2"),
        ("floor", "lookup_floor_us", "#bbbbbb"),
    ),
    "Update": (
        ("FBGEMM", "fbgemm_update_us", "#e69f00"),
        ("embedshard", "update_us", "#0072b2"),
        ("embedshard, apply alone", "apply_us", "#56b4e9"),
        ("floor", "update_floor_us", "#bbbbbb"),
    ),
}


def draw_kernels(figures):
    workloads = {name: w for name, w in figures["workloads"].items() if "fbgemm_update_us" in w}
    figure, axes = plt.subplots(1, 2, figsize=(10, 5), sharey=True, layout="constrained")
    for axis, (title, bars) in zip(axes, PANELS.items(), strict=True):
        height = 0.8 / len(bars)
        for index, (label, field, colour) in enumerate(bars):
            places = [row - 0.4 + (index + 0.5) * height for row in range(len(workloads))]
            shares = [w[field] / w[bars[0][1]] for w in workloads.values()]
            axis.barh(places, shares, height, label=label, color=colour)
        axis.set(title=title, xlabel=f"time, relative to {bars[0][0]} (shorter is faster)")
        axis.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=2, frameon=False)
    axes[0].set_yticks(range(len(workloads)), list(workloads))
    axes[0].invert_yaxis()
    figure.suptitle(figures["device"])
    return figure


def draw_steps(steps, replicas):
    figure, (whole, killed) = plt.subplots(1, 2, figsize=(10, 3.2), layout="constrained")
    ways = {
        "No embeddings": steps["dlrm"]["dense"],
        "Shard in the process": steps["dlrm"]["in_process"],
        "Shard on the same GPU": steps["dlrm"]["same_gpu"],
        "TCP, rows one step old": steps["tcp_dlrm"]["stale"],
        "TCP": steps["tcp_dlrm"]["packed"],
    }
    bars = whole.barh(list(ways), list(ways.values()), color=["#bbbbbb"] + ["#0072b2"] * 4)
    whole.bar_label(bars, fmt="%.1f", padding=3)
    whole.invert_yaxis()
    whole.margins(x=0.15)
    whole.set(title="A whole DLRM-DCNv2 training step", xlabel="milliseconds")

    times = replicas["kill"]["steps"]
    killed.bar(range(1, len(times) + 1), times, color="#0072b2")
    killed.annotate(
        "SIGKILL; the backup takes over",
        (times.index(max(times)) + 1, max(times)),
        (0, 4),
        textcoords="offset points",
        ha="center",
    )
    killed.margins(y=0.15)
    killed.locator_params(axis="x", integer=True)
    killed.set(title="Its embeddings' steps as a server dies", xlabel="step", ylabel="milliseconds")
    figure.suptitle(steps["device"])
    return figure


def main():
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    parts = {name: p["figures"] for name, p in json.loads(Path(sys.argv[1]).read_text()).items()}
    plt.rcParams["svg.fonttype"] = "none"
    pictures = {
        "kernels": draw_kernels(parts["kernels"]),
        "steps": draw_steps(parts["steps"], parts["replicas"]),
    }
    for name, figure in pictures.items():
        figure.savefig(Path(sys.argv[2], f"{name}.svg"), metadata={"Date": None})


if __name__ == "__main__":
    main()

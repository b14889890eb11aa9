"""Draw the table of NSL in docs/performance.md: python benchmarks/chart.py"""

import re
from itertools import groupby
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| (Forward[^|]*) \| (\w+) \|[^|]*\|[^|]*\| ([\d.]+)x \|$", re.MULTILINE)

if __name__ == "__main__":
    rows = ROW.findall((DOCS / "performance.md").read_text(encoding="utf-8"))
    passes = {name: list(group) for name, group in groupby(rows, lambda row: row[0])}
    figure = Figure(figsize=(10, 2.3), layout="constrained")
    figure.suptitle("NSL's speed, as a multiple of the fastest peer's (the line)", fontsize=11)
    for axes, (name, group) in zip(figure.subplots(1, len(passes), sharex=True), passes.items(), strict=True):
        bars = axes.barh([case for _, case, _ in group], [float(ratio) for *_, ratio in group], color="#1f6fb2")
        axes.bar_label(bars, fmt="%.1fx", padding=3)
        axes.axvline(1, color="#222222", linewidth=1)
        axes.set(xticks=[], frame_on=False, xmargin=0.2, yinverted=True)
        axes.set_title(name, fontsize=10)
        axes.tick_params(length=0)
    figure.savefig(DOCS / "images/speed.png", dpi=100)

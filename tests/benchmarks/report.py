"""The figures as Markdown tables and a plot."""

import re
from pathlib import Path

from tests.benchmarks.throughput import PEERS

DOCS = Path(__file__).parents[2] / "docs"
RATIO_TARGETS = {"camera": 1.3, "camera, reducedDecode": 1.7, "small": 1.5, "fleet": 2.5}
GPU_RATIO_TARGETS = {"camera": 2, "fleet": 2}
COLOURS = {"Ray Serve": "#8a94a0", "Serial": "#b9c0c8", "Bare": "#dde1e5", "Clearline": "#1f6f5c"}


def throughput_table(rates, gpu):
    targets = GPU_RATIO_TARGETS if gpu else RATIO_TARGETS
    columns = [
        "Workload",
        *PEERS,
        "Clearline",
        "Against Ray Serve",
        "Target",
        "MiB: Ray Serve, Clearline",
    ]
    rows = []
    for name, row in rates.items():
        ours, theirs = row["Clearline"], row["Ray Serve"]
        ratio = ours["rate"] / theirs["rate"]
        target = f"{targets[name]}×{_verdict(ratio >= targets[name])}" if name in targets else ""
        if gpu and target:
            against_serial = ours["rate"] / row["Serial"]["rate"]
            target += f"; 5× Serial: {against_serial:.1f}×{_verdict(against_serial >= 5)}"
        speeds = [f"{row[who]['rate']:,.0f}" for who in (*PEERS, "Clearline")]
        rows.append([name, *speeds, f"{ratio:.2f}×", target, f"{theirs['mib']}, {ours['mib']}"])
    return _table(columns, rows)


def figure_table(figures):
    if not any(target for _, _, target, _ in figures):
        return _table(["What", "Measured"], [figure[:2] for figure in figures])
    rows = [
        [what, value, target and target + _verdict(met)] for what, value, target, met in figures
    ]
    return _table(["What", "Measured", "Target"], rows)


def write_docs(tables, rates):
    page = DOCS / "performance.md"
    text = page.read_text()
    for name, table in tables.items():
        block = rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)"
        text = re.sub(block, lambda found, table=table: f"{found[1]}{table}\n{found[2]}", text)
    page.write_text(text)
    _plot(rates, DOCS / "images" / "throughput.png")


def _plot(rates, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2.6 * len(rates), 2.1), layout="constrained")
    panels = figure.subplots(1, len(rates), sharey=True, squeeze=False)[0]
    for panel, (name, row) in zip(panels, rates.items(), strict=True):
        bars = panel.barh(
            list(COLOURS), [row[who]["rate"] for who in COLOURS], color=COLOURS.values()
        )
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.set(title=name, xticks=[], xmargin=0.3)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("images a second", fontsize="medium")
    figure.savefig(path, dpi=110)


def _verdict(met):
    return "" if met else " (**missed**)"


def _table(columns, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [columns, ["---"] * len(columns), *rows])

"""Runs the standard benchmark. See docs/performance.md."""

from __future__ import annotations

import argparse
import json
import logging
import os
import statistics
import sys
from pathlib import Path
from typing import Any, Sequence

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from mx_rec.compat import tf
from tools import workload
from tools.bench_cases import Cases, Comparison

CASES = ("dim16", "adam", "dim64", "pooled", "engine", "scale", "dlrm", "keras")


def summary(comparison: Comparison) -> dict[str, Any]:
    ours, other = comparison.ours, comparison.other
    ratio = workload.ratio(ours, other) if comparison.is_cost else workload.ratio(other, ours)
    return {
        "case": comparison.case,
        "against": comparison.against,
        "ours_ms": 1000 * statistics.median(ours),
        "other_ms": 1000 * statistics.median(other),
        "is_cost": comparison.is_cost,
        **ratio,
    }


def table_row(row: dict[str, Any]) -> str:
    meaning = "the time" if row["is_cost"] else "as fast"
    ratio = f"{row['median']:.2f}x {meaning} ({row['low']:.2f} to {row['high']:.2f})"
    times = f"{row['ours_ms']:.1f} | {row['other_ms']:.1f}"
    return f"| {row['case']} | {row['against']} | {times} | {ratio} |"


def plot(rows: Sequence[dict[str, Any]], path: str) -> None:
    import matplotlib

    matplotlib.use("Agg")
    matplotlib.rcParams["svg.fonttype"] = "none"
    from matplotlib import pyplot

    times: dict[str, dict[str, float]] = {}
    for row in rows:
        if row["against"] in ("TFRA", "dense variable"):
            of_case = times.setdefault(row["case"], {"mx_rec": row["ours_ms"]})
            of_case[row["against"]] = row["other_ms"]
    figure, axes = pyplot.subplots(figsize=(8, 1 + 0.7 * len(times)), layout="constrained")
    colours = {"mx_rec": "#0072b2", "dense variable": "#999999", "TFRA": "#e69f00"}
    for i, (name, colour) in enumerate(colours.items()):
        places = [place + 0.27 * (i - 1) for place in range(len(times))]
        bars = axes.barh(
            places, [case[name] for case in times.values()], 0.25, color=colour, label=name
        )
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
    axes.set_yticks(range(len(times)), list(times))
    axes.invert_yaxis()
    axes.set_xlabel("milliseconds a step (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batches", type=int, default=200)
    parser.add_argument("--json", metavar="FILE", help="write the figures here as well")
    parser.add_argument("--plot", metavar="FILE", help="draw the times beside the peers'")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.batches < 5:
        parser.error("--rounds must be at least 1, and --batches at least 5")
    tf.logging.set_verbosity(tf.logging.ERROR)
    logging.getLogger("mx_rec").setLevel(logging.WARNING)

    print(f"{workload.hardware()}; TensorFlow {tf.VERSION}; {arguments.rounds} rounds\n")
    print("| Case | Against | Ours, ms | Other, ms | Median ratio (range) |")
    print("|---|---|--:|--:|---|")
    cases, rows = Cases(workload.batches(arguments.batches), arguments.rounds), []
    for name in arguments.cases:
        for comparison in getattr(cases, name)():
            rows.append(summary(comparison))
            print(table_row(rows[-1]), flush=True)
    if arguments.json:
        Path(arguments.json).write_text(json.dumps(rows, indent=1))
    if arguments.plot:
        plot(rows, arguments.plot)


if __name__ == "__main__":
    main()

"""Runs the standard benchmark. See docs/performance.md."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import statistics
import sys
from pathlib import Path
from typing import Any, Iterable, Sequence

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

from mx_rec.compat import tf
from tools import contenders, fbgemm_contender, workload
from tools.bench_cases import DENSE, FBGEMM, HALF_FBGEMM, PEERS, ROOT, TFRA, Cases, Comparison

CASES = (
    "dim16",
    "adam",
    "dim64",
    "bags",
    "half",
    "pooled",
    "engine",
    "scale",
    "dlrm",
    "keras",
    "memory",
)
WITHOUT = {"TFRA": TFRA, "dense": DENSE, "FBGEMM": FBGEMM}
COLOURS = {
    "mx_rec": "#0072b2",
    FBGEMM: "#009e73",
    HALF_FBGEMM: "#99d8c7",
    DENSE: "#999999",
    TFRA: "#e69f00",
}
TIMES_HEAD = (
    "| Case | Against | Ours, ms | Other, ms | Median ratio (range) |\n|---|---|--:|--:|---|"
)
MEMORY_HEAD = "| Case | Keys | Bytes of RAM a key | With buffers shared out |\n|---|--:|--:|--:|"


def summary(comparison: Comparison) -> dict[str, Any]:
    ours, other = comparison.ours, comparison.other
    ratio = workload.ratio(ours, other) if comparison.is_cost else workload.ratio(other, ours)
    return {
        "case": comparison.case,
        "against": comparison.against,
        "configuration": comparison.configuration,
        "ours_ms": 1000 * statistics.median(ours),
        "other_ms": 1000 * statistics.median(other),
        "is_cost": comparison.is_cost,
        **ratio,
    }


def table_row(row: dict[str, Any]) -> str:
    meaning = "the time" if row["is_cost"] else "as fast"
    ratio = f"{row['median']:.2f}x {meaning} ({row['low']:.2f} to {row['high']:.2f})"
    times = f"{row['ours_ms']:.1f} | {row['other_ms']:.1f}"
    against = row["against"] + f" ({row['configuration']})" * bool(row["configuration"])
    return f"| {row['case']} | {against} | {times} | {ratio} |"


def report(results: Iterable[Any]) -> list[dict[str, Any]]:
    """Prints comparisons and footprints as they come, in tables of Markdown."""
    rows, last_head = [], None
    for result in results:
        if isinstance(result, Comparison):
            row = summary(result)
            head, line = TIMES_HEAD, table_row(row)
        else:
            row, head = dataclasses.asdict(result), MEMORY_HEAD
            line = "| {case} | {keys:,} | {bytes_a_key:.0f} | {with_buffers:.0f} |".format(**row)
        print(line if head == last_head else f"\n{head}\n{line}", flush=True)
        rows.append(row)
        last_head = head
    return rows


def plot(rows: Sequence[dict[str, Any]], path: str) -> None:
    import matplotlib

    matplotlib.use("Agg")
    matplotlib.rcParams["svg.fonttype"] = "none"
    from matplotlib import pyplot

    times: dict[str, dict[str, float]] = {}
    for row in rows:
        if row.get("against") in COLOURS:
            of_case = times.setdefault(row["case"], {"mx_rec": row["ours_ms"]})
            of_case[row["against"]] = row["other_ms"]
    if not times:
        raise SystemExit("There is nothing to plot: no case that ran had a peer.")
    # A case has a line for each of its contenders, and an empty one after them.
    starts = np.cumsum([0, *(len(case) + 1 for case in times.values())])
    figure, axes = pyplot.subplots(figsize=(8, 1 + 0.14 * starts[-1]), layout="constrained")
    for name, colour in COLOURS.items():
        lengths = {
            start + [each for each in COLOURS if each in case].index(name): case[name]
            for start, case in zip(starts, times.values())
            if name in case
        }
        if lengths:
            bars = axes.barh(list(lengths), list(lengths.values()), 0.9, color=colour, label=name)
            axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
    axes.set_yticks((starts[:-1] + starts[1:]) / 2 - 1, list(times))
    axes.margins(y=0.01)
    axes.invert_yaxis()
    axes.set_xlabel("milliseconds a step (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=len(COLOURS))
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def _start_fbgemm(environment: Path) -> fbgemm_contender.Worker | None:
    if any(environment.glob("lib/*/site-packages/fbgemm_gpu")):
        return fbgemm_contender.Worker(environment / "bin" / "python")
    print(
        f"FBGEMM is left out, since {environment} does not have it. `make bench` installs it where "
        "pip finds a build for the machine, and --fbgemm names another environment."
    )
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument(
        "--device",
        help="GPU:0, ascend or CPU:1: compare staged and in-step swaps with a dense variable there",
    )
    subject.add_argument(
        "--cases",
        nargs="+",
        choices=(*CASES, "fbgemm"),
        default=CASES,
        help="by default all but fbgemm, which times every configuration of that peer",
    )
    parser.add_argument(
        "--without", nargs="+", choices=WITHOUT, default=(), help="peers to leave out"
    )
    parser.add_argument(
        "--fbgemm",
        type=Path,
        default=ROOT / ".venvs" / "fbgemm",
        metavar="DIR",
        help="a virtual environment with requirements/fbgemm.txt (default: .venvs/fbgemm)",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batches", type=int, default=200)
    parser.add_argument("--json", metavar="FILE", help="write the figures here as well")
    parser.add_argument("--plot", metavar="FILE", help="draw the times beside the peers'")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.batches < 5:
        parser.error("--rounds must be at least 1, and --batches at least 5")
    contenders.quieten()
    try:
        device = None if arguments.device is None else contenders.Device(arguments.device)
    except (ValueError, ImportError) as error:
        parser.error(str(error))
    if device is None:
        # Or TensorFlow would put the peers and the loss on a GPU, and leave our table on the CPU.
        tf.config.experimental.set_visible_devices([], "GPU")

    print(f"{workload.hardware()}; TensorFlow {tf.VERSION}; {arguments.rounds} rounds")
    peers = set(PEERS) - {WITHOUT[name] for name in arguments.without}
    with contextlib.ExitStack() as stack:
        worker = _start_fbgemm(arguments.fbgemm) if FBGEMM in peers and device is None else None
        if worker is not None:
            stack.callback(worker.close)
        cases = Cases(workload.batches(arguments.batches), arguments.rounds, peers, worker)
        if device is not None:
            rows = report(cases.on_device(device))
        else:
            rows = report(result for name in arguments.cases for result in getattr(cases, name)())
    if arguments.json:
        Path(arguments.json).write_text(json.dumps(rows, indent=1))
    if arguments.plot:
        plot(rows, arguments.plot)


if __name__ == "__main__":
    main()

"""Measures training on several ranks of this host, on the standard benchmark's workload.

python -m tools.bench_ranks scaling      2 ranks on a core each against 1 rank on one core
python -m tools.bench_ranks stragglers   the sync modes, with one rank slowed at random
python -m tools.bench_ranks model        the model of bytes and time in docs/distributed.md
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from tools import workload

MODES = ("sync", "half_async", "async", "geo")
PASSES = ("first", "warm")
HEADER_BYTES = 70  # Of one message, roughly.
STANDARD_UNIQUE_KEYS = 39_500


def modelled_bytes(
    unique_keys: float, dim: int, ranks: int, row_size: int = 4, gradient_size: int = 4
) -> float:
    """What one rank sends in a "sync" step: keys, rows and gradients. The sizes are of one value."""
    for_each_key = 8 + dim * (row_size + gradient_size)
    return unique_keys * (ranks - 1) / ranks * for_each_key + 3 * (ranks - 1) * HEADER_BYTES


def model(flags: argparse.Namespace) -> None:
    print("| Ranks | MB sent by a rank | Messages | ms at 10 Gb/s | ms at 100 Gb/s |")
    print("|---|---|---|---|---|")
    for ranks in (2, 4, 16, 64, 256, 1000):
        sent = modelled_bytes(STANDARD_UNIQUE_KEYS, flags.dim, ranks)
        times = [
            3 * 0.05
            + 3 * (ranks - 1) * flags.message_microseconds / 1000
            + sent * 8 / gigabits / 1e6
            for gigabits in (10, 100)
        ]
        cells = [ranks, f"{sent / 1e6:.1f}", 3 * (ranks - 1), *(f"{ms:.1f}" for ms in times)]
        print("|", " | ".join(map(str, cells)), "|")


def rank_main(flags: argparse.Namespace) -> None:
    """Trains a first pass and a warm one, and prints a line of JSON."""
    from mx_rec.distributed.ranks import get_rank_id, get_rank_size

    rank, ranks = get_rank_id(), get_rank_size()
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[(flags.first_core + rank) % len(cores)]})
    from mx_rec import distributed
    from mx_rec.compat import tf
    from mx_rec.core.embedding import create_table, sparse_lookup
    from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
    from mx_rec.optimizers.adagrad import create_hash_optimizer
    from mx_rec.util.initialize import init

    everyones = [np.load(Path(flags.keys, f"{each}.npy"), mmap_mode="r") for each in range(ranks)]
    keys = np.array(everyones[rank])
    tf.logging.set_verbosity(tf.logging.ERROR)
    tf.disable_eager_execution()
    init(sync_mode=flags.mode, backend="cpu")
    source = tf.placeholder(tf.int64, keys.shape)
    iterator = tf.data.make_initializable_iterator(tf.data.Dataset.from_tensor_slices(source))
    rows = min(keys.size * ranks, workload.UNIVERSE)
    table = create_table(tf.int64, flags.dim, "items", tf.zeros_initializer(), rows)
    vector = np.linspace(0.5, 1.5, flags.dim, dtype=np.float32)
    loss = tf.reduce_sum(sparse_lookup(table, iterator.get_next()) * vector)
    step = [loss, create_hash_optimizer(0.1, 0.9).minimize(loss)]
    sample = np.unique(everyones[0][0, :20])
    read = sparse_lookup(table, sample, is_train=False)
    modify_graph_and_start_emb_cache()
    slowed = np.random.RandomState(1).randint(ranks, size=len(keys)) == rank
    result: dict[str, float] = {}
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for name in PASSES:
            session.run(iterator.initializer, {source: keys})
            distributed.barrier()
            start, before = time.perf_counter(), distributed.traffic()["bytes_sent"]
            for is_slowed in slowed:
                if is_slowed and flags.delay_ms:
                    time.sleep(flags.delay_ms / 1000)
                session.run(step)
            distributed.barrier()
            result[name] = (time.perf_counter() - start) / len(keys) * 1000
            result["bytes"] = (distributed.traffic()["bytes_sent"] - before) / len(keys)
        if rank == 0:
            if flags.mode == "sync":
                expected = _adagrad_rows(sample, everyones, vector)
                np.testing.assert_allclose(session.run(read), expected, rtol=1e-3)
            unique = statistics.mean(np.unique(batch).size for batch in keys[:10])
            result["modelled_bytes"] = modelled_bytes(unique, flags.dim, ranks)
            print(json.dumps(result), flush=True)


def _adagrad_rows(sample: np.ndarray, everyones: list[Any], vector: np.ndarray) -> np.ndarray:
    counts = workload.occurrences(sample, zip(*everyones))
    gradients = np.tile(counts, (len(PASSES), 1)).astype(np.float64)[..., None] * vector
    return -0.1 * np.sum(gradients / np.sqrt(0.9 + np.cumsum(gradients**2, 0)), 0)


def launch(
    flags: argparse.Namespace, ranks: int, mode: str = "sync", delay_ms: float = 0, core: int = 0
) -> dict[str, float]:
    mpiexec = shutil.which("mpiexec", path=str(Path(sys.executable).parent)) or "mpiexec"
    command = [mpiexec, "-n", str(ranks)] if ranks > 1 else []
    command += [sys.executable, "-m", "tools.bench_ranks", "rank", f"--keys={flags.keys}"]
    command += [f"--dim={flags.dim}", f"--mode={mode}", f"--delay-ms={delay_ms}"]
    command += [f"--first-core={core}"]
    job = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    if job.returncode != 0:
        raise SystemExit(f"{' '.join(command)} failed:\n{job.stdout}{job.stderr}")
    return json.loads(job.stdout.splitlines()[-1])


def _report(label: str, slow: list[float], fast: list[float]) -> None:
    print(
        f"{label}: {statistics.median(fast):.1f} ms against {statistics.median(slow):.1f} ms: "
        "{median:.2f}x ({low:.2f} to {high:.2f})".format(**workload.ratio(slow, fast))
    )


def scaling(flags: argparse.Namespace) -> None:
    """Processes that exchange nothing, each with a whole table, show what the machine allows."""
    count, rounds = flags.ranks, []
    for turn in range(flags.rounds):
        one, ranks = launch(flags, 1, core=turn), launch(flags, count)
        with ThreadPoolExecutor(count) as pool:
            apart = list(pool.map(lambda core: launch(flags, 1, core=core), range(count)))
        rounds.append((one, ranks, {name: max(run[name] for run in apart) for name in PASSES}))
    for name in PASSES:
        alone, *others = ([run[name] for run in runs] for runs in zip(*rounds))
        for what, times in zip(("ranks", "lone processes"), others):
            _report(f"{name} pass, a batch on {count} {what}", alone, [t / count for t in times])
    print("bytes a step: {bytes:.0f} sent, {modelled_bytes:.0f} modelled".format(**rounds[0][1]))


def stragglers(flags: argparse.Namespace) -> None:
    rounds = [
        {mode: launch(flags, flags.ranks, mode, flags.delay_ms)["warm"] for mode in MODES}
        for _ in range(flags.rounds)
    ]
    for mode in MODES[1:]:
        _report(f"a warm {mode} step", [r["sync"] for r in rounds], [r[mode] for r in rounds])


def main() -> None:
    commands = {"scaling": scaling, "stragglers": stragglers, "model": model, "rank": rank_main}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=list(commands))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--dim", type=int, default=16)
    parser.add_argument("--batches", type=int, default=200, help="for each rank")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--delay-ms", type=float, default=50, help="of one rank in each step")
    parser.add_argument("--message-microseconds", type=float, default=20, help="for the model")
    parser.add_argument("--mode", choices=MODES, default="sync", help=argparse.SUPPRESS)
    parser.add_argument("--first-core", type=int, default=0, help=argparse.SUPPRESS)
    parser.add_argument("--keys", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if flags.command in ("model", "rank"):
        commands[flags.command](flags)
        return
    print(workload.hardware())
    with tempfile.TemporaryDirectory() as flags.keys:
        for rank in range(flags.ranks):
            np.save(Path(flags.keys, f"{rank}.npy"), workload.batches(flags.batches, seed=rank))
        commands[flags.command](flags)


if __name__ == "__main__":
    main()

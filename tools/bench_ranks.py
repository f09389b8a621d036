"""Measures training on several ranks of this host, on the standard benchmark's workload.

python -m tools.bench_ranks scaling      2 ranks on a core each against 1 rank on one core
python -m tools.bench_ranks stragglers   the sync modes, with one rank slowed at random
python -m tools.bench_ranks network      2 ranks over TCP between network namespaces (tools/hosts.py),
                                         and from that the estimate in docs/distributed.md
python -m tools.bench_ranks model        that estimate, from the costs that the page gives
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tools import hosts, workload

MODES = ("sync", "half_async", "async", "geo")
PASSES = ("first", "warm")
HEADER_BYTES = 70  # Of one message, roughly.
STANDARD_UNIQUE_KEYS = 39_500
# On two ranks, so few keys a step give messages as small as a whole batch's on 512.
FEW_KEYS = 182
DELAY_MS, SLOW_MEGABITS = 2, 1000


class Costs(NamedTuple):
    """What `network` measures. The defaults are those in docs/distributed.md."""

    step_ms: float = 10.2  # Of two ranks over shared memory.
    ms_a_megabyte: float = 0.87  # TCP's work on a rank's core.
    ms_a_message: float = 0.124  # The same, for one peer in one exchange.
    delays: float = 4.2  # How often a step waits out the delay from one host to another.


def modelled_bytes(
    unique_keys: float, dim: int, ranks: int, row_size: int = 4, gradient_size: int = 4
) -> float:
    """What one rank sends in a "sync" step: keys, rows and gradients. The sizes are of one value."""
    for_each_key = 8 + dim * (row_size + gradient_size)
    return unique_keys * (ranks - 1) / ranks * for_each_key + 3 * (ranks - 1) * HEADER_BYTES


def modelled_ms(costs: Costs, sent: float, ranks: int, megabits: float, delay_ms: float) -> float:
    """TCP's work and the link's overlap, so the longer of them counts."""
    work = sent / 1e6 * costs.ms_a_megabyte + 3 * (ranks - 1) * costs.ms_a_message
    return costs.step_ms + max(work, sent * 8 / megabits / 1000) + costs.delays * delay_ms


def model(flags: argparse.Namespace, costs: Costs | None = None) -> None:
    """With bfloat16 exchanges in brackets."""
    costs = costs or Costs()
    print("| Ranks | MB sent by a rank | ms a step at 1 Gb/s | At 10 Gb/s |", end=" ")
    print("Million keys a second, at 10 Gb/s |")
    print("|--:|--:|--:|--:|--:|")
    for ranks in (2, 8, 64, 512):
        sent = [modelled_bytes(STANDARD_UNIQUE_KEYS, flags.dim, ranks, n, n) for n in (4, 2)]
        slow, fast = (
            [modelled_ms(costs, each, ranks, megabits, 0.025) for each in sent]
            for megabits in (1000, 10_000)
        )
        rates = [ranks * np.prod(workload.SHAPE) / ms / 1000 for ms in fast]
        cells = ["{:.1f} ({:.1f})".format(*np.divide(sent, 1e6))]
        cells += ["{:,.0f} ({:,.0f})".format(*pair) for pair in (slow, fast, rates)]
        print(f"| {ranks} |", " | ".join(cells), "|")


def rank_main(flags: argparse.Namespace) -> None:
    """Rank 0 prints a line of JSON, with the figures of each variant."""
    from mx_rec.distributed.ranks import get_rank_id, get_rank_size

    rank, ranks = get_rank_id(), get_rank_size()
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[(flags.first_core + rank) % len(cores)]})
    from mx_rec.compat import tf

    tf.logging.set_verbosity(tf.logging.ERROR)
    tf.disable_eager_execution()
    everyones = [np.load(Path(flags.keys, f"{each}.npy"), mmap_mode="r") for each in range(ranks)]
    few = [keys.reshape(len(keys), 1, -1)[..., :FEW_KEYS] for keys in everyones]
    results = {}
    for variant in flags.variants:
        with tf.Graph().as_default():
            dtype = "float32" if variant == "few" else variant
            results[variant] = _train(flags, rank, few if variant == "few" else everyones, dtype)
    if rank == 0:
        print(json.dumps(results), flush=True)


def _train(
    flags: argparse.Namespace, rank: int, everyones: list[Any], dtype: str
) -> dict[str, float]:
    """A first pass, and a warm one."""
    from mx_rec import distributed
    from mx_rec.compat import tf
    from mx_rec.core.embedding import create_table, sparse_lookup
    from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
    from mx_rec.optimizers.adagrad import create_hash_optimizer
    from mx_rec.util.initialize import init

    def sent() -> np.ndarray:
        counted = hosts.counted_bytes(flags.link)[0] if flags.link else 0
        return np.array([distributed.traffic()["bytes_sent"], counted])

    keys, ranks = np.array(everyones[rank]), len(everyones)
    init(sync_mode=flags.mode, backend="cpu", exchange_dtype=dtype)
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
            start, before = time.perf_counter(), sent()
            for is_slowed in slowed:
                if is_slowed and flags.delay_ms:
                    time.sleep(flags.delay_ms / 1000)
                session.run(step)
            distributed.barrier()
            result[name] = (time.perf_counter() - start) / len(keys) * 1000
            result["bytes"], result["counted"] = (sent() - before) / len(keys)
        if rank == 0:
            if flags.mode == "sync":
                expected = _adagrad_rows(sample, everyones, vector)
                np.testing.assert_allclose(
                    session.run(read), expected, rtol=1e-3 if dtype == "float32" else 2e-2
                )
            unique = statistics.mean(np.unique(batch).size for batch in keys[:10])
            result["modelled_bytes"] = modelled_bytes(unique, flags.dim, ranks)
        distributed.barrier()
    return result


def _adagrad_rows(sample: np.ndarray, everyones: list[Any], vector: np.ndarray) -> np.ndarray:
    counts = workload.occurrences(sample, zip(*everyones))
    gradients = np.tile(counts, (len(PASSES), 1)).astype(np.float64)[..., None] * vector
    return -0.1 * np.sum(gradients / np.sqrt(0.9 + np.cumsum(gradients**2, 0)), 0)


def launch(
    flags: argparse.Namespace, ranks: int, mode: str = "sync", delay_ms: float = 0, core: int = 0
) -> dict[str, float]:
    launcher = [hosts.mpiexec(), "-n", str(ranks)] if ranks > 1 else []
    own = [f"--mode={mode}", f"--delay-ms={delay_ms}", f"--first-core={core}"]
    return _results([*launcher, *_rank_command(flags), *own])["float32"]


def _rank_command(flags: argparse.Namespace) -> list[str]:
    own = [f"--keys={flags.keys}", f"--dim={flags.dim}"]
    return [sys.executable, "-m", "tools.bench_ranks", "rank", *own]


def _results(command: list[str]) -> dict[str, dict[str, float]]:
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


def network(flags: argparse.Namespace) -> None:
    """The standard batches, in both dtypes, and batches of a few keys, on each kind of link."""
    if flags.ranks != 2:
        raise SystemExit("The costs of a network are measured on two ranks. Leave --ranks out.")
    links = {"TCP": (0, None), "delayed": (DELAY_MS, None), "slow": (0, SLOW_MEGABITS)}
    command = [*_rank_command(flags), "--delay-ms=0", "--variants", "float32", "bfloat16", "few"]
    runs: dict[str, list[Any]] = {name: [] for name in ("shared memory", *links)}
    for _ in range(flags.rounds):
        runs["shared memory"].append(_results([hosts.mpiexec(), "-n", "2", *command]))
        for name, link in links.items():
            with hosts.Hosts(2, *link) as made:
                own = ["--link=eth0", *(["--variants", "few"] if name == "delayed" else [])]
                runs[name].append(_results(made.launch([*command, *own])))

    def median(name: str, variant: str, figure: str = "warm") -> float:
        return statistics.median(run[variant][figure] for run in runs[name])

    def added(name: str, to: str, variant: str) -> float:
        return max(0.0, median(name, variant) - median(to, variant))

    for name in runs:
        for variant in runs[name][0]:
            ms, sent, counted = (median(name, variant, f) for f in ("warm", "bytes", "counted"))
            print(f"{name}, {variant}: {ms:.2f} ms, {sent:,.0f} bytes, {counted:,.0f} on the link")
    sent = median("TCP", "float32", "bytes")
    costs = Costs(
        step_ms=median("shared memory", "float32"),
        ms_a_megabyte=added("TCP", "shared memory", "float32") / sent * 1e6,
        ms_a_message=added("TCP", "shared memory", "few") / 3,
        delays=added("delayed", "TCP", "few") / DELAY_MS,
    )
    print(", ".join(f"{name} {value:.3g}" for name, value in costs._asdict().items()))
    print(
        f"For the slow link the model gives {modelled_ms(costs, sent, 2, SLOW_MEGABITS, 0):.1f} ms."
    )
    model(flags, costs)


def main() -> None:
    commands: dict[str, Any] = {"scaling": scaling, "stragglers": stragglers, "network": network}
    commands.update(model=model, rank=rank_main)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=list(commands))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--dim", type=int, default=16)
    parser.add_argument("--batches", type=int, default=200, help="for each rank")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--delay-ms", type=float, default=50, help="of one rank in each step")
    parser.add_argument("--variants", nargs="+", default=["float32"], help=argparse.SUPPRESS)
    parser.add_argument("--link", help=argparse.SUPPRESS)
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

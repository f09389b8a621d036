"""Times `table.top_k` beside `matmul` and `tf.math.top_k` on a dense variable with the same rows.

python -m tools.bench_top_k                  # a million cached rows of dim 64, and k of 100
python -m tools.bench_top_k --tiers cache ddr ssd frozen
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import tempfile
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np

from mx_rec.compat import tf
from mx_rec.core.asc.manager import start_asc_pipeline
from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.saver.freeze import freeze
from tools import workload

Search = Callable[[np.ndarray], Sequence[np.ndarray]]
TIERS = ("cache", "ddr", "ssd", "frozen")


class Figure(NamedTuple):
    tier: str
    queries: int
    seconds: float
    dense_seconds: float
    speedup: dict[str, float]


def _dense(rows: np.ndarray, k: int, stack: contextlib.ExitStack) -> Search:
    with tf.Graph().as_default():
        start, queries = (tf.placeholder(tf.float32, [n, rows.shape[1]]) for n in (len(rows), None))
        variable = tf.Variable(start, use_resource=True)
        best = tf.math.top_k(tf.matmul(queries, variable, transpose_b=True), k)
        session = stack.enter_context(contextlib.closing(tf.Session()))
        session.run(variable.initializer, {start: rows})
    return session.make_callable(list(best), [queries])


def _table(rows: np.ndarray, k: int, tier: str, stack: contextlib.ExitStack) -> Search:
    (count, dim), folder = rows.shape, stack.enter_context(tempfile.TemporaryDirectory(dir="."))
    sizes: dict[str, Any] = {"device_vocabulary_size": count}
    if tier == "ssd":
        sizes = {"host_vocabulary_size": 1, "ssd_vocabulary_size": count, "ssd_data_path": folder}
    with tf.Graph().as_default():
        table = create_table(tf.int64, dim, "items", tf.zeros_initializer(), **sizes)
        keys, values = tf.placeholder(tf.int64, [None]), tf.placeholder(tf.float32, [None, dim])
        cached = sparse_lookup(table, keys, is_grad=False)
        assigned, (scores, best) = table.assign(keys, values), table.top_k(values, k)
        start_asc_pipeline()
        session = stack.enter_context(contextlib.closing(tf.Session()))
        session.run(tf.global_variables_initializer())
        session.run(assigned, {keys: np.arange(count), values: rows})
        if tier == "cache":
            for part in np.array_split(np.random.RandomState(0).permutation(count), 16):
                session.run(cached, {keys: part})
        if tier != "frozen":
            if table.stats()[f"{tier}_keys"] < 0.9 * count:
                raise RuntimeError(f"The rows are not in the {tier} tier: {table.stats()}")
            return session.make_callable([scores, best], [values])
        outputs = {"scores": scores, "keys": best}
        tf.saved_model.simple_save(session, f"{folder}/export", {"queries": values}, outputs)
    freeze(f"{folder}/export", f"{folder}/frozen")
    server = stack.enter_context(contextlib.closing(tf.Session(graph=tf.Graph())))
    with server.graph.as_default():
        tf.saved_model.load(server, ["serve"], f"{folder}/frozen")
    return server.make_callable([scores.name, best.name], [values.name])


def figures(
    count: int, dim: int, k: int, tiers: Sequence[str], queries: Sequence[int], rounds: int
) -> Iterator[Figure]:
    """The two take turns in each round, after a first call that checks their results."""
    random = np.random.default_rng(0)
    rows = random.standard_normal((count, dim), np.float32)
    for tier in tiers:
        with contextlib.ExitStack() as stack:
            searches = _table(rows, k, tier, stack), _dense(rows, k, stack)
            for number in queries:
                asked = random.standard_normal((number, dim), np.float32)
                (scores, keys), (dense_scores, dense_keys) = (each(asked) for each in searches)
                np.testing.assert_allclose(scores, dense_scores, rtol=1e-4, atol=1e-4)
                if np.mean(keys == dense_keys) < 0.98:  # Rounding may swap close neighbours.
                    raise RuntimeError("The table and the variable found different keys.")
                own, dense = zip(*(_round(searches, asked) for _ in range(rounds)))
                speedup = workload.ratio(dense, own)
                yield Figure(
                    tier, number, statistics.median(own), statistics.median(dense), speedup
                )


def _round(searches: Sequence[Search], queries: np.ndarray) -> list[float]:
    return [workload.seconds(search, queries) for search in searches]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--k", type=int, default=100)
    parser.add_argument("--tiers", nargs="+", choices=TIERS, default=TIERS[:1])
    parser.add_argument("--queries", nargs="+", type=int, default=[1, 32, 256])
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    print(f"{given.rows:,} rows of dim {given.dim}, k={given.k}, on {workload.hardware()}")
    print(f"{'rows in':<8}{'queries':>8}{'top_k ms':>10}{'dense ms':>10}  times as fast (range)")
    for each in figures(given.rows, given.dim, given.k, given.tiers, given.queries, given.rounds):
        times = f"{1e3 * each.seconds:>10.1f}{1e3 * each.dense_seconds:>10.1f}"
        speedup = "{median:.2f} ({low:.2f} to {high:.2f})".format(**each.speedup)
        print(f"{each.tier:<8}{each.queries:>8}{times}  {speedup}", flush=True)


if __name__ == "__main__":
    main()

"""Times the rewrite itself, and a step with and without it.

python -m tools.bench_rewrite scaling   # 60 lookups, against ten times that
python -m tools.bench_rewrite diamonds  # a chain of 1,000 diamonds
python -m tools.bench_rewrite overlap   # heavy string preprocessing; it needs two idle cores
"""

from __future__ import annotations

import argparse
import gc
import logging
import statistics
import time
from typing import Any, Callable

import numpy as np

from mx_rec.compat import tf
from mx_rec.core.asc.manager import start_asc_pipeline
from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.log import logger
from mx_rec.optimizers import adagrad
from mx_rec.util.initialize import init
from tools import workload

LOOKUPS_PER_TABLE = 10
BATCH, FIELDS, DIM = 1024, 8, 16


def seconds(action: Callable[..., object], *arguments: Any) -> float:
    gc.collect()
    return workload.seconds(action, *arguments)


def new_table(name: str, rows: int = 1000) -> Any:
    return create_table(tf.int64, DIM, name, tf.random_normal_initializer(), rows)


def next_batch(element: Any) -> Any:
    return tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensors(element).repeat()).get_next()


def sparse_update(loss: tf.Tensor, tables: list[Any]) -> tf.Operation:
    variables = [table.variable for table in tables]
    return adagrad.create_hash_optimizer(0.01).minimize(loss, var_list=variables)


def wide_model(lookups: int) -> None:
    """About 100 ops for each lookup, over half of them before its keys."""
    batch = next_batch({f"f{i}": np.arange(4) for i in range(lookups)})
    tables = [new_table(f"t{i}") for i in range(-(-lookups // LOOKUPS_PER_TABLE))]
    losses = []
    for i in range(lookups):
        keys = batch[f"f{i}"]
        for _ in range(11):
            keys = (keys * 3 + 1) % 997
        losses.append(tf.nn.l2_loss(sparse_lookup(tables[i // LOOKUPS_PER_TABLE], keys)))
    sparse_update(tf.add_n(losses), tables)


def diamond_model(diamonds: int) -> None:
    keys = next_batch(np.arange(4))
    for _ in range(diamonds):
        keys = tf.maximum(tf.abs(keys), tf.negative(keys))
    table = new_table("t")
    sparse_update(tf.nn.l2_loss(sparse_lookup(table, keys)), [table])


def time_rewrite(model: Callable[[int], None], size: int, repeats: int) -> float:
    builds, rewrites = [], []
    for _ in range(repeats):
        with tf.Graph().as_default() as graph:
            builds.append(seconds(model, size))
            ops = len(graph.get_operations())
            rewrites.append(seconds(modify_graph_and_start_emb_cache))
            if not all(r.is_prepared_ahead for r in modify_graph_and_start_emb_cache().lookups):
                raise SystemExit("The rewrite did not move the lookups.")
    build, rewrite = statistics.median(builds), statistics.median(rewrites)
    print(
        f"{model.__name__}({size}): {ops} ops, built in {build:.3f} s, rewritten in {rewrite:.3f} s "
        f"({rewrite / build:.2f} of the build)"
    )
    return rewrite


def scaling(options: argparse.Namespace) -> None:
    small = time_rewrite(wide_model, options.lookups, options.repeats)
    large = time_rewrite(wide_model, 10 * options.lookups, options.repeats)
    print(f"Ten times the graph takes {large / small:.1f} times as long.")


def diamonds(options: argparse.Namespace) -> None:
    time_rewrite(diamond_model, 1000, options.repeats)


def step_ms(options: argparse.Namespace, has_text: bool, has_model: bool, moves: bool) -> float:
    ids = np.random.RandomState(0).zipf(1.2, (BATCH, FIELDS)) % 100_000
    with tf.Graph().as_default():
        keys = next_batch(ids.astype(str) if has_text else ids)
        if has_text:
            for digit in range(options.text_passes):
                keys = tf.strings.regex_replace(keys, f"{digit % 10}+", f"<{digit % 10}>")
            keys = tf.strings.to_hash_bucket_fast(keys, 2**40)
        table = new_table("t", 100_000)
        hidden = tf.reshape(sparse_lookup(table, keys, is_grad=has_model), [BATCH, FIELDS * DIM])
        if has_model:
            for layer in range(options.layers):
                weights = tf.get_variable(f"w{layer}", [FIELDS * DIM] * 2)
                hidden = tf.tanh(tf.matmul(hidden, weights))
            step = sparse_update(tf.reduce_mean(hidden**2), [table])
        else:
            step = hidden.op
        (modify_graph_and_start_emb_cache if moves else start_asc_pipeline)()
        # One core for the step. The pipeline has a thread of its own.
        config = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
        with tf.Session(config=config) as session:
            session.run(tf.global_variables_initializer())
            run = session.make_callable(step)
            for _ in range(20):  # Also drains what was prefetched while the session started.
                run()
            start = time.perf_counter()
            for _ in range(options.steps):
                run()
            return 1000 * (time.perf_counter() - start) / options.steps


def overlap(options: argparse.Namespace) -> None:
    init(engine_threads=1, pipeline_threads=1)
    cases = {
        "pipeline alone": (True, False, True),
        "model alone": (False, True, True),
        "rewrite off": (True, True, False),
        "rewrite on": (True, True, True),
    }
    rounds = [[step_ms(options, *case) for case in cases.values()] for _ in range(options.repeats)]
    pipeline, model, off, on = medians = np.median(rounds, axis=0)
    for name, median in zip(cases, medians):
        print(f"{name}: {median:.2f} ms a step")
    print(
        f"With the rewrite a step takes {on / max(pipeline, model):.2f} times the longer of the "
        f"pipeline and the model, and {on / off:.2f} times as long as without it."
    )


def main() -> None:
    benchmarks = {run.__name__: run for run in (scaling, diamonds, overlap)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--repeats", type=int, default=3, help="the median of these is shown")
    parser.add_argument("--lookups", type=int, default=60, help="scaling: in the smaller graph")
    parser.add_argument("--steps", type=int, default=200, help="overlap: timed steps")
    parser.add_argument("--text-passes", type=int, default=4, help="overlap: regex passes")
    parser.add_argument("--layers", type=int, default=8, help="overlap: dense layers")
    options = parser.parse_args()
    logger.setLevel(logging.WARNING)
    benchmarks[options.benchmark](options)


if __name__ == "__main__":
    main()

"""A factorization machine, written as programs for Rec SDK are. Start it with `mx-rec run`.

It imports Huawei's plug-in, names its keys with FeatureSpecs, and makes ten steps in each run.
"""

# Such programs take the plug-in's names with a star import, which no checker can follow.
# ruff: noqa: F403, F405
# mypy: disable-error-code="name-defined"
from __future__ import annotations

import argparse
import math
import os
import zlib

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import flags as shared_flags
import numpy as np
import ratings
import tensorflow
from tqdm import trange

try:
    if tensorflow.__version__.startswith("1."):
        from npu_bridge.npu_init import *
    else:
        from npu_device.compat.v1.npu_init import *
except ModuleNotFoundError as error:
    raise SystemExit(f"error: {error}. Start this example with `mx-rec run`.") from None

# After the star import, which brings a `tf` of its own.
import tensorflow.compat.v1 as tf

from mx_rec.core.asc import FeatureSpec, get_asc_insert_func, start_asc_pipeline
from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.core.table import Table
from mx_rec.optimizers.adagrad import create_hash_optimizer
from mx_rec.util.initialize import init, terminate_config_initializer
from mx_rec.util.variable import get_dense_and_sparse_variable
from rec_sdk_common.communication.hccl.hccl_info import get_rank_id, get_rank_size

FACTORS = 8
NO_GENRE = -1  # Every table reads this key as zeros, and never stores it.
SPECS = [FeatureSpec(name) for name in ("users", "movies", "genres")]


def parse_flags() -> argparse.Namespace:
    parser = shared_flags.parser(__doc__, cache_rows=1024)
    add = parser.add_argument
    add("--model-dir", metavar="DIR", help="keep checkpoints here, and resume from them")
    add("--mixed", action="store_true", help="mixed mode, and one step a run")
    flags = parser.parse_args()
    flags.iterations = 1 if flags.mixed else 10
    return flags


def session_config(flags: argparse.Namespace) -> tf.ConfigProto:
    config = tf.ConfigProto()
    options = config.graph_options.rewrite_options
    options.remapping = options.memory_optimization = RewriterConfig.OFF
    settings = options.custom_optimizers.add(name="NpuOptimizer").parameter_map
    settings["use_off_line"].b = True
    settings["mix_compile_mode"].b = flags.mixed
    settings["enable_data_pre_proc"].b = not flags.mixed
    settings["iterations_per_loop"].i = flags.iterations
    return config


def examples_of(log: ratings.Log) -> tf.data.Dataset:
    """A FeatureSpec names a dense tensor of integers, so genres are hashed and padded."""
    names = [list(filter(None, joined.split("|"))) for joined in log["genres"]]
    genres = np.full((len(names), max(1, *map(len, names))), NO_GENRE, np.int64)
    for row, listed in zip(genres, names):
        row[: len(listed)] = [zlib.crc32(name.encode()) for name in listed]
    users, movies = (log[name].astype(np.int64) for name in ("user", "movie"))
    columns = {"users": users, "movies": movies, "genres": genres, "liked": log["liked"]}
    return tf.data.Dataset.from_tensor_slices(columns)


def own_share(batch: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    return {name: column[get_rank_id() :: get_rank_size()] for name, column in batch.items()}


def iterator_of(batches: tf.data.Dataset, is_training: bool, dump: bool) -> tf.data.Iterator:
    insert = get_asc_insert_func(tgt_key_specs=SPECS, is_training=is_training, dump_graph=dump)
    return tf.data.make_initializable_iterator(batches.map(insert).prefetch(10))


def logits_of(batch: dict[str, tf.Tensor], tables: list[Table], is_train: bool) -> tf.Tensor:
    # A row is a bias and then the factors.
    user, movie, genres = (
        sparse_lookup(table, spec, is_train=is_train, batch=batch)
        for table, spec in zip(tables, SPECS)
    )
    count = tf.count_nonzero(batch["genres"] - NO_GENRE, 1, keepdims=True, dtype=tf.float32)
    item = movie + tf.reduce_sum(genres, axis=1) / tf.maximum(count, 1)
    with tf.variable_scope("score", reuse=tf.AUTO_REUSE):
        bias = tf.get_variable("bias", initializer=0.0)
        weights = tf.get_variable("factor_weights", initializer=[0.25] * FACTORS)
    return bias + user[:, 0] + item[:, 0] + tf.reduce_sum(weights * user[:, 1:] * item[:, 1:], 1)


def train_op_of(total_loss: tf.Tensor) -> tf.Operation:
    dense, sparse = get_dense_and_sparse_variable()
    gradients = tf.gradients(total_loss, dense + sparse)
    # A table's gradient finds the rank that owns each row. A dense one must be summed by hand.
    summed = gradients[: len(dense)]
    if get_rank_size() > 1:
        summed = [hccl_ops.allreduce(gradient, "sum") for gradient in summed]
    step = tf.train.get_or_create_global_step()
    return tf.group(
        tf.train.AdagradOptimizer(0.01).apply_gradients(zip(summed, dense), step),
        create_hash_optimizer(0.3).apply_gradients(zip(gradients[len(dense) :], sparse)),
    )


def run(flags: argparse.Namespace) -> None:
    is_first = get_rank_id() == 0
    train, test = ratings.load(flags.data, flags.rows, flags.liked_from, is_quiet=not is_first)
    checkpoint = flags.model_dir and tf.train.latest_checkpoint(flags.model_dir)
    done = int(tf.train.load_variable(checkpoint, "global_step")) if checkpoint else 0
    steps = flags.epochs * len(train["liked"]) / flags.batch_size

    init(use_dynamic=True)
    start = tf.random_normal_initializer(stddev=0.01, seed=0)
    sizes = {
        "device_vocabulary_size": flags.cache_rows,
        "host_vocabulary_size": max(flags.cache_rows, 10_000_000),
    }
    tables = [create_table(tf.int64, 1 + FACTORS, spec.name, start, **sizes) for spec in SPECS]

    batches = examples_of(train).repeat().batch(flags.batch_size).skip(done).map(own_share)
    train_iterator = iterator_of(batches, is_training=True, dump=flags.dump_graph and is_first)
    batch = train_iterator.get_next()
    logits = logits_of(batch, tables, is_train=True)
    losses = tf.nn.sigmoid_cross_entropy_with_logits(labels=batch["liked"], logits=logits)
    loss, train_op = tf.reduce_mean(losses), train_op_of(tf.reduce_sum(losses))

    batches = examples_of(test).batch(flags.batch_size)
    test_iterator = iterator_of(batches, is_training=False, dump=False)
    batch = test_iterator.get_next()
    probability = tf.sigmoid(logits_of(batch, tables, is_train=False))
    auc, update_auc = tf.metrics.auc(batch["liked"], probability, num_thresholds=1000)

    start_asc_pipeline()
    saver = tf.train.Saver()
    with tf.Session(config=session_config(flags)) as session:
        if checkpoint:
            saver.restore(session, checkpoint)
        else:
            session.run(tf.global_variables_initializer())
        session.run(tf.local_variables_initializer())
        session.run(train_iterator.initializer)
        train_op = util.set_iteration_per_loop(session, train_op, flags.iterations)
        runs = max(0, math.ceil((steps - done) / flags.iterations))
        with trange(runs, desc="training", unit="run", disable=not is_first) as progress:
            for _ in progress:
                progress.set_postfix(loss=f"{session.run([loss, train_op])[0]:.3f}", refresh=False)
        step = session.run(tf.train.get_global_step())
        if flags.model_dir and runs:
            os.makedirs(flags.model_dir, exist_ok=True)
            saver.save(session, os.path.join(flags.model_dir, "model"), step)

        session.run(test_iterator.initializer)
        for _ in range(math.ceil(len(test["liked"]) / flags.batch_size)):
            session.run(update_auc)
        if is_first:
            print(f"{runs} runs, from step {done} to step {step}")
            print(f"auc={session.run(auc):.4f}")
    terminate_config_initializer()


def main() -> None:
    flags = parse_flags()
    tf.disable_eager_execution()
    tf.logging.set_verbosity(tf.logging.ERROR)
    try:
        run(flags)
    except (ValueError, OSError, tf.errors.OpError) as error:
        raise SystemExit(f"error: {getattr(error, 'message', error)}") from None


if __name__ == "__main__":
    main()

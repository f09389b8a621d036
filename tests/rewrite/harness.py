"""Runs one model with and without the rewrite."""

from types import SimpleNamespace

import numpy as np

from mx_rec.compat import tf
from mx_rec.core.asc.manager import start_asc_pipeline
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.optimizers import adagrad
from mx_rec.util.variable import get_dense_and_sparse_variable
from tests.support.models import initialized_session, loss_of, make_table

ROWS, BATCH = 22, 4  # So the last batch is short.
STEPS = 6


def columns(seed=0):
    random = np.random.RandomState(seed)
    ids = random.randint(0, 200, ROWS).astype(np.int64)
    words = [" ".join(f"w{w}" for w in random.randint(0, 9, random.randint(4))) for _ in ids]
    return {
        "id": ids,
        "text": ids.astype(str).astype(object),
        "words": np.array(words, object),
        "row": np.arange(ROWS, dtype=np.int64),
    }


def dataset(seed=0):
    return tf.data.Dataset.from_tensor_slices(columns(seed)).batch(BATCH)


def one_shot_batch(data=None):
    return tf.data.make_one_shot_iterator(dataset() if data is None else data).get_next()


def parsed(batch):
    return tf.strings.to_number(batch["text"], tf.int64, name="parse")


def vocabulary(words):
    values = np.arange(len(words), dtype=np.int64)
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(words, values), 99)


def train_op(loss):
    dense, sparse = get_dense_and_sparse_variable()
    gradients = tf.gradients(loss, dense + sparse)
    updates = [
        adagrad.create_hash_optimizer(0.1).apply_gradients(zip(gradients[len(dense) :], sparse))
    ]
    if dense:
        parts = [part for part in tf.nest.flatten(gradients, True) if part is not None]
        with tf.control_dependencies([loss, *parts]):
            descent = tf.train.GradientDescentOptimizer(0.01)
            updates.append(descent.apply_gradients(zip(gradients, dense)))
    return tf.group(*updates, tf.train.get_or_create_global_step().assign_add(1))


def trained(*keys):
    """Fetches that train a new table on these keys."""
    table = make_table(tier="ddr", device_vocabulary_size=128)
    rows = [sparse_lookup(table, ids) for ids in keys]
    return {"rows": rows, "train": train_op(tf.add_n([loss_of(part) for part in rows]))}


def started(moves):
    """The report, if any, and a session that is ready but for its iterators."""
    report = modify_graph_and_start_emb_cache() if moves else start_asc_pipeline()
    session = initialized_session()
    session.run(tf.tables_initializer())
    return report, session


def drain(session, fetches, feed=None):
    results = []
    for _ in range(100):
        try:
            results.append(session.run(fetches, feed))
        except tf.errors.OutOfRangeError:
            return results
    raise AssertionError("the input does not end")


def executed(session, fetches, feed=None):
    """The names and types of the ops in the graph that one step really runs."""
    metadata = tf.RunMetadata()
    session.run(fetches, feed, tf.RunOptions(output_partition_graphs=True), metadata)
    return {node.name: node.op for part in metadata.partition_graphs for node in part.node}


def assert_same(left, right):
    left, right = tf.nest.flatten(left), tf.nest.flatten(right)
    assert len(left) == len(right)
    for one, other in zip(left, right):
        np.testing.assert_array_equal(one, other)


def both_ways(build, run=drain):
    """Checks that the rewrite changes no bit of `run(session, build())`. Gives its outcome."""
    results = []
    for moves in (False, True):
        with tf.Graph().as_default() as graph:
            tf.set_random_seed(1)
            built = build()
            report, session = started(moves)
            with session:
                results.append(run(session, built))
    assert results[0]
    assert_same(*results)
    return SimpleNamespace(
        report=report,
        graph=graph,
        results=results[1],
        moved={name for pipeline in report.pipelines for name in pipeline.moved},
        stayed={stay.op: stay for lookup in report.lookups for stay in lookup.stayed},
        is_ahead=[lookup.is_prepared_ahead for lookup in report.lookups],
    )

"""Where a row is kept never shows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from tests.support.models import (
    Model,
    initialized_session,
    loss_of,
    make_table,
    started_session,
    zipf_batches,
)
from tests.support.reference import OPTIMIZERS, ReferenceTable

KEYS = 5000
BATCHES = zipf_batches(steps=60, shape=(400,), keys=KEYS)
SIZES = {
    "cache": {"device_vocabulary_size": KEYS},
    "ddr": {"device_vocabulary_size": 400, "host_vocabulary_size": KEYS},
    "ssd": {
        "device_vocabulary_size": 400,
        "host_vocabulary_size": 200,
        "ssd_vocabulary_size": KEYS,
    },
    "capped ssd": {
        "device_vocabulary_size": 400,
        "ssd_vocabulary_size": KEYS,
        "max_ram_bytes": 250_000,
        "ssd_data_path": ["first", "second"],
    },
}


def _trained(sizes, optimizer, dim):
    with tf.Graph().as_default():
        model = Model(make_table(dim=dim, **SIZES[sizes]), optimizer)
        with started_session() as session:
            losses = model.train(session, BATCHES)
            return losses, model.read(session, range(KEYS)), model.table.stats()


@pytest.mark.parametrize("optimizer, dim", [("adagrad", 17), ("adam", 300)])
def test_every_tier_gives_the_same_bits(optimizer, dim):
    losses, rows, _ = _trained("cache", optimizer, dim)
    for sizes in ["ddr", "ssd", "capped ssd"]:
        other_losses, other_rows, stats = _trained(sizes, optimizer, dim)
        assert_array_equal(other_losses, losses)
        assert_array_equal(other_rows, rows)
        assert sizes == "ddr" or (stats["ssd_reads"] > 0 and stats["ssd_compacted"] > 0)


@pytest.mark.card
@pytest.mark.releases
def test_training_on_ssd_follows_the_formula():
    model = Model(make_table(dim=5, **SIZES["ssd"]), "ftrl")
    reference = ReferenceTable(model.table, "ftrl")
    with started_session() as session:
        losses = model.train(session, BATCHES[:20])
        assert_allclose(losses, [reference.train(keys) for keys in BATCHES[:20]], rtol=1e-3)
        assert_allclose(model.read(session), reference.read(np.arange(300)), atol=1e-3)
        stats = model.table.stats()
    assert stats["cache_keys"] + stats["ddr_keys"] + stats["ssd_keys"] == len(reference.rows)
    assert stats["ssd_hits"] > 0


@pytest.mark.parametrize(
    "first, second", [("ssd", "cache"), ("ddr", "capped ssd"), ("capped ssd", "ssd")]
)
def test_a_restore_into_other_tiers_changes_no_bit(first, second):
    losses, rows, _ = _trained("cache", "adam", 17)
    with tf.Graph().as_default():
        model = Model(make_table(dim=17, **SIZES[first]), "adam")
        with started_session() as session:
            model.train(session, BATCHES[:30])
            checkpoint = tf.train.Saver().save(session, "./model", write_meta_graph=False)
    model = Model(make_table(dim=17, **SIZES[second]), "adam")
    with started_session() as session:
        tf.train.Saver().restore(session, checkpoint)
        assert second == "cache" or model.table.stats()["ssd_keys"] > 1000
        assert_array_equal(model.train(session, BATCHES[30:]), losses[30:])
        assert_array_equal(model.read(session, range(KEYS)), rows)


@pytest.mark.card
def test_the_pipeline_reads_ahead_and_leaves_no_trace():
    losses, rows, _ = _trained("cache", "adagrad", 17)
    table = make_table(dim=17, **SIZES["ssd"])
    untrained = np.random.RandomState(0).randint(2 * KEYS, size=(5, 400))
    dataset = tf.data.Dataset.from_tensor_slices(np.concatenate([BATCHES, untrained]))
    iterator = tf.data.make_initializable_iterator(dataset)
    loss = loss_of(sparse_lookup(table, iterator.get_next()))
    step = OPTIMIZERS["adagrad"][0]().minimize(loss, var_list=[table.variable])
    read = sparse_lookup(table, np.arange(KEYS), is_train=False)
    modify_graph_and_start_emb_cache()
    with initialized_session() as session:
        session.run(iterator.initializer)
        assert_array_equal([session.run([loss, step])[0] for _ in BATCHES], losses)
        assert table.stats()["ssd_read_ahead_hits"] > 0
        assert_array_equal(session.run(read), rows)
    assert table.size() == len(np.unique(BATCHES))

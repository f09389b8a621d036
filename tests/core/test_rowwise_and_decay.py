"""Slots with one value a key, and decoupled weight decay."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.optimizers import adagrad, ftrl, lazy_adam, rowwise_adagrad, rowwise_adam
from tests.support.models import (
    Model,
    ids_placeholder,
    loss_of,
    make_table,
    started_session,
    zipf_batches,
)
from tests.support.reference import OPTIMIZERS, ReferenceTable, initial_rows

ALL_KEYS = np.arange(300)
MODULES = [adagrad, ftrl, lazy_adam, rowwise_adagrad, rowwise_adam]


@pytest.mark.gpu_path
def test_a_row_decays_at_the_plain_rate_and_then_follows_the_formula():
    rates = {"adagrad": 0.1, "adam": 0.01, "ftrl": 0.1, "rowwise_adagrad": 0.1}
    ids, decay, batches = ids_placeholder(), tf.placeholder(tf.float32, []), zipf_batches(8)
    steps, reads, references = [], [], []
    for name, rate in rates.items():
        table, (make, formula) = make_table(name, 5, "ddr"), OPTIMIZERS[name]
        loss = loss_of(sparse_lookup(table, ids))
        steps.append(make(weight_decay=decay).minimize(loss, var_list=[table]))
        reads.append(sparse_lookup(table, ALL_KEYS, is_train=False))
        references.append(ReferenceTable(table, name))
        references[-1].step = lambda w, *rest, f=formula, kept=1 - rate * 2: f(w * kept, *rest)
    with started_session() as session:
        for keys in batches:
            session.run(steps, {ids: keys, decay: 2})
        for name, rows, reference in zip(rates, session.run(reads), references):
            for keys in batches:
                reference.train(keys)
            assert_allclose(rows, reference.read(ALL_KEYS), atol=1e-5, err_msg=name)


@pytest.mark.card
@pytest.mark.smoke
@pytest.mark.parametrize("module", [rowwise_adagrad, rowwise_adam], ids=["adagrad", "adam"])
def test_with_a_zero_gradient_only_the_steps_rows_decay_by_the_schedule(module):
    table, ids, scale = make_table(), ids_placeholder(), tf.placeholder(tf.float32, [])
    optimizer = module.create_hash_optimizer(
        lambda step: 0.5 ** tf.cast(step, tf.float32), weight_decay=0.5
    )
    optimizer.skip_non_finite = True
    step = optimizer.minimize(scale * tf.reduce_sum(sparse_lookup(table, ids)))
    read = sparse_lookup(table, [1, 2, 3], is_train=False)
    with started_session() as session:
        for keys, value in [([1, 2, 2], 0), ([1, 2, 3], np.inf), ([2, -1, -1], 0)]:
            session.run(step, {ids: keys, scale: value})
        kept = [[0.5], [0.5 * 0.75], [1]]
        assert_allclose(session.run(read), initial_rows(table, [1, 2, 3]) * kept, rtol=1e-6)


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__.split(".")[-1])
def test_a_decay_of_zero_adds_no_op(module):
    def types(**decay):
        with tf.Graph().as_default() as graph:
            Model(optimizer=module.create_hash_optimizer(0.1, **decay))
        return [op.type for op in graph.get_operations()]

    assert types() == types(weight_decay=0) != types(weight_decay=0.1)


def test_merged_tables_have_each_their_own_sums():
    ids, batches = ids_placeholder(), zipf_batches(5)
    tables = [make_table(name, tier="ddr", enable_merge=True) for name in ("first", "second")]
    loss = loss_of(sparse_lookup(tables[0], ids)) + 9 * loss_of(sparse_lookup(tables[1], ids))
    step = rowwise_adagrad.create_hash_optimizer(0.1, 2.0, epsilon=0).minimize(loss)
    reads = [sparse_lookup(table, ALL_KEYS, is_train=False) for table in tables]
    with started_session() as session:
        for keys in batches:
            session.run(step, {ids: keys})
        results = session.run(reads)
    seen = np.unique(batches)
    for table, scale, rows in zip(tables, (1, 9), results):
        w, sums = initial_rows(table, ALL_KEYS).astype(np.float64), np.full([300, 1], 2.0)
        for keys in batches:
            g = scale * np.bincount(keys.ravel(), minlength=300)[:, None] * (w - 1)
            sums += np.mean(g * g, 1, keepdims=True)
            w -= 0.1 * g / np.sqrt(sums)
        assert_allclose(rows[seen], w[seen], atol=1e-5)


def test_a_rowwise_slot_has_one_column_and_resumes_with_the_same_bits():
    model, batches = Model(make_table(dim=6, tier="ssd"), "rowwise_adam"), zipf_batches(12)
    slots = [model.optimizer.get_slot(model.table.variable, name) for name in ("m", "v")]
    assert [slot.shape.as_list()[1] for slot in slots] == [6, 1]
    saver = tf.train.Saver()
    with started_session() as session:
        model.train(session, batches[:8])
        prefix = saver.save(session, "./model", write_meta_graph=False)
        model.train(session, batches[8:])
        uninterrupted = model.read(session)
        saver.restore(session, prefix)
        model.train(session, batches[8:])
        assert_array_equal(model.read(session), uninterrupted)


@pytest.mark.parametrize(
    ("module", "argument", "value"),
    [
        (rowwise_adagrad, "epsilon", 0),
        (rowwise_adagrad, "initial_accumulator_value", -1),
        (rowwise_adam, "beta2", 1),
        (adagrad, "weight_decay", -0.1),
        (ftrl, "weight_decay", np.nan),
    ],
)
def test_a_number_out_of_range_is_refused(module, argument, value):
    with pytest.raises(ValueError, match=f"{argument} must be"):
        module.create_hash_optimizer(0.1, **{argument: value})

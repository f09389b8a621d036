"""What programs for Rec SDK do, with the whole step on the emulated card."""

import numpy as np
import pytest

from mx_rec import emulator
from mx_rec.compat import tf
from mx_rec.core.asc import FeatureSpec, get_asc_insert_func, start_asc_pipeline
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph import OrphanLookupKeySlicerHook
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.util.initialize import init
from tests.backends.test_staged import BATCHES, reader_of
from tests.support.models import loss_of, make_table
from tests.support.reference import OPTIMIZERS, ReferenceTable
from tests.support.transports import TRANSPORTS

CARD = TRANSPORTS["acltdt"]


@pytest.fixture(autouse=True)
def card():
    with CARD.machine():
        yield


def started(*iterators):
    session = tf.Session(config=CARD.config())
    session.run(tf.global_variables_initializer())
    session.run([iterator.initializer for iterator in iterators])
    return session


def test_a_feature_spec_that_is_looked_up_twice_is_staged_and_counts_twice():
    init(**CARD.settings(swap="staged"))
    table, spec = make_table(), FeatureSpec("ids", "items", access_threshold=4)
    iterator = reader_of(BATCHES, get_asc_insert_func([spec, spec]))
    batch = iterator.get_next()
    rows = [sparse_lookup(table, spec, batch=batch, is_grad=False) for _ in range(2)]
    start_asc_pipeline()
    with started(iterator) as session:
        for _ in range(3):
            session.run(rows)
        assert table.size() == (np.bincount(BATCHES[:3].ravel()) >= 2).sum()


@pytest.mark.parametrize("is_dynamic", [True, False])
def test_keys_from_no_input_are_staged_with_the_datasets(is_dynamic):
    init(**CARD.settings(swap="staged", use_dynamic=is_dynamic))
    shared, alone, fixed = make_table(tier="ddr"), make_table("alone"), np.int64([1, 777])
    iterator, other = reader_of(BATCHES), reader_of(BATCHES)
    looked_up = [(shared, fixed), (shared, iterator.get_next()["ids"]), (alone, fixed)]
    loss = sum(loss_of(sparse_lookup(t, tf.identity(keys))) for t, keys in looked_up)
    train = OPTIMIZERS["adagrad"][0]().minimize(loss)
    read = [sparse_lookup(shared, k, is_train=False) for k in (fixed, other.get_next()["ids"])]
    OrphanLookupKeySlicerHook().begin()
    modify_graph_and_start_emb_cache()
    references = ReferenceTable(shared), ReferenceTable(alone)
    with started(iterator, other) as session, emulator.recording() as runs:
        for keys in BATCHES[:5]:
            wanted = references[0].train(np.append(fixed, keys)) + references[1].train(fixed)
            assert session.run([loss, train])[0] == pytest.approx(wanted, rel=1e-4)
        np.testing.assert_allclose(session.run(read)[0], references[0].read(fixed), atol=1e-5)
    assert all((run.launches, run.host_ops) == (1, {}) for run in runs)

"""Tables on the CPU backend, in a session whose dense model runs on a card."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mx_rec.compat import tf
from mx_rec.core.asc.manager import start_asc_pipeline
from mx_rec.core.embedding import sparse_lookup
from mx_rec.optimizers import gradient_descent
from mx_rec.util.initialize import init
from tests.emulator.support import session
from tests.support.models import ids_placeholder, make_table

COUNTED = {"access_threshold": 1}


def model():
    """Two groups that count, and so are ordered. Each step halves a row."""
    init(backend="cpu")
    table = make_table(dim=32, emb_initializer=tf.ones_initializer())
    left, right = ids_placeholder(), ids_placeholder()
    rows = [sparse_lookup(table, ids, access_and_evict_config=COUNTED) for ids in (left, right)]
    loss = tf.nn.l2_loss(rows[0]) + tf.nn.l2_loss(rows[1])
    with tf.control_dependencies([tf.tanh(loss)]):
        step = gradient_descent.create_hash_optimizer(0.5).minimize(loss)
    start_asc_pipeline()
    return [rows, step], {left: [1], right: [2]}


@pytest.mark.parametrize("grappler", [False, True])
def test_they_train_with_the_variables_on_the_host(grappler):
    step, feeds = model()
    with session(grappler=grappler, variable_placement=b"Host") as card:
        card.run(tf.global_variables_initializer())
        for expected in (1, 0.5, 0.25):
            assert_allclose(card.run(step, feeds)[0], np.full((2, 1, 32), expected))


def test_a_cache_that_the_card_has_taken_is_refused():
    step, feeds = model()
    with session() as card:
        card.run(tf.global_variables_initializer())
        with pytest.raises(tf.errors.FailedPreconditionError, match="variable_placement"):
            for _ in range(2):
                card.run(step, feeds)

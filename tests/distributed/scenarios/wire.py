"""How many bytes a step sends, and what 16-bit exchanges do to its numbers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec import distributed
from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.optimizers import gradient_descent
from mx_rec.util.initialize import init
from tests.distributed.scenarios import RANK, RANKS, scenario
from tests.support.card import emulated_card
from tests.support.models import Model, ids_placeholder, make_table, started_session
from tests.support.reference import initial_rows
from tests.support.rounding import nearest
from tools import workload
from tools.bench_ranks import modelled_bytes

KEYS = np.arange(200)


def bytes_of_a_step(model, keys):
    with started_session() as session:
        model.train(session, [keys])
        before = distributed.traffic()["bytes_sent"]
        model.train(session, [keys] * 3)
        return (distributed.traffic()["bytes_sent"] - before) / 3


@scenario(ranks=(2, 3, 4))
def the_bytes_of_a_step_are_as_the_model_says():
    keys = workload.scramble(np.arange(8000) * RANKS + RANK)
    measured = bytes_of_a_step(Model(make_table(dim=16, device_vocabulary_size=100_000)), keys)
    assert measured == pytest.approx(modelled_bytes(keys.size, 16, RANKS), rel=0.03)


@scenario(cases=[("sync",), ("async",)])
def bfloat16_halves_the_bytes_of_rows_and_gradients(mode):
    init(sync_mode=mode, exchange_dtype=tf.bfloat16, backend="cpu")
    model = Model(make_table(dim=64, device_vocabulary_size=100_000))
    keys = workload.scramble(np.arange(8000))
    with started_session() as session:
        before = distributed.traffic()["bytes_sent"]
        model.train(session, [keys])
        distributed.barrier()
        measured = distributed.traffic()["bytes_sent"] - before
    assert measured == pytest.approx(modelled_bytes(keys.size, 64, RANKS, 2, 2), rel=0.07)


@scenario(cases=[("float16", "bfloat16"), ("bfloat16", "float32")])
def a_16_bit_table_sends_its_rows_as_they_are_stored(value_dtype, exchange_dtype):
    init(exchange_dtype=exchange_dtype)
    model = Model(make_table(dim=33, device_vocabulary_size=100_000, value_dtype=value_dtype))
    keys = workload.scramble(np.arange(8000))
    with started_session() as session:
        before = distributed.traffic()["bytes_sent"]
        rows = session.run(model.rows, {model.ids: keys})
        measured = distributed.traffic()["bytes_sent"] - before
    assert_array_equal(rows, initial_rows(model.table, keys))
    assert measured == pytest.approx(modelled_bytes(keys.size, 34, RANKS, 2, 0), rel=0.03)


@scenario()
def a_small_key_that_is_not_admitted_takes_three_bytes():
    table = make_table(dim=16, device_vocabulary_size=100_000)
    model = Model(table, access_and_evict_config={"access_threshold": 100})
    # Two for the key, one for its count, and a bit each for its row and its gradient.
    assert bytes_of_a_step(model, np.arange(20_000)) == pytest.approx(10_000 * 3.25, rel=0.05)


@scenario(ranks=(2, 3), cases=[("sync", False), ("sync", True)], marks=["gpu_path"])
@scenario(cases=[("half_async", False)])
def bfloat16_rounds_rows_and_gradients_whoever_owns_them(mode, is_dp):
    backend = {} if mode == "sync" else {"backend": "cpu"}
    init(sync_mode=mode, exchange_dtype="bfloat16", **backend)
    table, ids = make_table(dim=5, is_dp=is_dp), ids_placeholder()
    gradients = np.random.RandomState(0).randn(RANKS, KEYS.size, 5).astype(np.float32)
    gradients[:, 0] = 0
    gradients[0, 0] = np.finfo(np.float32).max  # It would round to infinity.
    rows = sparse_lookup(table, ids, send_count=KEYS.size)
    step = gradient_descent.create_hash_optimizer(1.0).minimize(
        tf.reduce_sum(rows * gradients[RANK])
    )
    read = sparse_lookup(table, KEYS, is_train=False)
    start = initial_rows(table, KEYS)
    with started_session() as session:
        session.run(rows, {ids: KEYS})
        assert_array_equal(
            session.run(rows, {ids: KEYS}), start if is_dp else nearest(start, "bfloat16")
        )
        distributed.barrier()
        session.run(step, {ids: KEYS})
        distributed.barrier()
        trained = session.run(read)
    expected = start[1:] - nearest(gradients[:, 1:], "bfloat16").sum(0)
    assert_allclose(trained[1:], expected, rtol=1e-6, atol=1e-6)
    assert_allclose(trained[0], -gradients[0, 0], rtol=2**-7)


@scenario()
def what_cannot_round_its_exchanges_says_so():
    init(sync_mode="geo", exchange_dtype=tf.bfloat16, backend="cpu")
    with pytest.raises(ValueError, match=r"'geo'.*Leave exchange_dtype out"):
        make_table()
    with emulated_card(), tf.Graph().as_default():
        init(backend="ascend", exchange_dtype=tf.bfloat16)
        with pytest.raises(ValueError, match=r"HCCL.*Leave exchange_dtype out"):
            make_table()

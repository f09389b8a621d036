"""`max_ram_bytes` makes a table spill, or refuse a step, before the system would kill it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mx_rec.compat import tf
from mx_rec.util.initialize import init
from tests.support.models import Model, make_table, started_session

LIMIT = 1_000_000
BATCHES = np.arange(20_000).reshape(-1, 250)  # 5 MB, with dim 32 and one slot.


def _host_bytes(table):
    stats = table.stats()
    return stats["ddr_bytes"] + stats["index_bytes"]


def _capped(**sizes):
    return Model(make_table(dim=32, max_ram_bytes=LIMIT, device_vocabulary_size=250, **sizes))


@pytest.mark.parametrize("host_rows", [0, 10**6])
def test_with_ssd_it_spills(host_rows):
    model = _capped(host_vocabulary_size=host_rows, ssd_vocabulary_size=10**6)
    with started_session() as session:
        used = []
        for keys in BATCHES:
            model.train(session, [keys])
            used.append(_host_bytes(model.table))
        assert model.table.size() == BATCHES.size
    # Within one step the index may take a new 64 KiB segment, which the next step makes room for.
    assert 0.8 * LIMIT < np.median(used) <= LIMIT
    assert max(used) <= LIMIT + 2**16


def test_without_ssd_the_step_is_refused_and_nothing_is_lost():
    model = _capped(host_vocabulary_size=10**6)
    with started_session() as session:
        model.train(session, BATCHES[:1])
        first_rows = model.read(session, BATCHES[0])
        with pytest.raises(tf.errors.ResourceExhaustedError, match=r"'items'.*max_ram_bytes.*SSD"):
            model.train(session, BATCHES[1:])
        assert 0.8 * LIMIT < _host_bytes(model.table) < 1.1 * LIMIT
        assert_array_equal(model.read(session, BATCHES[0]), first_rows)
        model.train(session, BATCHES[:3])  # Keys that it has still train.


def test_an_index_that_outgrows_the_limit_is_refused_even_with_ssd():
    table = make_table(
        tier="ssd", device_vocabulary_size=250, ssd_vocabulary_size=10**6, max_ram_bytes=200_000
    )
    model = Model(table)
    with started_session() as session:
        with pytest.raises(tf.errors.ResourceExhaustedError, match="Raise max_ram_bytes, or evict"):
            model.train(session, BATCHES)
        assert model.read(session, BATCHES[0]).all()


@pytest.mark.parametrize("ssd_rows", [0, 1])
def test_an_unlimited_table_keeps_to_it(ssd_rows):
    init(use_dynamic_expansion=True)
    table = make_table(dim=4, ssd_vocabulary_size=ssd_rows, max_ram_bytes=45_000_000)
    model = Model(table, "adam")
    batches = np.arange(1_400_000).reshape(-1, 20_000)  # Its cache takes the first 2^20.
    with started_session() as session:
        if ssd_rows:
            model.train(session, batches)
            assert table.stats()["ssd_keys"] > 0
        else:
            with pytest.raises(tf.errors.ResourceExhaustedError, match="max_ram_bytes"):
                model.train(session, batches)
        assert table.size() > 2**20
        assert _host_bytes(table) < 1.05 * 45_000_000
        assert model.read(session, batches[:50, 0]).all()

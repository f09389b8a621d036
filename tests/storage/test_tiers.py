"""Where a row is kept never shows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec.compat import tf
from tests.support.models import Model, make_table, started_session, zipf_batches
from tests.support.reference import ReferenceTable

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

"""`top_k` in a frozen export."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec.compat import tf
from mx_rec.saver.freeze import freeze
from mx_rec.saver.freezing import search as frozen_search
from tests.serving.support import KEYS, export, rows_for, serve, serve_without_mx_rec
from tests.support import search
from tests.support.models import Model, initialized_session, make_table, started_session
from tests.support.search import assert_same, small_numbers


@pytest.mark.smoke
def test_blocks_keep_the_order_and_the_ties_of_a_live_table(monkeypatch):
    monkeypatch.setattr(frozen_search, "_BLOCK_VALUES", 64)
    keys = np.random.RandomState(0).permutation(np.union1d(KEYS, np.arange(300)))
    rows = small_numbers(len(keys), 4)
    rows[:3, 0] = np.nan, np.inf, -np.inf
    model, unused = Model(make_table(tier="ssd")), make_table("empty")
    queries, k = tf.placeholder(tf.float32, [None, None, 4]), tf.placeholder(tf.int32, [])
    scores, best = model.table.top_k(queries, k)
    outputs = {"scores": scores, "keys": best, "none": unused.top_k(queries, 1)[1]}
    filled = model.table.assign(keys, rows)
    with started_session() as session:
        session.run(filled)
        export(session, {"queries": queries, "k": k}, outputs)
    freeze("export", "frozen")
    given = small_numbers(2, 5, 4, seed=1)
    feeds = [{"queries": given, "k": np.int32(count)} for count in (1, 70, 400)]
    feeds.append({"queries": given[:0], "k": np.int32(0)})
    served = serve_without_mx_rec([("frozen", ["serve"], "serving_default", f) for f in feeds])
    for feed, by_loader in zip(feeds, served):
        for got in by_loader:
            expected = search.top_k(keys, rows, feed["queries"], feed["k"])
            assert_same([got["scores"], got["keys"]], expected)
            assert_array_equal(got["none"], np.full((len(feed["queries"]), 5, 1), -1))
    with pytest.raises(tf.errors.InvalidArgumentError, match="top_k of table"):
        serve("frozen", {"queries": given, "k": -1})


@pytest.mark.releases
def test_a_search_inside_a_loop_over_rounded_rows(control_flow):
    table, start = make_table(), tf.placeholder(tf.float32, [4])
    keys, rows = np.arange(50), rows_for(range(50))

    def turn(i, total):
        return i + 1, total + table.top_k(start + tf.cast(i, tf.float32), 2)[0]

    _, total = tf.while_loop(lambda i, _: i < 3, turn, [0, tf.zeros([2])])
    filled = table.assign(keys, rows)
    with initialized_session() as session:
        session.run(filled)
        export(session, {"start": start}, {"total": total})
    freeze("export", "frozen", float16=True)
    expected = search.top_k(keys, rows.astype(np.float16), rows[0] + np.arange(3)[:, None], 2)[0]
    assert_allclose(serve("frozen", {"start": rows[0]})["total"], expected.sum(0), rtol=1e-5)

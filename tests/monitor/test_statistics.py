import logging

import numpy as np
import pytest

from mx_rec.compat import tf
from mx_rec.monitor import StatisticsHook
from tests.monitor.support import hooked_session, summaries
from tests.support import models


@pytest.mark.parametrize("tier", models.TIERS)
def test_the_figures_add_up(tier, tmp_path):
    model, batches = models.Model(models.make_table(tier=tier)), models.zipf_batches(25)
    with hooked_session(StatisticsHook(10, tmp_path)) as session:
        model.train(session, batches)
        stats = model.table.stats()
    figures = {tag.split("/")[-1]: values for tag, values in summaries(tmp_path).items()}
    assert {name: figures[name][25] for name in stats} == pytest.approx(stats)
    for first, last in ((0, 10), (10, 20), (20, 25)):
        seen = len(np.unique(batches[:last]))
        looked_up = sum(len(np.unique(batch)) for batch in batches[first:last])
        new = seen - len(np.unique(batches[:first]))
        by_tier = {
            what: [figures[f"{t}_{what}"][last] for t in models.TIERS]
            for what in ("keys", "hit_rate")
        }
        assert figures["keys"][last] == figures["admitted"][last] == sum(by_tier["keys"]) == seen
        assert sum(by_tier["hit_rate"]) == pytest.approx(1 - new / looked_up)
        assert figures["cache_bytes"][last] == figures["cache_keys"][last] * 4 * 2 * 4
    assert figures[f"{tier}_hit_rate"][25] > 0 and figures[f"{tier}_bytes"][25] > 0
    assert (stats["swapped_out"] > 0) == (tier != "cache")


def test_the_log_line(caplog):
    caplog.set_level(logging.INFO, "mx_rec")
    model = models.Model(access_and_evict_config={"access_threshold": 2})
    train = [model.train_op, tf.assign_add(tf.train.get_or_create_global_step(), 50)]
    with hooked_session(StatisticsHook(2)) as session:
        for keys in ([1, 1, 2], [1, 3]):
            session.run(train, {model.ids: keys})
    assert [line for line in caplog.messages if line.startswith("Step")] == [
        "Step 100, table 'items': 1 keys; cache 1 (0.0 MiB, 25.0% hits); "
        "in 2 steps 1 admitted, 2 rejected, 0 swapped out, 0 evicted."
    ]


def test_rates_survive_an_emptied_table_and_runs_that_only_read(tmp_path):
    model, empty = models.Model(), tf.global_variables_initializer()
    with hooked_session(StatisticsHook(3, tmp_path)) as session:
        model.train(session, [[1]] * 3)
        session.run(empty)
        model.train(session, [[1]] * 2)
        model.read(session)
    assert summaries(tmp_path)["mx_rec/items/cache_hit_rate"] == pytest.approx({3: 2 / 3, 6: 1 / 2})


@pytest.mark.parametrize("arguments", [{"every_n_steps": 0}, {"output_dir": 3}, {"output_dir": ""}])
def test_a_bad_argument_is_named(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        StatisticsHook(**arguments)

"""Operations on a live table whose swaps are planned ahead of the step."""

import numpy as np
import pytest

from mx_rec.util.initialize import init
from tests.backends.test_staged import BATCHES, Job, on
from tests.core.test_live import QUERIES, Live
from tests.serving.support import rows_for
from tests.support import search
from tests.support.reference import ReferenceTable


@on()
def test_a_plan_made_ahead_gives_way_to_changes(transport):
    init(**transport.settings(swap="staged"))
    job = Job()
    live, reference = Live(job.table), ReferenceTable(job.table)
    with job.open(transport.config()) as session:
        for step in range(8):
            assert job.train(1) == [pytest.approx(reference.train(BATCHES[step]), rel=1e-4)]
            # Some are in the cache, and some are in the next step's plan.
            keys = np.unique(BATCHES[step : step + 2, 0])
            if step % 3 == 0:
                live.assign(session, keys, rows_for(keys))
                reference.rows.update(zip(keys.tolist(), rows_for(keys)))
            elif step % 3 == 1:
                live.remove(session, keys)
                for key in keys.tolist():
                    reference.rows.pop(key, None), reference.slots.pop(key, None)
            keys, rows = session.run(live.exported)
            assert keys.tolist() == sorted(reference.rows)
            np.testing.assert_allclose(rows, reference.read(keys), atol=1e-5)
        best = live.top_k(session, QUERIES, 5)
        search.assert_same(best, search.top_k(keys, rows, QUERIES, 5))
        assert job.table.stats()["planned_ahead"] + job.table.stats()["planned_late"] == 8

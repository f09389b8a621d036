"""Memory, threads and open files stay flat over cycles of training, saving and evaluation."""

import itertools

from mx_rec.util.initialize import init
from tools import soak


def test_fifty_cycles_leave_nothing_behind(tmp_path):
    init(incremental_saves=2)
    rounds = soak.Job(tmp_path, batch=2048, steps=3).rounds(rounds_a_session=3)
    samples = list(itertools.islice(rounds, 51))
    rounds.close()
    assert soak.not_flat(samples) == []


def test_growth_is_noticed():
    samples = [dict.fromkeys(soak.SLACK, 100 + 10 * i) for i in range(9)]
    assert len(soak.not_flat(samples)) == len(soak.SLACK)

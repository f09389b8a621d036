"""Tables that keep strings, and tables that evict when they are full."""

import numpy as np
from numpy.testing import assert_array_equal

from mx_rec import distributed
from mx_rec.util.initialize import init
from tests.checkpoint.helpers import Job
from tests.core.test_strings import check_operations, operations
from tests.distributed.scenarios import RANK, mine, scenario
from tests.serving.test_saved_strings import written
from tests.support.models import zipf_batches
from tests.support.words import WordJob, saved_words, words_of

BATCHES = zipf_batches(12)
MODES = [("sync", False), ("sync", True), ("async", False), ("geo", False)]


def saved_by_rank_0(job, prefix):
    distributed.barrier()
    if RANK == 0:
        job.save(prefix)
    distributed.barrier()
    return saved_words(prefix)


@scenario(cases=MODES, marks=["gpu_path"])
def strings_reach_the_rank_that_admits_their_keys(mode, is_dp):
    init(sync_mode=mode, sync_every_steps=1, **({} if mode == "sync" else {"backend": "cpu"}))
    job = WordJob({"access_threshold": 2}, is_dp=is_dp, tier="ddr")
    job.train([*mine(words_of(BATCHES)), ["both", "only"][: 1 + RANK], [], [], []])
    keys, counts = np.unique(BATCHES, return_counts=True)
    expected = {b"both", *words_of(keys[counts > 1])}
    assert set(saved_by_rank_0(job, f"words-{mode}-{is_dp}/model")) == expected
    assert job.table.stats()["strings"] == job.table.size()
    job.session.close()


@scenario()
def strings_come_back_from_every_shard():
    job = WordJob(tier="ddr", more=operations)
    check_operations(job, lambda batch: mine([batch])[0], distributed.barrier)
    distributed.barrier()
    job.session.close()


@scenario(ranks=(3,))
def strings_are_restored_on_another_number_of_ranks():
    if RANK == 0:
        written("one_shard/model", list(words_of(range(100))))
    distributed.barrier()
    job = WordJob(dim=2).restore("one_shard/model").train([words_of([100 + RANK])])
    assert set(saved_by_rank_0(job, "three_shards/model")) == set(words_of(range(103)))
    job.session.close()


@scenario(cases=[(False,), (True,)])
def full_ranks_drop_the_same_keys_in_every_placement(is_dp):
    rows = []
    for host, ssd in [(80, 0), (50, 30)]:
        sizes = {"host_vocabulary_size": host, "ssd_vocabulary_size": ssd}
        job = Job(when_full="evict", is_dp=is_dp, device_vocabulary_size=32, **sizes)
        job.train(mine(zipf_batches(30)))
        distributed.barrier()
        rows.append(job.rows())
        assert job.table.stats()["evicted_when_full"] > 0
        distributed.barrier()
        job.session.close()
    assert_array_equal(*rows)


@scenario(cases=[("async",), ("geo",)])
def full_ranks_go_on_in_the_relaxed_modes(mode):
    init(sync_mode=mode, sync_every_steps=2, backend="cpu")
    job = WordJob(when_full="evict", device_vocabulary_size="auto", host_vocabulary_size=64)
    job.train(mine(words_of(zipf_batches(40))))
    assert 0 < len(saved_by_rank_0(job, f"full-{mode}/model")) <= 128
    assert job.table.stats()["evicted_when_full"] > 0
    job.session.close()

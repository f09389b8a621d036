"""`init`'s threads, queue size and affinity take effect."""

import json
import os
import time
from pathlib import Path

import numpy as np
import pytest

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph.hooks import LookupSubgraphSlicerHook
from mx_rec.util.initialize import init
from tests.monitor.support import hooked_session
from tests.monitor.test_profiler import profiled, slow_cut
from tests.support import models
from tests.support.waiting import wait_until

CPUS = sorted(os.sched_getaffinity(0))
needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="affinity cannot show on one CPU")


def calling(function, tensor, stateful=True):
    def call(value):
        function()
        return value

    return tf.reshape(tf.py_func(call, [tensor], tf.int64, stateful), [])


def lookup_of(on_read=lambda: None, in_cut=None):
    dataset = tf.data.Dataset.range(100).map(lambda key: calling(on_read, key))
    keys = tf.data.make_one_shot_iterator(dataset).get_next()
    keys = keys if in_cut is None else calling(in_cut, keys, stateful=False)
    return sparse_lookup(models.make_table(), keys, is_grad=False)


def threads_named(prefix):
    tasks = Path("/proc/self/task").iterdir()
    return [int(task.name) for task in tasks if name_of(task).startswith(prefix)]


def name_of(task):
    try:
        return (task / "comm").read_text()
    except OSError:
        return ""  # It has ended.


@pytest.mark.parametrize("size", [0, 2, 20])
def test_prefetch_batches_is_how_far_the_pipeline_runs_ahead(size):
    init(prefetch_batches=size)
    reads = []
    rows = lookup_of(lambda: reads.append(1))
    with hooked_session() as session:
        session.run(rows)
        wait_until(lambda: len(reads) >= 1 + size)
        time.sleep(0.1)
        assert len(reads) <= 1 + size + 2


def traced_cuts(**settings):
    """The trace of a pipeline whose cut is slow."""
    init(**settings)
    profiled(slow_cut(), runs=8, output_dir="out")
    return json.loads(Path("out/trace.rank-0.json").read_text())["traceEvents"]


@pytest.mark.parametrize("threads", [1, 3])
def test_prepare_threads_is_how_many_batches_are_cut_at_once(threads):
    events = traced_cuts(prepare_threads=threads, pipeline_threads=8)
    edges = sorted((e["ts"], 1 if e["ph"] == "b" else -1) for e in events if e["name"] == "cut")
    assert min(threads, 2) <= np.cumsum([change for _, change in edges]).max() <= threads


def test_pipeline_threads_gives_the_pipeline_a_pool_of_its_own():
    events = traced_cuts(prepare_threads=4, pipeline_threads=1)
    ahead, in_step = (
        {e["tid"] for e in events if e["name"] == name} for name in ("prepare", "swap")
    )
    assert len(ahead) == 1 and not ahead & in_step


@needs_two_cpus
def test_pipeline_cpus_holds_the_pipeline_and_not_the_step():
    init(pipeline_cpus=CPUS[-1:])
    seen = {"cut": [], "step": []}
    rows = lookup_of(in_cut=lambda: seen["cut"].append(sorted(os.sched_getaffinity(0))))
    step = calling(
        lambda: seen["step"].append(sorted(os.sched_getaffinity(0))),
        tf.size(rows + 1, out_type=tf.int64),
    )
    with hooked_session(LookupSubgraphSlicerHook(["PyFuncStateless"])) as session:
        for _ in range(10):
            session.run([rows, step])
    assert seen["cut"][:10] == [CPUS[-1:]] * 10 and seen["step"] == [CPUS] * 10


@needs_two_cpus
@pytest.mark.cpu_backend
def test_engine_threads_and_their_cpus():
    init(engine_threads=4, engine_cpus=CPUS[-1:])
    rows = sparse_lookup(models.make_table(dim=256), np.zeros(20_000, np.int64), is_grad=False)

    def pinned_workers():
        session.run(rows.op)
        return [t for t in threads_named("mx_rec_worker") if os.sched_getaffinity(t) == {CPUS[-1]}]

    with models.started_session() as session:
        wait_until(lambda: len(pinned_workers()) >= 3)
    assert sorted(os.sched_getaffinity(0)) == CPUS

"""The hooks on two real ranks. Run as a program, this is one of them."""

import importlib.util
import time

import numpy as np
import pytest

from mx_rec.compat import tf
from mx_rec.distributed import barrier
from mx_rec.distributed.ranks import get_rank_id
from mx_rec.monitor import DumpHook, ProfilerHook, SilentFaultHook, StatisticsHook
from tests.distributed import jobs
from tests.monitor.support import Clock, FedGradients, hooked_session, summaries
from tests.monitor.test_dump import loaded
from tests.support import models


def test_two_ranks(tmp_path):
    if importlib.util.find_spec("mpi4py") is None or not jobs.launcher():
        pytest.skip("needs mpi4py and mpiexec")
    job = jobs.run(2, __name__, directory=tmp_path)
    assert job.returncode == 0, job.stdout
    first, second = (loaded(tmp_path / f"dump/step-4.rank-{r}.npz")["items"] for r in (0, 1))
    assert np.array_equal(first, second) and np.all(first != 0)
    held = [summaries(tmp_path / at)["mx_rec/items/keys"][5] for at in ("out", "out/rank-1")]
    assert sum(held) == 20 and min(held) > 0


def strikes_add_up_over_ranks():
    model, clock = FedGradients(), Clock()
    train, hook = model.apply(), SilentFaultHook(checksums=True, clock=clock)
    with hooked_session(hook) as session:
        for count, faulty in enumerate([0, 1, 0], 1):
            clock.minutes += 10
            barrier()
            session.run(train, model.feed(weights=np.nan if get_rank_id() == faulty else 1))
            deadline = time.monotonic() + 60
            while len(hook.events) < count and time.monotonic() < deadline:
                time.sleep(0.01)
                hook.check(session.raw_session())
            assert (hook.strikes, hook.is_verifying) == (count, count == 3)
    assert [event.rank for event in hook.events] == [0, 1, 0]


def a_rank_that_has_told_no_one_yet_refuses_the_save():
    model, hook = FedGradients(), SilentFaultHook("refuse_checkpoint")
    train, saver = model.apply(), tf.train.Saver()
    hook.begin()
    with models.started_session() as session:
        session.run(train, model.feed(weights=np.nan if get_rank_id() == 1 else 1))
        barrier()
        if get_rank_id() == 0:
            with pytest.raises(tf.errors.OpError, match=r"rank 1.*suspect state"):
                saver.save(session, "./model")
            assert tf.train.latest_checkpoint(".") is None
        barrier()
        hook.clear()
        barrier()
        if get_rank_id() == 0:
            assert saver.save(session, "./model")
        barrier()


def a_slow_peer_shows_as_exchange():
    model, profiler = models.Model(), ProfilerHook(skip_steps=1)
    hooks = [profiler, StatisticsHook(5, "out"), DumpHook("dump", [4], rows={"items": range(20)})]
    with hooked_session(*hooks) as session:
        for _ in range(5):
            time.sleep(0.4 * get_rank_id())
            model.train(session, [np.arange(20)])
    assert profiler.profile().bottleneck == ("exchange", "between")[get_rank_id()], (
        profiler.profile()
    )


if __name__ == "__main__":
    for scenario in (
        strikes_add_up_over_ranks,
        a_rank_that_has_told_no_one_yet_refuses_the_save,
        a_slow_peer_shows_as_exchange,
    ):
        with tf.Graph().as_default():
            scenario()
        barrier()

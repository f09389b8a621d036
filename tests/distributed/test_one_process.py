"""Without a launcher everything works, and nothing needs MPI."""

import sys

import numpy as np
import pytest

from mx_rec import distributed, util
from mx_rec.compat import tf
from mx_rec.distributed import gradient_queue, pubsub
from mx_rec.util.initialize import init
from mx_rec.util.tf_version_adapter import hccl_ops, npu_ops
from rec_sdk_common.util import tf_adapter
from tests.support.models import Model, initialized_session, started_session, zipf_batches
from tests.support.reference import ReferenceTable


def test_collectives_are_identities():
    x = tf.constant([1.0, 2.0])
    results = [hccl_ops.allreduce(x, "sum"), hccl_ops.allgather(x, 1), hccl_ops.broadcast(x, 0)]
    results += [*hccl_ops.broadcast([x], 0), *distributed.clip_by_global_norm([x], 9.0)[0]]
    with tf.Session() as session:
        np.testing.assert_allclose(session.run(results), [[1, 2]] * 5, rtol=1e-6)
    assert tf_adapter.hccl_ops is hccl_ops
    with pytest.raises(AttributeError, match="needs npu_bridge"):
        npu_ops.LARS  # noqa: B018


@pytest.mark.parametrize("every", [None, 2])
def test_the_dense_optimizer_is_its_inner_one(every):
    weight = tf.Variable(1.0)
    inner = tf.train.MomentumOptimizer(0.5, 0.0)
    optimizer = distributed.DistributedOptimizer(inner, "mean", every)
    steps = [optimizer.minimize(weight * 3), distributed.broadcast_variables()]
    assert optimizer.get_slot(weight, "momentum") is inner.get_slot(weight, "momentum")
    with initialized_session() as session:
        session.run(steps)
        assert session.run(weight) == -0.5


@pytest.mark.parametrize("mode", ["half_async", "async", "geo"])
def test_alone_a_relaxed_mode_is_exact_and_needs_no_mpi(mode, monkeypatch):
    """With no peer, nothing may wait in a queue. `scenarios.relaxed` has the modes at work."""
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    init(sync_mode=mode, sync_every_steps=100)
    model, batches = Model(optimizer="adam"), zipf_batches(5)
    reference = ReferenceTable(model.table, "adam")
    with started_session() as session:
        losses = model.train(session, batches)
        assert losses == pytest.approx([reference.train(keys) for keys in batches], rel=1e-5)
        np.testing.assert_allclose(model.read(session), reference.read(range(300)), atol=1e-5)
    distributed.barrier()
    pubsub.subscribe("topic", print)()
    assert not any(distributed.traffic().values())


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: hccl_ops.allreduce(1.0, "mean"), "must be one of"),
        (lambda: hccl_ops.allreduce("text", "sum"), "cannot send string"),
        (lambda: hccl_ops.allreduce(1.0, "sum", group="mine"), "only the group"),
        (lambda: hccl_ops.allgather([1.0], 8), "the job has 1 ranks"),
        (lambda: hccl_ops.broadcast([1.0], 1), "from 0 to 0"),
        (lambda: distributed.DistributedOptimizer("adam"), "wraps a tf"),
        (
            lambda: distributed.DistributedOptimizer(tf.train.AdamOptimizer(), "max"),
            "'sum'.+'mean'",
        ),
        (lambda: distributed.DistributedOptimizer(tf.train.AdamOptimizer(), "sum", 0), "least 1"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    "names",
    [
        ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
        [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    ],
)
def test_the_launcher_tells_the_rank(monkeypatch, names):
    for name, value in zip(names, "5814"):
        monkeypatch.setenv(name, value)
    getters = (util.get_rank_id, util.get_rank_size, util.get_device_id, util.get_local_rank_size)
    assert [get() for get in getters] == [5, 8, 1, 4]


@pytest.mark.parametrize(
    "name, value, message",
    [
        ("PMI_SIZE", "two", "PMI_SIZE is 'two'"),
        ("PMI_SIZE", "0", "from 1 on"),
        ("PMI_RANK", "3", "rank 3 of 1"),
        ("PMIX_RANK", "1", "does not tell the number of ranks"),
    ],
)
def test_a_bad_environment_is_named(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        util.get_rank_id()


def test_several_ranks_without_mpi4py_say_what_to_install(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError, match=r"mx_rec\[mpi\]"):
        Model()


@pytest.mark.parametrize("by_mean, expected", [(False, [4, 5]), (True, [2, 5])])
def test_queued_gradients_of_a_key_are_summed_or_averaged(by_mean, expected):
    """In a job, which gradients meet in the queue depends on timing."""
    as_is = gradient_queue.RowFormat("float32", 1)
    queued = [
        gradient_queue.Gradient(
            None, None, None, np.int64(keys), np.float32(values), by_mean, as_is
        )
        for keys, values in [([7], [[1]]), ([7, 9], [[3], [5]])]
    ]
    (keys,), (merged,) = gradient_queue._merged(queued, 1)
    assert keys.tolist() == [7, 9] and merged.ravel().tolist() == expected

"""One rank of a job of two that goes wrong in the way that its argument names."""

import importlib
import os
import signal
import sys
import time
from unittest import mock

RANK = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"])


def never_starts():
    import mpi4py

    from mx_rec.distributed import job

    # Loading MPI from a cold disk can outlast this timeout, and mpiexec ends a job only for a rank
    # that MPI has announced to it.
    mpi4py.rc(initialize=False)
    importlib.import_module("mpi4py.MPI")
    job.set_timeout(2)
    if RANK == 1:
        time.sleep(600)
    job.current()


def stopped_while_the_other_exits():
    from mx_rec.distributed import job

    job.current()
    job.set_timeout(1)
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGSTOP)


def stuck_while_staged():
    from mx_rec.compat import tf
    from mx_rec.distributed import job as jobs
    from tests.distributed.scenarios.staged import one_table, opened
    from tests.support.models import zipf_batches

    tf.disable_eager_execution()
    with opened("acltdt", one_table(), zipf_batches(4)) as job:
        job.session.run(job.step)
        jobs.set_timeout(1)
        if RANK == 1:
            time.sleep(600)
        job.session.run(job.step)


def train(fault):
    from mx_rec.compat import tf
    from mx_rec.distributed import barrier
    from mx_rec.native import engine
    from mx_rec.util.initialize import init
    from tests.support.models import Model, make_table, started_session, zipf_batches

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def write_and_die(*arguments, write=engine.write_shard):
        write(*arguments)
        die()

    tf.disable_eager_execution()
    is_faulty = RANK == 1
    if fault == "rounds_alone" and is_faulty:
        init(exchange_dtype=tf.bfloat16)
    model = Model(make_table(dim=8 if fault == "differs" and is_faulty else 4))
    with tf.control_dependencies([model.loss]):
        death = tf.numpy_function(die, [], [])
    saver, batches = tf.train.Saver(), zipf_batches(4)[:, RANK::2]
    session = started_session()
    model.train(session, batches[:2])
    if RANK == 0:
        saver.save(session, "./model", 2, write_meta_graph=False)
    barrier()
    if fault == "stuck":
        init(peer_timeout_seconds=1)
    if is_faulty:
        if fault == "killed_in_a_step":
            session.run(death, {model.ids: batches[2]})
        elif fault == "killed_in_a_save":
            mock.patch.object(engine, "write_shard", write_and_die).start()
        elif fault == "stuck":
            time.sleep(600)
        elif fault == "crashes":
            raise KeyError("no such feature")
        elif fault == "looks_up_alone":
            session.run(model.loss, {model.ids: batches[2]})
        elif fault == "leaves":
            return
    model.train(session, batches[2:])
    if RANK == 0:
        saver.save(session, "./model", 4, write_meta_graph=False)
    barrier()


if __name__ == "__main__":
    if sys.argv[1] in globals():
        globals()[sys.argv[1]]()
    else:
        train(sys.argv[1])

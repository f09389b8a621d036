"""Saves in full into the directory that it is given, restores that, and saves an increment."""

import atexit
import ctypes
import faulthandler
import sys

from mx_rec import distributed, files
from mx_rec.compat import tf
from mx_rec.util import get_rank_id, get_rank_size
from mx_rec.util.initialize import init
from tests.checkpoint.helpers import Job
from tests.support.models import zipf_batches

BATCHES = zipf_batches(12)

if __name__ == "__main__":
    faulthandler.enable()
    if get_rank_id() == 1:  # It is slow to exit, and is killed if rank 0 leaves without a word.
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        command = ctypes.c_void_p(libc.strdup(b"sleep 0.5; echo Rank 1 has ended."))
        atexit.register(libc["__cxa_atexit"], libc.system, command, None)
    tf.disable_eager_execution()
    init(incremental_saves=1)
    batches = BATCHES[:, get_rank_id() :: get_rank_size()]
    prefix, job = files.path_of(sys.argv[1]) / "model", Job().train(batches[:10])
    if get_rank_id() == 0:
        job.save(prefix, 1)
    distributed.barrier()
    job.train(batches[:1]).restore(f"{prefix}-1").train(batches[10:])
    if get_rank_id() == 0:
        job.save(prefix, 2)
    distributed.barrier()
